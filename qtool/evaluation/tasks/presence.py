"""Models for one face or body also return one score that says whether there is any. Without one, the rest is noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks.task import Task


class Presence:
    """That score is judged by the error of its probability."""

    def __init__(self, task: Task) -> None:
        outputs, self._postprocessing = task.graph.outputs, task.postprocessing
        scores = [at for at in task.answers if outputs[at].size == 1 and outputs[at].dtype.startswith("float")]
        self._errors = {at: task.judge_by_error(at, "presence") for at in (scores if len(scores) == 1 else ())}
        self.positions = list(self._errors)  # one, or none

    def update(self, reference: Outputs, actual: Outputs) -> None:
        for at, error in self._errors.items():
            error.add(
                *(self._postprocessing.probabilities(at, each[at], reference[at]) for each in (reference, actual))
            )

    def is_present(self, reference: Outputs) -> bool:
        chances = (self._postprocessing.probabilities(at, reference[at], reference[at]) for at in self.positions)
        return all((each > 0.5).any() for each in chances)

    def silence(self, records: Sequence[Any]) -> str | None:
        if any(record.is_present for record in records):
            return None
        return f"By its output {self.positions[0]}, the float model sees nothing in any sample. Check --mean and --std."

    def warnings(self, records: Sequence[Any]) -> list[str]:
        absent = sum(not record.is_present for record in records)
        if absent in (0, len(records)):
            return []
        return [
            f"By its output {self.positions[0]}, the float model sees nothing in {absent} of {len(records)} samples. "
            "The task leaves them out."
        ]


def present(records: Sequence[Any]) -> Sequence[Any]:
    """All of them, if nothing is present in any."""
    return [record for record in records if record.is_present] or records
