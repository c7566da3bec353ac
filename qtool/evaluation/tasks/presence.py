"""Models for one face or body also return one score that says whether there is any. Without one, the rest is noise."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks.task import Task
from qtool.operators import Trait, has_trait


class Presence:
    def __init__(self, task: Task) -> None:
        outputs, producers = task.graph.outputs, task.graph.producers()
        scores = [at for at in task.answers if outputs[at].size == 1 and outputs[at].dtype.startswith("float")]
        self._position = scores[0] if len(scores) == 1 else None
        op = producers.get(outputs[scores[0]]) if scores else None
        while op and has_trait(op, Trait.RESHAPES | Trait.CONVERTS):
            op = producers.get(op.operand(0))
        self._threshold = 0.5 if op and op.kind == "LOGISTIC" else 0.0

    def is_present(self, reference: Outputs) -> bool:
        return self._position is None or bool((reference[self._position] > self._threshold).any())

    def warnings(self, records: Sequence[Any]) -> list[str]:
        absent, source = sum(not record.is_present for record in records), f"By its output {self._position}"
        if absent and absent == len(records):
            return [f"{source}, the float model sees nothing in any sample, so the task's figures mean little."]
        note = (
            f"{source}, the float model sees nothing in {absent} of {len(records)} samples. The task leaves them out."
        )
        return [note] if absent else []


def present(records: Sequence[Any]) -> Sequence[Any]:
    """All of them, if nothing is present in any."""
    return [record for record in records if record.is_present] or records
