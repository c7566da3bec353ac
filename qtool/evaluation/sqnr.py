"""Signal to quantization noise: 10 log10(sum of f^2 / sum of (f - q)^2)."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Array

WORST_DB, BEST_DB = -99.0, 200.0


def decibels(signal: float, noise: float) -> float:
    """From -99 (not finite, or noise on silence) to 200 (equal), so that it is always a JSON number."""
    if noise == 0:
        return BEST_DB
    if not (0 < signal < math.inf and noise < math.inf):
        return WORST_DB
    return min(max(10 * (math.log10(signal) - math.log10(noise)), WORST_DB), BEST_DB)


def energies(expected: Array, actual: Array) -> tuple[float, float]:
    """Signal and noise of one pair, to be summed over samples. Where both hold the same infinity, neither counts."""
    if expected.shape != actual.shape:
        return 0.0, math.inf
    wanted, got = flat_reals(expected).astype(np.float64), flat_reals(actual)
    if not math.isfinite(signal := energy(wanted)):
        differ = np.isfinite(wanted) | ~((wanted == got) | (np.isnan(wanted) & np.isnan(got)))
        wanted, got = wanted[differ], got[differ]
        signal = energy(wanted)
    with np.errstate(invalid="ignore"):
        return signal, energy(np.subtract(wanted, got, out=wanted))


def flat_reals(values: Array) -> Array:
    """A complex number counts as its two parts."""
    return (np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values).reshape(-1)


def energy(values: Array) -> float:
    """The sum of squares, in float64."""
    flat = flat_reals(values)
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def rounded_decibels(signal: float, noise: float) -> float:
    return round(decibels(signal, noise), 2) + 0.0  # never -0.0
