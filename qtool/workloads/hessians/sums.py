"""Sums over rows of a layer's patches, and of their products with each other and with the float model's results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import reduce
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Quantization
from qtool.numerics.affine import quantize
from qtool.numerics.params import QuantParams
from qtool.numerics.products import MAX_OTHER, MAX_ROWS, column_products, tap_products
from qtool.numerics.statistics import column_min_max
from qtool.workloads.hessians.patches import PADDING

_NOTHING = np.empty(0, np.float32)


class Patches(NamedTuple):
    """Rows of a layer's input, from some samples."""

    pixels: Sequence[Array]  # each sample's stored values: [pixels, channels]
    tables: Sequence[Array]  # and the pixel that each tap reads: [rows, taps]
    groups: int
    params: Quantization | None

    @property
    def scale(self) -> np.float32:
        return np.float32(self.params.scale[0] if self.params else 1)

    @property
    def zero_point(self) -> int:
        return int(self.params.zero_point[0]) if self.params else 0

    @property
    def is_depthwise(self) -> bool:
        return self.pixels[0].shape[1] == self.groups > 1

    @property
    def has_exact_sums(self) -> bool:
        return self.pixels[0].itemsize == 1 and not self.is_depthwise

    def origin(self) -> Array:
        """A stored value for each channel to take sums around, or a large mean would cancel all of float32's digits."""
        values = self.pixels[0].take(self.tables[0][:, self.tables[0].shape[1] // 2], axis=0)
        mean: Array = values.mean(axis=0, dtype=np.float32)
        return np.full_like(mean, self.zero_point) if self.has_exact_sums else mean

    def real(self, origin: Array) -> Array:
        """That origin for each column: [groups, columns]."""
        values = (origin.astype(np.float64) - self.zero_point) * self.scale
        return np.tile(values.reshape(self.groups, -1), self.tables[0].shape[1])

    def gathered(self) -> Array:
        """Stored values, as [rows, taps, channels]."""
        table, start = np.concatenate(self.tables), 0
        stored = np.empty((*table.shape, self.pixels[0].shape[1]), self.pixels[0].dtype)
        for values, own in zip(self.pixels, self.tables, strict=True):
            values.take(own, 0, stored[start : start + len(own)], mode="clip")
            start += len(own)
        stored[table == PADDING] = self.zero_point
        return stored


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


def sums_of(patches: Patches, origin: Array, results: Array, full: bool, crossed: bool = True) -> Sums:
    """X is taken around `origin`. `results` is [rows, outputs], and may have no outputs.

    Unless `full`, the products are left out. Unless `crossed`, `xy` may be.
    """
    groups, rows = patches.groups, len(results)
    if full and patches.is_depthwise:
        return _of_depthwise(patches, origin, results)
    stored = patches.gathered()
    if full and patches.has_exact_sums and np.isfinite(peaks := _peaks(results)).all():
        steps = np.maximum(peaks / MAX_OTHER, np.finfo(np.float32).tiny)
        parts = (slice(start, start + MAX_ROWS) for start in range(0, rows, MAX_ROWS))
        return reduce(Sums.add, (_in_integers(patches, stored[part], results[part], steps) for part in parts))
    values = stored.astype(np.float32, copy=False)
    values -= origin
    if patches.params:
        values *= patches.scale
    ones = np.ones(rows, np.float32)
    totals = (ones @ values.reshape(rows, -1)).reshape(1, *values.shape[1:])
    sums = Sums(np.array(rows), _by_group(totals, groups).reshape(groups, -1), (ones @ results).reshape(groups, -1))
    if not full:
        return sums
    x, y = _by_group(values, groups).reshape(groups, rows, -1), _by_group(results[:, None], groups)[:, :, 0]
    return sums._replace(xx=x.mT @ x, xy=x.mT @ y if crossed else _NOTHING)


def _of_depthwise(patches: Patches, origin: Array, results: Array) -> Sums:
    rows, taps, scale = len(results), patches.tables[0].shape[1], patches.scale
    by_channel = np.ascontiguousarray(results.reshape(rows, patches.groups, -1).mT)
    each = np.split(by_channel, np.cumsum([len(table) for table in patches.tables[:-1]], dtype=int))
    found = tap_products(patches.pixels, patches.tables, each, origin, patches.zero_point)
    x, y = slice(taps), slice(taps, -1)
    xx, xy = found[:, x, x] * (scale * scale), found[:, x, y] * scale
    return Sums(np.array(rows), found[:, x, -1] * scale, found[:, y, -1].copy(), xx, xy)


def _in_integers(patches: Patches, stored: Array, results: Array, steps: Array) -> Sums:
    """The results are rounded to 12 bits, whose noise is a 250th of that of 8 bits over the same range."""
    groups, rows, scale = patches.groups, len(stored), patches.scale
    stored, columns = _by_group(stored, groups), stored[0].size // groups
    codes = quantize(results, QuantParams(steps, 0, "int16"), "even") if results.size else results.astype(np.int16)
    joined = np.empty((groups, rows, columns + results.shape[1] // groups + 1), np.int16)
    np.subtract(stored, np.int16(patches.zero_point), out=joined[:, :, :columns].reshape(stored.shape))
    joined[:, :, columns:-1], joined[:, :, -1] = _by_group(codes[:, None], groups)[:, :, 0], 1
    found, steps = column_products(joined, columns), steps.reshape(groups, -1)
    x = np.multiply(found[:, :, -1], scale, dtype=np.float32)
    y = (np.ones(rows, np.float32) @ results).reshape(groups, -1)
    xx = np.multiply(found[:, :, :columns], scale * scale, dtype=np.float32)
    xy = np.multiply(found[:, :, columns:-1], scale * steps[:, None], dtype=np.float32)
    # Results that hardly vary all round the same way, which must not pass for something that they share with X.
    xy += x[:, :, None] * ((y - steps * codes.sum(axis=0, dtype=np.int32).reshape(groups, -1)) / rows)[:, None]
    return Sums(np.array(rows), x, y, xx, xy)


def _peaks(results: Array) -> Array:
    return np.asarray(np.abs(column_min_max(results)).max(axis=0)) if results.size else _NOTHING


def _by_group(values: Array, groups: int) -> Array:
    """A view of [rows, taps, channels] as [groups, rows, taps, channels of a group]."""
    return values.reshape(*values.shape[:2], groups, values.shape[2] // groups).transpose(2, 0, 1, 3)
