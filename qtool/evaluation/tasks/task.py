"""What every task provides."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple, NotRequired, TypedDict

import numpy as np

from qtool.data.frames import image_layout
from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.evaluation.output_error import PartError
from qtool.evaluation.parts import Part, output_parts
from qtool.evaluation.postprocessing import OutputPostprocessing
from qtool.evaluation.sqnr import WORST_DB
from qtool.model import Array, Graph, Model

if TYPE_CHECKING:
    from qtool.data import SampleSet
    from qtool.evaluation.tasks.truth import Labels

POOR_DB = 20.0  # an error of a tenth
_BROKEN_SHARE = 0.5


class Figure(NamedTuple):
    unit: str = ""
    higher_is_better: bool = True
    poor: float | None = None  # against the float model, a figure worse than this has lost what a user would notice
    needs_labels: bool = False
    ignores_labels: bool = False  # it compares the two models even where there are labels
    whole: float | None = None  # for a share, what a perfect model scores
    order: int = 1  # it moves from the float model's by this power of the rms error


class TaskReport(TypedDict):
    name: str
    headline: str
    figures: dict[str, float]
    float_figures: dict[str, float] | None
    poor: bool | None
    loss: float
    unit: NotRequired[str]  # this and the interval are of the headline, and only `quantize` has them
    interval: NotRequired[list[float] | None]


class Check(NamedTuple):
    """What the figures of a task cannot see. No goal of the task is met while a value is under its limit."""

    name: str
    value: float
    limit: float
    message: str


class Answer(NamedTuple):
    """What a model said about one sample, for showing. Positions are shares of the input's width and height."""

    caption: str = ""
    boxes: Sequence[tuple[Sequence[float], int, float]] = ()  # corners, class and score
    points: Array | None = None
    mask: Array | None = None  # each pixel's class
    picture: Array | None = None
    choice: tuple[int, float] | None = None  # a classifier's class and score


class TaskOptions(NamedTuple):
    """What the user says about the model's job."""

    name: str | None = None
    logits: tuple[str, ...] = ()  # each OUTPUT[=FUNCTION]
    ignore_output: tuple[str, ...] = ()
    fed_back: tuple[int, ...] = ()  # the positions of outputs that are state, and so no answer
    input_shapes: tuple[tuple[int, ...], ...] = ()  # as the data has them, where the graph leaves them open
    is_settled: bool = False  # samples have been asked for the task, so other samples are not
    float_records: Sequence[Any] = ()  # of a classifier against itself, on more samples than are judged
    corrections: Mapping[int, Array] = {}  # see `correction_shares`

    @classmethod
    def from_options(cls, options: Mapping[str, Any]) -> TaskOptions:
        """From the keywords `task`, `logits` and `ignore_output`. The last two take one output or several."""
        return cls(options.get("task"), _words(options.get("logits")), _words(options.get("ignore_output")))

    def for_data(self, samples: SampleSet) -> TaskOptions:
        shapes = tuple(values.shape for values in samples[0])
        return self._replace(fed_back=tuple(output for output, _ in samples.feedback), input_shapes=shapes)

    def postprocessing(self, graph: Graph) -> OutputPostprocessing:
        return OutputPostprocessing.of(graph, self.logits, self.ignore_output)

    def ignores(self, graph: Graph) -> bool:
        """Whether --ignore-output names all of its outputs."""
        return len(self.postprocessing(graph).ignored) == len(graph.outputs)

    def answers(self, graph: Graph) -> list[int]:
        """The outputs to judge. Those whose function the user named come first, as the user cares about them."""
        postprocessing = self.postprocessing(graph)
        left_out = {*postprocessing.ignored, *self.fed_back}
        found = [at for at, tensor in enumerate(graph.outputs) if at not in left_out and tensor.dtype != "string"]
        return sorted(found, key=lambda position: position not in postprocessing.functions)

    def image_size(self, graph: Graph) -> tuple[int, int] | None:
        """Width and height of the first input that is an image."""
        shapes = self.input_shapes or (tensor.shape for tensor in graph.inputs)
        layout = next(filter(None, (image_layout(shape) for shape in shapes if len(shape) > 2)), None)
        return (layout.width, layout.height) if layout else None


