"""The roundings that the runtimes are built from. docs/arithmetic.md derives them."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from qtool.numerics.arrays import INT32_MAX, INT32_MIN, Array


def round_away(x: Array) -> Array:
    """To nearest, ties away from zero. floor(x + 0.5) would be wrong just below one half."""
    whole = np.trunc(x)
    with np.errstate(invalid="ignore"):
        return np.where(np.abs(x - whole) >= 0.5, whole + np.sign(x), whole)


def shift_ties_up(x: Array, shift: ArrayLike) -> Array:
    """int64 x / 2**shift to nearest, ties towards +infinity. Any shift from 0 on; never overflows."""
    count = np.asarray(shift, np.int64)
    half = (x >> np.clip(count - 1, 0, 63)) & (count > 0)
    return np.asarray((x >> np.minimum(count, 63)) + half)


def shift_ties_away(x: Array, shift: ArrayLike) -> Array:
    """int64 x / 2**shift to nearest, ties away from zero: gemmlowp's RoundingDivideByPOT."""
    return np.asarray(np.sign(x) * shift_ties_up(np.abs(x), shift))


def saturate_int32(x: Array) -> Array:
    return np.asarray(np.clip(x, INT32_MIN, INT32_MAX))


def high_multiply(a: ArrayLike, b: ArrayLike) -> Array:
    """a * b / 2**31 with ties up: gemmlowp's SaturatingRoundingDoublingHighMul. Only (-2**31)**2 saturates."""
    return saturate_int32(shift_ties_up(np.multiply(a, b, dtype=np.int64), 31))


def round_to_bfloat16(x: Array) -> Array:
    """float32 to the nearest bfloat16, ties to even, still as float32. A NaN keeps its leading bits and turns quiet."""
    bits = x.view(np.uint32).astype(np.int64)
    rounded = np.where(np.isnan(x), bits | 0x400000, bits + 0x7FFF + ((bits >> 16) & 1))
    return np.asarray(rounded & 0xFFFF0000).astype(np.uint32).view(np.float32)
