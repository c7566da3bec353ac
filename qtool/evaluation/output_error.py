"""How far a quantized model's outputs are from the float model's."""

from __future__ import annotations

import itertools
import math
from typing import Any, NotRequired, TypedDict

import numpy as np

from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.parts import Part, output_columns, output_parts
from qtool.evaluation.postprocessing import APPLIED, OutputPostprocessing, last_step
from qtool.evaluation.sqnr import decibels, energies, energy, finite_difference, flat_reals, rounded_decibels
from qtool.model import Array, Graph

_NOT_NUMBERS = ("string", "resource", "variant")
# On the 8-bit step of a column that is this much larger, another is left with about 20 dB. Columns in one unit differ
# by up to half as much by chance.
_UNLIKE = 20
_FIRING = 0.05  # no application acts on a lower probability


class PartReport(TypedDict):
    name: str
    short_name: NotRequired[str]
    sqnr_db: float
    cosine: float | None
    max_error: float | None


class OutputReport(PartReport):
    signature: str | None
    top1_agreement: float | None
    parts: list[PartReport]


class PartError:
    def __init__(self, part: Part) -> None:
        self.part = part
        self.signals: list[float] = []  # of each sample
        self.noises: list[float] = []
        self._actual_energy = self._largest = 0.0
        self.has_nan = False  # in either model's values
        self.is_sigmoid = False
        self.awaits_firing = False  # it is a sigmoid, and the float model's has stayed next to 0 so far

    def add(self, expected: Array, actual: Array) -> None:
        expected, actual = np.asarray(expected, order="C"), np.asarray(actual, order="C")  # for the many passes
        signal, noise, missed = finite_difference(expected, actual) or (*energies(expected, actual), None)
        self.has_nan |= math.isnan(noise)
        self.awaits_firing = self.awaits_firing and not (expected > _FIRING).any()
        self.signals.append(signal)
        self.noises.append(math.inf if math.isnan(noise) else noise)
        if missed is None and math.isfinite(noise):
            expected, actual = flat_reals(expected), flat_reals(actual)
            if not (finite := np.isfinite(expected)).all():
                self.has_nan |= bool(np.isnan(expected).any())
                expected, actual = expected[finite], actual[finite]
            missed = np.subtract(expected, actual, dtype=np.float64)
        if missed is not None:
            self._actual_energy += energy(actual)
            self._largest = max(self._largest, float(missed.max(initial=0)), -float(missed.min(initial=0)))

    @property
    def sqnr(self) -> float:
        return decibels(sum(self.signals), sum(self.noises))

    @property
    def is_silent_in_both(self) -> bool:
        """Neither model's sigmoid has come near to firing, so the ratio of their tiny values means nothing."""
        return self.awaits_firing and self.part.is_whole and self._largest < _FIRING and math.isfinite(sum(self.noises))

    def report(self) -> PartReport:
        """Cosine and largest error are None where the quantized output is not finite or has another shape."""
        signal, noise = sum(self.signals), sum(self.noises)
        entry = PartReport(name=self.part.name, sqnr_db=rounded_decibels(signal, noise), cosine=None, max_error=None)
        if not math.isfinite(signal + noise):
            return entry
        lengths = math.sqrt(signal * self._actual_energy)
        cosine = (signal + self._actual_energy - noise) / (2 * lengths) if lengths else float(not noise)
        return entry | {"cosine": round(min(max(cosine, -1.0), 1.0), 8), "max_error": self._largest}


class OutputError:
    """The metric that always applies: SQNR, for each output of a float graph and each part of one."""

    def __init__(self, graph: Graph, postprocessing: OutputPostprocessing | None = None, columns: bool = True) -> None:
        """Leave out the `columns` where none is known to be small, since each costs as much time as an output."""
        self._postprocessing = postprocessing or OutputPostprocessing.of(graph)
        parts = (
            part
            for part in output_parts(graph)
            if graph.outputs[part.output].dtype not in _NOT_NUMBERS and part.output not in self._postprocessing.ignored
        )
        self._errors = list(map(PartError, parts))
        for error in self._errors:
            at = error.part.output
            function = self._postprocessing.functions.get(at) or APPLIED.get(last_step(graph, graph.outputs[at]) or "")
            error.is_sigmoid = error.awaits_firing = function == "sigmoid"
        wholes = (
            e.part.output
            for e in self._errors
            if e.part.is_whole and e.part.output not in self._postprocessing.functions
        )
        self._columns = {at: list(map(PartError, output_columns(graph, at))) for at in wholes if columns}
        self._rows = [0] * len(graph.outputs)
        self._agreeing = [0] * len(graph.outputs)

    @property
    def has_columns(self) -> bool:
        return any(self._columns.values())

    @property
    def errors(self) -> list[PartError]:
        """Each output, followed by its parts. A column is one if it is far smaller than another, and not constant."""
        errors = []
        for error in self._errors:
            columns = self._columns.get(error.part.output, []) if error.part.is_whole else []
            largest = max((sum(column.signals) for column in columns), default=0)
            errors += [
                error,
                *(c for c in columns if _UNLIKE**2 * sum(c.signals) < largest and len(set(c.signals)) > 1),
            ]
        return errors

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        reference, actual = self._postprocessing.comparable(reference, actual)
        for error in itertools.chain(self._errors, *self._columns.values()):
            error.add(error.part.of(reference), error.part.of(actual))
        for position, (wanted, got) in enumerate(zip(reference, actual, strict=True)):
            if wanted.dtype.kind == "f" and wanted.ndim and wanted.shape[-1] > 1 and wanted.shape == got.shape:
                same = wanted.argmax(-1) == got.argmax(-1)
                self._rows[position] += same.size
                self._agreeing[position] += int(same.sum())

    def result(self) -> dict[str, list[OutputReport]]:
        outputs: list[OutputReport] = []
        for error in self.errors:
            if not error.part.is_whole:
                outputs[-1]["parts"].append(error.report())
            else:
                rows = self._rows[error.part.output]
                agreement = percent(self._agreeing[error.part.output], rows) if rows else None
                outputs.append({"signature": None, **error.report(), "top1_agreement": agreement, "parts": []})
        return {"outputs": outputs}

    def last_noise(self) -> float:
        """Of the latest sample, relative to its signal, in the part where that is highest."""
        return max(
            (10 ** (-decibels(e.signals[-1], e.noises[-1]) / 10) for e in self.errors if e.noises[-1]), default=0
        )

    def worst_samples(self) -> list[int]:
        """By their error in the worst part, the worst first."""
        noises = min(self.errors, key=lambda error: error.sqnr).noises
        return sorted(range(len(noises)), key=lambda sample: (noises[sample], sample), reverse=True)
