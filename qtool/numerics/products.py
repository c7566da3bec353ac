"""Exact sums of products between the columns of integer matrices, for the statistics of a layer's input."""

from __future__ import annotations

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


def column_products(matrices: Array, leading: int) -> Array:
    """Takes contiguous int16 [groups, rows, columns]. Returns int32 [groups, leading columns, all columns]."""
    groups, rows, width = matrices.shape
    sums = np.zeros((groups, leading, width), np.int32)
    is_faster = kernels.active() in _FAST_PATHS or (kernels.enabled() and sums.size * rows <= _FEW_PRODUCTS)
    if is_faster and 0 < sums.size <= _MAX_SUMS_IN_C:
        launch.run_each("column_products", [(matrices, sums, _workspace(width))], width, leading)
        return sums
    for start in range(0, rows, _EXACT_ROWS):
        left, other = np.split(matrices[:, start : start + _EXACT_ROWS], [leading], axis=2)
        left = left.astype(np.float32)
        high, low = (left.mT @ digits.astype(np.float32) for digits in (other >> 8, other & 255))
        sums[:, :, :leading] += (left.mT @ left).astype(np.int32)
        sums[:, :, leading:] += (high.astype(np.int32) << 8) + low.astype(np.int32)
    return sums


def channel_products(matrices: Array, leading: int) -> Array:
    """The same, of contiguous [rows, columns, groups]. That suits a depthwise layer's many small groups."""
    _, width, groups = matrices.shape
    sums = np.zeros((leading, width, groups), np.int32)
    if not (kernels.enabled() and 0 < sums.size <= _MAX_SUMS_IN_C):
        return column_products(np.ascontiguousarray(matrices.transpose(2, 0, 1)), leading)
    launch.run_each("channel_products", [(matrices, sums, _workspace(width * _WIDEST_STRIP))], width, leading)
    return np.ascontiguousarray(sums.transpose(2, 0, 1))


def _workspace(columns: int) -> Array:
    """With room to fill up the last strip, and to align the first."""
    return np.empty((columns + 2 * _WIDEST_STRIP) * _WORDS_PER_COLUMN, np.int32)
