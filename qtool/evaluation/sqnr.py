"""Signal to quantization noise: 10 log10(sum of f^2 / sum of (f - q)^2)."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Array

WORST_DB, BEST_DB = -99.0, 200.0

# Many float32 values are summed in blocks of this length, as float32, which is five times as fast and right to six
# digits. BLAS would split a longer block among threads, and then round by their number.
_BLOCK, _MANY = 1024, 1 << 15
_SAFE_SUMS = (1e-20, 1e30)  # outside these, squares may have left float32's range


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
    if quick := finite_difference(expected, actual):
        return quick[:2]
    wanted, got = flat_reals(expected).astype(np.float64), flat_reals(actual)
    if not math.isfinite(signal := energy(wanted)):
        differ = np.isfinite(wanted) | ~((wanted == got) | (np.isnan(wanted) & np.isnan(got)))
        wanted, got = wanted[differ], got[differ]
        signal = energy(wanted)
    with np.errstate(invalid="ignore"):
        return signal, energy(np.subtract(wanted, got, out=wanted))


def finite_difference(expected: Array, actual: Array) -> tuple[float, float, Array] | None:
    """Signal, noise and each value's error, in float32. None unless that suits them, and saves time."""
    if not (expected.dtype == actual.dtype == np.float32 and expected.shape == actual.shape and actual.size >= _MANY):
        return None
    with np.errstate(all="ignore"):
        missed = expected - actual
    signal, noise = energy(expected), energy(missed)
    return (signal, noise, missed) if math.isfinite(signal + noise) else None


def flat_reals(values: Array) -> Array:
    """A complex number counts as its two parts."""
    return (np.stack([values.real, values.imag]) if values.dtype.kind == "c" else values).reshape(-1)


def energy(values: Array) -> float:
    """The sum of squares."""
    flat = flat_reals(values)
    if flat.dtype == np.float32 and flat.size >= _MANY:
        rest = flat.size % _BLOCK
        blocks = flat[rest:].reshape(-1, _BLOCK)
        with np.errstate(all="ignore"):
            total = float(np.vecdot(blocks, blocks).sum(dtype=np.float64)) + energy(flat[:rest])
        if _SAFE_SUMS[0] < total < _SAFE_SUMS[1] or not flat.any():
            return total
    return float(np.einsum("i,i", flat, flat, dtype=np.float64))


def rounded_decibels(signal: float, noise: float) -> float:
    return round(decibels(signal, noise), 2) + 0.0  # never -0.0
