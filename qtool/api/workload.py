"""What the steps of `quantize` ask of the data that drives a model and scores it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, Protocol

from qtool.api.verify import Verification
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.formats.bundle import Section
from qtool.model import Model
from qtool.plan.planner import Plan
from qtool.plan.sections import Weights
from qtool.reports.results.quantize import QuantizeReport

if TYPE_CHECKING:
    from qtool.search.fitting import Step


class Quantized(NamedTuple):
    model: Model
    plans: list[Plan]  # the model's, and then those of a bundle's other sections
    score: Score | None = None  # if the search measured it
    steps: Sequence[Step] = ()  # the techniques that were tried
    sections: Mapping[Section, Model] = {}  # of a language model, the decoder among them
    widened: Sequence[Weights] = ()  # by a goal


class Workload(Protocol):
    """Making one observes the float model and prepares it."""

    evaluator: Evaluator | None  # if there are samples

    def quantize(self) -> Quantized: ...

    def write(self, quantized: Quantized, path: Path) -> Verification:
        """Raises if the file does not work."""

    def report(self, quantized: Quantized, verification: Verification, path: Path) -> QuantizeReport: ...
