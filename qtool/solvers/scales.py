"""The scales of weights, from their values."""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.model.dtypes import code_range
from qtool.targets.weight_schemes import WeightScheme

MIN_SCALE = 1e-12
_MIN_BLOCK_SCALE = 2.0**-17  # float16 holds eight significant bits down to here
_SHRINKS = np.linspace(0.95, 0.45, 11, dtype=np.float32)


def weight_bounds(dtype: str) -> tuple[int, int]:
    """Kernels assume that signed weights of 8 bits and more never take the lowest code."""
    first, last = code_range(dtype)
    return (-last, last) if dtype in ("int8", "int16") else (first, last)


def scales_for(low: Array, high: Array, form: WeightScheme) -> tuple[Array, Array]:
    first, last = weight_bounds(form.dtype)
    low, high = np.minimum(low, 0), np.maximum(high, 0)
    if form.symmetric:
        return np.maximum(np.maximum(low / first, high / last), MIN_SCALE), np.zeros(low.shape, np.int64)
    scale = np.maximum((high - low) / (last - first), MIN_SCALE)
    return scale, np.clip(first - np.rint(low / scale), first, last).astype(np.int64)


def block_scales(scales: Array) -> Array:
    """The file holds float16 and XNNPACK computes with bfloat16, so a block's scale must be exact in both."""
    bits = np.maximum(scales, _MIN_BLOCK_SCALE, dtype=np.float32).view(np.uint32)
    return np.asarray((bits + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


def best_shrinks(rows: Array, scale: Array, form: WeightScheme, importance: Array | None = None) -> Array:
    """For each row, the fraction of its symmetric scale with the least squared error, weighted by `importance`."""
    steps = (rows / scale[:, None]).astype(np.float32)

    def error(shrink: np.float32) -> Array:
        missed = np.clip(np.rint(steps / shrink), *weight_bounds(form.dtype)) * shrink - steps
        return np.asarray(np.einsum("ij,ij->i", missed, missed if importance is None else missed * importance))

    shrinks = np.concatenate([np.ones(1, np.float32), _SHRINKS])
    return np.asarray(shrinks[np.argmin([error(shrink) for shrink in shrinks], axis=0)])
