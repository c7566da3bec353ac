"""What every task provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, NamedTuple

from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks import TASKS
from qtool.model import Graph


class Figure(NamedTuple):
    unit: str = ""
    higher_is_better: bool = True


class TaskOptions(NamedTuple):
    """What the user says about the model's job."""

    name: str | None = None

    def start(self, graph: Graph) -> Task | None:
        """A new metric for this graph of the float model."""
        return TASKS[self.name](graph, self) if self.name else None


class Task(ABC):
    """A `Metric` whose figures are plain numbers. Without labels, the float model's answers are the truth."""

    figures: ClassVar[Mapping[str, Figure]]  # the first is the headline

    def __init__(self, graph: Graph, options: TaskOptions) -> None:
        self.graph, self.options = graph, options

    @abstractmethod
    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None: ...

    @abstractmethod
    def result(self) -> dict[str, float]: ...

    def report(self) -> dict[str, Any]:
        return {"name": self.options.name, "headline": next(iter(self.figures)), "figures": self.result()}
