"""Models for one face or body also return one score that says whether there is any. Without one, the rest is noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks.task import Task


class PresenceTask(Task):
    """That score is judged by the error of its probability. Each record says whether anything `is_present`."""

    def choose_presence(self) -> list[int]:
        """The position of that output, if there is one."""
        outputs = self.graph.outputs
        scores = [at for at in self.answers if outputs[at].size == 1 and outputs[at].dtype.startswith("float")]
        self._presence = {at: self.judge_by_error(at, "presence") for at in (scores if len(scores) == 1 else ())}
        return list(self._presence)

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        super().update(reference, actual, truth)
        for at, error in self._presence.items():
            error.add(*(self.postprocessing.probabilities(at, each[at], reference[at]) for each in (reference, actual)))

    def is_present(self, reference: Outputs) -> bool:
        chances = (self.postprocessing.probabilities(at, reference[at], reference[at]) for at in self._presence)
        return all((each > 0.5).any() for each in chances)

    def silence(self) -> str | None:
        if any(record.is_present for record in self.records):
            return None
        return f"{self._sees_nothing} in any sample. Check --mean and --std."

    def warnings(self) -> list[str]:
        absent = sum(not record.is_present for record in self.records)
        if absent in (0, len(self.records)):
            return []
        return [f"{self._sees_nothing} in {absent} of {len(self.records)} samples. The task leaves them out."]

    @property
    def _sees_nothing(self) -> str:
        return f"By its output {next(iter(self._presence))}, the float model sees nothing"


def present(records: Sequence[Any]) -> Sequence[Any]:
    """All of them, if nothing is present in any."""
    return [record for record in records if record.is_present] or records
