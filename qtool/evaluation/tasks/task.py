"""What every task provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

from qtool.data.frames import image_layout
from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.evaluation.reading import Reading, resolve_outputs
from qtool.evaluation.tasks import TASKS
from qtool.model import Array, Graph, Model

if TYPE_CHECKING:
    from qtool.data import SampleSet
    from qtool.evaluation.tasks.truth import Labels


class Figure(NamedTuple):
    unit: str = ""
    higher_is_better: bool = True
    poor: float | None = None  # against the float model, a figure worse than this has lost what a user would notice
    needs_labels: bool = False
    ignores_labels: bool = False  # it compares the two models even where there are labels


class Answer(NamedTuple):
    """What a model said about one sample, for showing. Positions are shares of the input's width and height."""

    caption: str = ""
    boxes: Sequence[tuple[Sequence[float], int, float]] = ()  # corners, class and score
    points: Array | None = None
    mask: Array | None = None  # each pixel's class
    picture: Array | None = None


class TaskOptions(NamedTuple):
    """What the user says about the model's job."""

    name: str | None = None
    logits: tuple[str, ...] = ()  # each OUTPUT[=FUNCTION]
    ignore_output: tuple[str, ...] = ()
    fed_back: tuple[int, ...] = ()  # the positions of outputs that are state, and so no answer
    input_shapes: tuple[tuple[int, ...], ...] = ()  # as the data has them, where the graph leaves them open

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> TaskOptions:
        """From the keywords `task`, `logits` and `ignore_output`. The last two take one output or several."""
        return cls(options.get("task"), _words(options.get("logits")), _words(options.get("ignore_output")))

    def resolved(self, model: Model, has_labels: bool = False) -> TaskOptions:
        """Checked against the float model, and with the task that it leaves no doubt about if none was given."""
        from qtool.evaluation.tasks.guessing import infer_task

        options = TaskOptions(self.name, *resolve_outputs(model, self.logits, self.ignore_output))
        return options._replace(name=self.name or infer_task(model, options) or ("classify" if has_labels else None))

    def for_data(self, samples: SampleSet) -> TaskOptions:
        shapes = tuple(values.shape for values in samples[0])
        return self._replace(fed_back=tuple(output for output, _ in samples.feedback), input_shapes=shapes)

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
        self.float_records: list[Any] = []  # of the float model against the labels, if there are any
        self.input_shapes = options.input_shapes or tuple(tensor.shape for tensor in graph.inputs)
        answers = [
            position
            for position, tensor in enumerate(graph.outputs)
            if position not in self.reading.ignored and position not in options.fed_back and tensor.dtype != "string"
        ]
        # Whoever names an output's function cares about that output.
        self.answers = sorted(answers, key=lambda position: position not in self.reading.functions)
        self.choose_outputs()

    def choose_outputs(self) -> None:
        """Finds the outputs that the task is about among `answers`, or raises `misfit`."""
        if not self.answers:
            raise self.misfit("an output of numbers")

    @abstractmethod
    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Any:
        """The record of one sample, from the outputs as the models return them."""

    @abstractmethod
    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        """A figure that these samples say nothing about is left out."""

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        raise UsageError(f"--task {self.options.name} is measured against the float model, and takes no --labels.")

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        """`outputs` is either model's. How they are to be read is always decided by the float model's."""
        return Answer()

    def change(self, reference: Outputs, actual: Outputs) -> float:
        """Ranks samples: the higher, the more the answer has changed."""
        value = self.summarize([self.measure(reference, actual, None)]).get(self.headline)
        return -math.inf if value is None else -value if self.figures[self.headline].higher_is_better else value

    def warnings(self) -> list[str]:
        return []

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        self.records.append(self.measure(reference, actual, truth))
        if truth is not None:
            self.float_records.append(self.measure(reference, reference, truth))

    def result(self, samples: Iterable[int] | None = None) -> dict[str, float]:
        """Over all samples, or over those at the given positions, which may repeat."""
        records = self.records if samples is None else [self.records[at] for at in samples]
        return self.summarize(records) if records else {}

    def float_result(self) -> dict[str, float] | None:
        """The float model's own figures against the labels. None without labels."""
        return self.summarize(self.float_records) if self.float_records else None

    @property
    def headline(self) -> str:
        return next(iter(self.figures))

    @property
    def is_against_labels(self) -> bool:
        """Of the headline."""
        return bool(self.float_records) and not self.figures[self.headline].ignores_labels

    def is_poor(self) -> bool | None:
        """None where the samples do not tell, as when the float model detects nothing in them."""
        figure, value = self.figures[self.headline], self.result().get(self.headline)
        if figure.poor is None or value is None:
            return None
        # Against labels the float model is not perfect either, so the line moves down with its figure.
        perfect = 100 if figure.unit == "%" else 1
        limit = figure.poor * (self.float_result() or {}).get(self.headline, perfect) / perfect
        return value < limit if figure.higher_is_better else value > limit

    def report(self) -> dict[str, Any]:
        report = {"name": self.options.name, "headline": self.headline, "figures": self.result()}
        return report | {"float_figures": self.float_result(), "poor": self.is_poor()}

    def misfit(self, needed: str) -> UsageError:
        shapes = ", ".join(str(list(self.graph.outputs[position].shape)) for position in sorted(self.answers))
        return UsageError(
            f"--task {self.options.name} needs {needed}, but the outputs have the shapes {shapes or 'of none'}. "
            "Choose another task, or leave it out to judge by SQNR."
        )

    @property
    def image_size(self) -> tuple[int, int]:
        """Width and height of the first input that is an image; (1, 1) if none is."""
        layout = next(filter(None, (image_layout(shape) for shape in self.input_shapes if len(shape) > 2)), None)
        return (layout.width, layout.height) if layout else (1, 1)


def holds_logits(values: Array) -> bool:
    """Whether scores that nobody declared are logits. A head without a sigmoid may overshoot 0..1 a little."""
    return bool(values.size and (values.min() < -0.5 or values.max() > 1.5))
