"""Sums of products between the columns of matrices, for the statistics of a layer's input."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool import kernels
from qtool.kernels import launch
from qtool.numerics.arrays import Array

# Within these, no sum leaves int32.
MAX_LEADING, MAX_OTHER, MAX_ROWS = 255, 2047, 4096

_MAX_SUMS_IN_C = 1 << 24  # as the role c in kernels/c/table.h
_EXACT_ROWS = 256  # float32 holds the sum of so many products of two bytes
# Only these paths multiply int16 faster than BLAS does float32. On the others, C saves only the cost of the calls.
_FAST_PATHS, _FEW_PRODUCTS = ("avx512", "avx2"), 1 << 17
_WORDS_PER_COLUMN, _WIDEST_STRIP = 129, 32  # of the workspace, as `strip` in kernels/c/products.h
_ROWS_AT_ONCE, _CHANNEL_BLOCK = 24, 16  # as in kernels/c/taps.h


def column_products(matrices: Array, leading: int) -> Array:
    """Exact. Takes contiguous int16 [groups, rows, columns]. Returns int32 [groups, leading columns, all columns]."""
    groups, rows, width = matrices.shape
    sums = np.zeros((groups, leading, width), np.int32)
    is_faster = kernels.active() in _FAST_PATHS or (kernels.enabled() and sums.size * rows <= _FEW_PRODUCTS)
    if is_faster and 0 < sums.size <= _MAX_SUMS_IN_C:
        # With room to fill up the last strip, and to align the first.
        workspace = np.empty((width + 2 * _WIDEST_STRIP) * _WORDS_PER_COLUMN, np.int32)
        launch.run_each("column_products", [(matrices, sums, workspace)], width, leading)
        return sums
    for start in range(0, rows, _EXACT_ROWS):
        left, other = np.split(matrices[:, start : start + _EXACT_ROWS], [leading], axis=2)
        left = left.astype(np.float32)
        high, low = (left.mT @ digits.astype(np.float32) for digits in (other >> 8, other & 255))
        sums[:, :, :leading] += (left.mT @ left).astype(np.int32)
        sums[:, :, leading:] += (high.astype(np.int32) << 8) + low.astype(np.int32)
    return sums


def tap_products(
    pixels: Sequence[Array], tables: Sequence[Array], results: Sequence[Array], origin: Array, padding: float
) -> Array:
    """For a depthwise layer: float32 [channels, width, width], added up row by row, and sample by sample.

    A row holds the values that its taps read less `origin`, then its results, and then a 1. Each sample has stored
    values as [pixels, channels], int32 numbers of pixels as [rows, taps], in which -1 stands for `padding`, and float32
    results as [rows, results, channels]. All are contiguous.
    """
    channels, taps, extra = len(origin), tables[0].shape[1], results[0].shape[1]
    width, samples = taps + extra + 1, zip(pixels, tables, results, strict=True)
    if not kernels.enabled():
        sums = np.zeros((width, width, channels), np.float32)
        for values, table, own in samples:
            x = np.where(table[:, :, None] < 0, np.float32(padding), values[table]) - origin
            for row in np.concatenate([x, own, np.ones((len(x), 1, channels), np.float32)], axis=1):
                sums += row[:, None] * row
        return np.ascontiguousarray(sums.transpose(2, 0, 1))
    blocks = np.zeros((-(-channels // _CHANNEL_BLOCK), width, width, _CHANNEL_BLOCK), np.float32)
    shared = np.full(1, padding, np.float32), blocks, np.empty(width * _ROWS_AT_ONCE * (_CHANNEL_BLOCK + 1), np.float32)
    calls: list[tuple[Array, ...]] = [(values, table, origin, own, *shared) for values, table, own in samples]
    launch.run_each("tap_products_unsigned" if pixels[0].dtype == np.uint8 else "tap_products", calls, taps, extra)
    below, above = np.tril_indices(width, -1)
    blocks[:, below, above] = blocks[:, above, below]
    return blocks.transpose(0, 3, 1, 2).reshape(-1, width, width)[:channels]
