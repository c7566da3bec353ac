"""Sums over rows of a layer's patches, and of their products with each other and with the float model's results."""

from __future__ import annotations

from functools import reduce
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Quantization
from qtool.numerics.affine import quantize
from qtool.numerics.params import QuantParams
from qtool.numerics.products import MAX_OTHER, MAX_ROWS, channel_products, column_products
from qtool.numerics.statistics import column_min_max

_NOTHING = np.empty(0, np.float32)
_CACHED_VALUES = 1 << 17  # that a core's own cache holds


class Sums(NamedTuple):
    """Of real values, for each group. X holds the patches, and Y the results."""

    rows: Array
    x: Array
    y: Array
    xx: Array = _NOTHING
    xy: Array = _NOTHING

    def add(self, other: Sums) -> Sums:
        for total, more in zip(self, other, strict=True):
            total += more
        return self


def sums_of(
    patches: Array,
    params: Quantization | None,
    results: Array,
    full: bool,
    origin: Array | None = None,
    crossed: bool = True,
) -> Sums:
    """`patches` is stored values: [groups, rows, taps, channels]. Unless `full`, the products are left out.

    `origin` is taken from every real row first: [groups, columns]. Unless `crossed`, `xy` may be left out.
    """
    groups, rows = patches.shape[:2]
    if (
        full
        and params
        and patches.itemsize == 1
        and origin is None
        and np.isfinite(extremes := column_min_max(results)).all()
    ):
        steps = np.maximum(np.abs(extremes).max(axis=0) / MAX_OTHER, np.finfo(np.float32).tiny)
        parts = (slice(start, start + MAX_ROWS) for start in range(0, rows, MAX_ROWS))
        return reduce(Sums.add, (_in_integers(patches[:, part], params, results[part], steps) for part in parts))
    x = _gathered(patches).reshape(groups, rows, -1)
    if params:
        x = (x - np.float32(params.zero_point[0])) * params.scale[0]
    if origin is not None:
        x = x - origin[:, None]
    y, ones = _gathered(_by_group(results, groups)), np.ones(rows, np.float32)
    sums = Sums(np.array(rows), ones @ x, ones @ y)
    return sums._replace(xx=x.mT @ x, xy=x.mT @ y if crossed else _NOTHING) if full else sums


def _in_integers(patches: Array, params: Quantization, results: Array, steps: Array) -> Sums:
    """The results are rounded to 12 bits, whose noise is a 250th of that of 8 bits over the same range."""
    groups, rows, taps, channels = patches.shape
    columns, scale = taps * channels, params.scale[0]
    codes = quantize(results, QuantParams(steps, 0, "int16"), "even")
    width, is_depthwise = columns + results.shape[1] // groups + 1, channels == 1 < groups
    memory = np.empty((rows, width, groups) if is_depthwise else (groups, rows, width), np.int16)
    joined = memory.transpose(2, 0, 1) if is_depthwise else memory
    np.subtract(patches, np.int16(params.zero_point[0]), out=joined[:, :, :columns].reshape(patches.shape))
    joined[:, :, columns:-1], joined[:, :, -1] = _by_group(codes, groups), 1
    found, steps = (channel_products if is_depthwise else column_products)(memory, columns), steps.reshape(groups, -1)
    x = np.multiply(found[:, :, -1], scale, dtype=np.float32)
    y = (np.ones(rows, np.float32) @ results).reshape(groups, -1)
    xx = np.multiply(found[:, :, :columns], scale * scale, dtype=np.float32)
    xy = np.multiply(found[:, :, columns:-1], scale * steps[:, None], dtype=np.float32)
    # Results that hardly vary all round the same way, which must not pass for something that they share with X.
    xy += x[:, :, None] * ((y - steps * codes.sum(axis=0, dtype=np.int32).reshape(groups, -1)) / rows)[:, None]
    return Sums(np.array(rows), x, y, xx, xy)


def _gathered(values: Array) -> Array:
    """[groups, rows, ...] as contiguous float32. Every group reads every row, so a few rows go at a time."""
    if len(values) == 1:
        return np.ascontiguousarray(values, np.float32)
    gathered, step = np.empty(values.shape, np.float32), max(_CACHED_VALUES // values[:, 0].size, 1)
    for start in range(0, values.shape[1], step):
        gathered[:, start : start + step] = values[:, start : start + step]
    return gathered


def _by_group(results: Array, groups: int) -> Array:
    return results.reshape(len(results), groups, -1).swapaxes(0, 1)
