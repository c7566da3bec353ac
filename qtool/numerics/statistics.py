"""Extremes and histograms of float32 tensors.

Infinities count as extremes, one NaN makes both ends NaN, no values give (+inf, -inf), and -0.0 counts as 0.0.
So results do not depend on the order of the values, the number of threads or the kernel path.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
from numpy.typing import ArrayLike

from qtool import kernels
from qtool.errors import UsageError
from qtool.kernels import launch
from qtool.numerics.arrays import Array, reals

_NO_LOW, _NO_HIGH = np.array([[np.inf], [-np.inf]], np.float32)


def no_extremes(channels: int) -> tuple[Array, Array]:
    """The lows and highs of no values at all, for update_extremes to start from."""
    return _NO_LOW.repeat(channels), _NO_HIGH.repeat(channels)


def update_extremes(arrays: Sequence[Array], lows: Sequence[Array], highs: Sequence[Array]) -> None:
    """Widens lows[i] and highs[i] in place to hold the contiguous float32 arrays[i].

    They have length 1 for the whole array, or the length of its last axis for each channel. No reference to an
    array is kept, so these may be views of a runtime's memory.
    """
    calls: list[tuple[Array, ...]] = list(zip(arrays, lows, highs, strict=True))
    if kernels.enabled():
        launch.run_each("column_extremes", calls)
        return
    for array, low, high in calls:
        if array.size:
            lowest, highest = _extremes(array.reshape(-1, low.size), axis=0)
            low[...], high[...] = np.minimum(low, lowest), np.maximum(high, highest)


def min_max(x: ArrayLike) -> tuple[float, float]:
    low, high = column_min_max(reals(x).reshape(-1, 1))
    return float(low[0]), float(high[0])


def column_min_max(x: ArrayLike) -> tuple[Array, Array]:
    """The extremes of each column of a matrix."""
    matrix = reals(x)

    def scan(rows: slice) -> tuple[Array, Array]:
        low, high = no_extremes(matrix.shape[1])
        update_extremes([matrix[rows]], [low], [high])
        return low, high

    (low, high), *others = launch.in_parts(scan, len(matrix), matrix.size)
    for other_low, other_high in others:
        low, high = np.minimum(low, other_low), np.maximum(high, other_high)
    return low, high


def row_min_max(x: ArrayLike) -> tuple[Array, Array]:
    """The extremes of each row of a matrix."""
    matrix = reals(x)
    if not kernels.enabled():
        return _extremes(matrix, axis=1)
    low, high = no_extremes(len(matrix))
    launch.by_row("row_extremes", [matrix, low, high])
    return low, high


def add_histograms(arrays: Sequence[ArrayLike], spans: Sequence[tuple[float, float]], counts: Sequence[Array]) -> None:
    """Counts the finite, non-zero values of arrays[i] into the int64 counts[i], whose equal bins cover spans[i].

    Values outside go to the end bins, and an empty span has all in the first.
    """
    if any(own.dtype != np.int64 or own.ndim != 1 or not 0 < own.size <= 1 << 24 for own in counts):
        raise UsageError("A histogram's counts must be one row of 1 to 2**24 int64 values.")
    starts = reals([low for low, _ in spans]).reshape(-1, 1)
    widths = (float(high) - float(low) for low, high in spans)
    densities = reals([own.size / width if width > 0 else 0 for own, width in zip(counts, widths, strict=True)])
    calls: list[tuple[Array, ...]] = list(
        zip(map(reals, arrays), starts, densities.reshape(-1, 1), counts, strict=True)
    )
    if kernels.enabled():
        launch.run_each("histogram", calls)
        return
    for values, start, density, own in calls:
        with np.errstate(all="ignore"):
            position = (values[np.isfinite(values) & (values != 0)] - start) * density
        own[...] += np.bincount(np.fmin(np.fmax(position, 0), own.size - 1).astype(np.intp), minlength=own.size)


def _extremes(matrix: Array, axis: int) -> tuple[Array, Array]:
    with np.errstate(invalid="ignore"):  # Adding zero turns -0.0 into 0.0.
        return matrix.min(axis, initial=np.inf) + 0, matrix.max(axis, initial=-np.inf) + 0
