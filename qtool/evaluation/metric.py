"""The one way in which anything is measured: by `quantize`, by `compare`, for a gate or in a search."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, Protocol

from qtool.errors import UsageError
from qtool.model import Array

Outputs = list[Array]  # of one sample, as real values


class Metric(Protocol):
    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        """Takes one sample: the float model's outputs, the quantized model's, and its label if there is one."""


class MeanOf:
    """A user's function of the two models' outputs, averaged."""

    def __init__(self, function: Callable[[Outputs, Outputs], float]) -> None:
        self._function, self._total, self._count = function, 0.0, 0

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        self._total += float(self._function(reference, actual))
        if not math.isfinite(self._total):
            raise UsageError(f"The metric is {self._total} on sample {self._count}.")
        self._count += 1

    def result(self) -> dict[str, float]:
        return {"metric": self._total / self._count}


def shaped_like(reference: Outputs, actual: Outputs) -> Outputs:
    """Converters add and drop axes of length 1."""
    return [b.reshape(a.shape) if a.size == b.size else b for a, b in zip(reference, actual, strict=True)]


def percent(part: float, whole: float) -> float:
    return round(100 * part / whole, 3) if whole else 0.0
