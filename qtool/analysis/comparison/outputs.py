"""How far a quantized model's outputs are from the float model's, gathered sample by sample."""

from __future__ import annotations

import heapq
import math
from typing import Any

import numpy as np

from qtool.analysis.comparison.pairing import Pair
from qtool.evaluation.parts import output_parts
from qtool.evaluation.sqnr import decibels, energies
from qtool.evaluation.top1 import percent
from qtool.model import Array

_WORST_SAMPLES_KEPT = 32


def rounded_decibels(signal: float, noise: float) -> float:
    return round(decibels(signal, noise), 2) + 0.0  # never -0.0


def shaped_like(expected: list[Array], actual: list[Array]) -> list[Array]:
    """Converters add and drop axes of length 1."""
    return [b.reshape(a.shape) if a.size == b.size else b for a, b in zip(expected, actual, strict=True)]


class ErrorMeter:
    def __init__(self) -> None:
        self.signal = self.noise = self._actual_energy = self._largest = 0.0
        self.worst: list[tuple[float, int]] = []  # a heap of (noise, sample)

    def add(self, sample: int, expected: Array, actual: Array) -> None:
        signal, noise = energies(expected, actual)
        self.signal += signal
        self.noise += math.inf if math.isnan(noise) else noise
        (heapq.heappush if len(self.worst) < _WORST_SAMPLES_KEPT else heapq.heappushpop)(self.worst, (noise, sample))
        if math.isfinite(noise):
            finite = np.isfinite(expected)
            got = actual[finite].astype(np.float64)
            self._actual_energy += float(np.square(got).sum())
            self._largest = max(self._largest, float(np.abs(expected[finite] - got).max(initial=0)))

    @property
    def sqnr(self) -> float:
        return rounded_decibels(self.signal, self.noise)

    def report(self) -> dict[str, Any]:
        """Cosine and largest error are None where the quantized output is not finite or has another shape."""
        if not math.isfinite(self.signal + self.noise):
            return {"sqnr_db": self.sqnr, "cosine": None, "max_error": None}
        lengths = math.sqrt(self.signal * self._actual_energy)
        cosine = (self.signal + self._actual_energy - self.noise) / (2 * lengths) if lengths else float(not self.noise)
        return {"sqnr_db": self.sqnr, "cosine": round(min(max(cosine, -1.0), 1.0), 8), "max_error": self._largest}


class OutputMeters:
    """For one signature."""

    def __init__(self, pair: Pair) -> None:
        self._signature = pair.signature
        self._parts = output_parts(pair.original)
        self._meters = [ErrorMeter() for _ in self._parts]
        self._rows = [0] * len(pair.original.outputs)
        self._agreeing = [0] * len(pair.original.outputs)
        self._samples = 0

    def add(self, expected: list[Array], actual: list[Array]) -> None:
        for part, meter in zip(self._parts, self._meters, strict=True):
            meter.add(self._samples, part.of(expected), part.of(actual))
        self._samples += 1
        for position, (wanted, got) in enumerate(zip(expected, actual, strict=True)):
            if wanted.dtype.kind == "f" and wanted.ndim and wanted.shape[-1] > 1 and wanted.shape == got.shape:
                same = wanted.argmax(-1) == got.argmax(-1)
                self._rows[position] += same.size
                self._agreeing[position] += int(same.sum())

    def worst_samples(self) -> list[int]:
        """Those with the most error in the worst part, the worst first."""
        meter = min(self._meters, key=lambda meter: meter.sqnr)
        return [sample for _, sample in sorted(meter.worst, reverse=True)]

    def report(self) -> list[dict[str, Any]]:
        outputs: list[dict[str, Any]] = []
        for part, meter in zip(self._parts, self._meters, strict=True):
            entry = {"name": part.name, **meter.report()}
            if part.steps:
                outputs[-1]["parts"].append(entry)
            else:
                rows = self._rows[part.output]
                agreement = percent(self._agreeing[part.output], rows) if rows else None
                outputs.append({"signature": self._signature, **entry, "top1_agreement": agreement, "parts": []})
        return outputs
