"""Classifiers."""

from __future__ import annotations

from typing import Any, ClassVar

from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.task import Figure, Task, TaskOptions
from qtool.model import Graph


class Classify(Task):
    """The first output holds a score for each class, along its last axis."""

    figures: ClassVar = {"agreement": Figure("%")}

    def __init__(self, graph: Graph, options: TaskOptions) -> None:
        super().__init__(graph, options)
        self._rows = self._agreeing = 0

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        same = reference[0].argmax(-1) == actual[0].argmax(-1)
        self._rows += same.size
        self._agreeing += int(same.sum())

    def result(self) -> dict[str, float]:
        return {"agreement": percent(self._agreeing, self._rows)}
