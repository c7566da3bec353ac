"""What every task provides."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple

from qtool.evaluation.metric import Outputs
from qtool.evaluation.reading import Reading, resolve_outputs
from qtool.evaluation.tasks import TASKS
from qtool.model import Graph, Model


class Figure(NamedTuple):
    unit: str = ""
    higher_is_better: bool = True
    poor: float | None = None  # against the float model, a figure worse than this has lost what a user would notice


class TaskOptions(NamedTuple):
    """What the user says about the model's job."""

    name: str | None = None
    logits: tuple[str, ...] = ()  # each OUTPUT[=FUNCTION]
    ignore_output: tuple[str, ...] = ()

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> TaskOptions:
        """From the keywords `task`, `logits` and `ignore_output`. The last two take one output or several."""
        return cls(options.get("task"), _words(options.get("logits")), _words(options.get("ignore_output")))

    def resolved(self, model: Model) -> TaskOptions:
        """Checked against the float model, and with the task that it leaves no doubt about if none was given."""
        from qtool.evaluation.tasks.guessing import infer_task

        options = TaskOptions(self.name, *resolve_outputs(model, self.logits, self.ignore_output))
        return options._replace(name=self.name or infer_task(model, options))

    def reading(self, graph: Graph) -> Reading:
        return Reading.of(graph, self.logits, self.ignore_output)

    def start(self, graph: Graph) -> Task | None:
        """A new metric for this graph of the float model."""
        return TASKS[self.name](graph, self) if self.name else None


def _words(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{output}={function}" for output, function in value.items())
    return () if value is None else tuple(map(str, [value] if isinstance(value, str | int) else value))


class Task(ABC):
    """A `Metric` whose figures are plain numbers. Without labels, the float model's answers are the truth.

    It keeps a small record of each sample, so the figures of any selection of samples cost no second run.
    """

    figures: ClassVar[Mapping[str, Figure]]  # the first is the headline

    def __init__(self, graph: Graph, options: TaskOptions) -> None:
        self.graph, self.options, self.reading = graph, options, options.reading(graph)
        self.records: list[Any] = []

    @abstractmethod
    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Any:
        """The record of one sample, from the outputs as the models return them."""

    @abstractmethod
    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        """A figure that these samples say nothing about is left out."""

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        self.records.append(self.measure(reference, actual, truth))

    def result(self, samples: Iterable[int] | None = None) -> dict[str, float]:
        """Over all samples, or over those at the given positions, which may repeat."""
        return self.summarize(self.records if samples is None else [self.records[at] for at in samples])

    @property
    def headline(self) -> str:
        return next(iter(self.figures))

    def is_poor(self) -> bool | None:
        """None where the samples do not tell, as when the float model detects nothing in them."""
        figure, value = self.figures[self.headline], self.result().get(self.headline)
        if figure.poor is None or value is None:
            return None
        return value < figure.poor if figure.higher_is_better else value > figure.poor

    def report(self) -> dict[str, Any]:
        return {"name": self.options.name, "headline": self.headline, "figures": self.result()}