def _words(value: Any) -> tuple[str, ...]:
    if isinstance(value, Mapping):
        return tuple(f"{output}={function}" for output, function in value.items())
    return () if value is None else tuple(map(str, [value] if isinstance(value, str | int) else value))


class Task(ABC):
    """A `Metric` whose figures are plain numbers. Without labels, the float model's answers are the truth.

    It keeps a small record of each sample, so the figures of any selection of samples cost no second run.
    """

    figures: ClassVar[Mapping[str, Figure]]  # the first is the headline
    # The loss that the default may trade for speed. A test set of a few hundred samples hardly shows it.
    margin: ClassVar[float] = 0.02
    has_background: ClassVar[bool] = False  # whether nearly all raw values are of no account, and so their SQNR too
    least_db: ClassVar[float] = -math.inf  # that a good result has on the outputs which the task reads
    has_classes: ClassVar[bool] = False  # whether the largest value of a row is an answer

    def __init__(self, graph: Graph, options: TaskOptions) -> None:
        self.graph, self.options, self.postprocessing = graph, options, options.postprocessing(graph)
        self.records: list[Any] = []
        self.float_records: list[Any] = []  # of the float model against the labels, if there are any
        self.input_shapes = options.input_shapes or tuple(tensor.shape for tensor in graph.inputs)
        self.image_size = options.image_size(graph) or (1, 1)
        self.answers = options.answers(graph)
        if not self.answers:
            raise self.misfit("an output of numbers")
        self.other_errors: list[PartError] = []  # all that is judged by its error; callers add other signatures'
        self.read = self.choose_outputs()
        unread = (part for part in output_parts(graph) if part.output in self.answers and part.output not in self.read)
        self._unread = list(map(PartError, unread))
        self.other_errors += self._unread
        self._float_truth_records: list[Any] = []  # with the float model as the truth, whether or not there are labels
        self._not_finite: set[int] = set()

    @property
    def sorts_rows(self) -> bool:
        """Whether the two models' rows do not correspond, so that their SQNR says little."""
        return False

    @property
    def class_count(self) -> int | None:
        return None

    def choose_outputs(self) -> Sequence[int]:
        """The outputs among `answers` that the task reads; raises `misfit` if it finds none."""
        return self.answers

    def judge_by_error(self, position: int, what: str) -> PartError:
        """For values of an output that the figures leave out. `update` is to add each sample to the result."""
        self.other_errors.append(PartError(Part(f"{self.graph.outputs[position].name} ({what})", position)))
        return self.other_errors[-1]

    @abstractmethod
    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Any:
        """The record of one sample, from the outputs as the models return them."""

    @abstractmethod
    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        """A figure that these samples say nothing about is left out."""

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """See `loss`. These records have the float model as their truth."""
        figure, value = self.figures[self.headline], self.summarize(records).get(self.headline)
        if value is None:
            return 0.0
        if figure.whole:
            return 1 - value / figure.whole
        return 10 ** (-value / 20) if figure.unit == "dB" else value

    def records_for_loss(self, float_outputs: Iterable[Outputs]) -> list[Any]:
        """What `estimate_loss` can learn from the float model alone, on more samples than are judged."""
        return []

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        """The outputs that are mostly background, and that it reads only through a sigmoid."""
        return ()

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

    def silence(self) -> str | None:
        """Says so if the float model finds nothing in any sample. No figure is evidence then, not even SQNR."""
        return None

    def doubt(self) -> str | None:
        """Says so if a model that ignores its input could reach the task's figures on these samples and labels."""
        return None

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        record = self.measure(reference, actual, truth)
        self.records.append(record)
        if truth is not None:
            self.float_records.append(self.measure(reference, reference, truth))
        self._float_truth_records.append(self.measure(reference, actual, None) if self.is_against_labels else record)
        for at in self.answers:
            if not (finite := np.isfinite(actual[at])).all() and not np.array_equal(finite, np.isfinite(reference[at])):
                self._not_finite.add(at)
        if self._unread:
            reference, actual = self.postprocessing.comparable(reference, actual)
        for error in self._unread:
            error.add(error.part.of(reference), error.part.of(actual))

    def loss(self, samples: Iterable[int] | None = None) -> float:
        """The estimated share of the task that is lost against the float model, from 0 for equal outputs to 1.

        0.01 is about one point of the headline. Unlike a count it is smooth, and grows as the rms error does while that
        is small, so it can rank models on a few samples. What is judged by its error counts as 0.01 at `POOR_DB`.
        """
        records = self._float_truth_records
        records = records if samples is None else [records[at] for at in samples]
        other = self._worst_other()
        losses = self.estimate_loss(records) if records else 0, 10 ** (-other[0] / 10) if other else 0
        return round(min(max(*losses, 0.0), 1.0), 9)

    def checks(self) -> list[Check]:
        if not (other := self._worst_other()):
            return []
        sqnr, name = other
        message = f"{name} is not finite"
        if sqnr > WORST_DB:
            message = (
                f"The figures of {self.options.name} leave out {name}, which has {sqnr:.1f} dB; the minimum is "
                f"{POOR_DB:g} dB. --logits or --ignore-output says how you read it"
            )
        return [Check("other-outputs", round(sqnr, 2), POOR_DB, f"{message}.")]

    def _worst_other(self) -> tuple[float, str] | None:
        found = [
            (error.sqnr, error.part.name) for error in self.other_errors if any(error.signals) or error.part.is_whole
        ]
        return min([*found, *((WORST_DB, self.graph.outputs[at].name) for at in self._not_finite)], default=None)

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

    def failed_check(self) -> Check | None:
        return next((check for check in self.checks() if check.value < check.limit), None)

    def is_poor(self) -> bool | None:
        """By the headline and the checks. None where the samples do not tell, as when the float model finds nothing."""
        return True if self.failed_check() else self.is_headline_poor()

    def is_headline_poor(self) -> bool | None:
        figure, value = self.figures[self.headline], self.result().get(self.headline)
        if figure.poor is None or value is None:
            return None
        # Against labels the float model is not perfect either, so the line moves down with its figure.
        limit = figure.poor * (self._float_headline() / figure.whole if figure.whole else 1)
        return value < limit if figure.higher_is_better else value > limit

    def is_broken(self) -> bool:
        """Whether most of the task is lost: the headline is under half of the float model's, if it is a share."""
        if not self.records or self.silence():
            return False
        if self._not_finite & set(self.read):
            return True
        if self.figures[self.headline].whole:
            return self.result().get(self.headline, math.inf) < _BROKEN_SHARE * self._float_headline()
        return self.estimate_loss(self._float_truth_records) > _BROKEN_SHARE

    def _float_headline(self) -> float:
        labelled = self.float_result() if self.is_against_labels else None
        return (labelled or {}).get(self.headline, self.figures[self.headline].whole or 1)

    def report(self) -> TaskReport:
        return {
            "name": self.options.name or "",
            "headline": self.headline,
            "figures": self.result(),
            "float_figures": self.float_result(),
            "poor": self.is_poor(),
            "loss": self.loss(),
        }

    def misfit(self, needed: str) -> UsageError:
        shapes = ", ".join(str(list(self.graph.outputs[position].shape)) for position in sorted(self.answers))
        return UsageError(
            f"--task {self.options.name} needs {needed}, but the outputs have the shapes {shapes or 'of none'}. "
            "Choose another task, or leave it out to judge by SQNR."
        )


def kappa(agreeing: float, first: Array, second: Array) -> float:
    """Cohen's: 1 where two judges always agree, 0 where they do by chance. The arrays count each one's classes."""
    total = float(first.sum())
    chance = float(first.astype(np.float64) @ second) / total**2
    return (agreeing / total - chance) / (1 - chance) if chance < 1 else 1.0
