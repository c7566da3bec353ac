"""Quantizes a tensor as each toolchain does when it holds the values: parameters and codes together."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import UsageError
from qtool.numerics.affine import quantize
from qtool.numerics.arrays import LIMITS, Array, along_axis, reals, storage
from qtool.numerics.dynamic import dynamic_codes, dynamic_params
from qtool.numerics.params import QuantParams, checked_range, choose_params, one_asymmetric
from qtool.numerics.rounding import round_away
from qtool.numerics.statistics import row_min_max


def quantize_tensor(
    x: ArrayLike,
    dtype: str = "int8",
    scheme: str = "tflite",
    symmetric: bool = False,
    *,
    axis: int | None = None,
    extremes: tuple[ArrayLike, ArrayLike] | None = None,
) -> tuple[Array, QuantParams]:
    """The codes and the parameters: for the whole tensor, or for each channel along `axis`.

    The range is that of the values, unless `extremes` gives its two ends.
    """
    values = reals(x)
    low, high = checked_range(*(_extremes(values, axis) if extremes is None else extremes))
    params = choose_params(low, high, dtype, scheme, symmetric, axis=axis)
    low, high = (along_axis(end, values.shape, axis, "range") for end in (low, high))
    scale, zero_point = params.against(values.shape)
    first, last = LIMITS[dtype]
    with np.errstate(all="ignore"):
        if symmetric or (scheme, dtype) == ("one", "int16"):
            most = (last - zero_point).astype(np.float32)
            steps = _one_symmetric(values, scale, most) if scheme == "one" else values * (most / np.maximum(-low, high))
            codes = np.clip(round_away(np.nan_to_num(steps)), -most, most) + zero_point
        elif scheme == "one":
            codes = _one_asymmetric(values, low, high) + first
        elif scheme == "xnnpack":
            codes = dynamic_codes(values, dynamic_params(low, high).multiplier, zero_point, dtype)
        elif scheme == "tflite-hybrid":
            codes = round_away(zero_point.astype(np.float32) + np.nan_to_num(values * (1 / scale)))
        else:
            codes = quantize(values, params)
    return np.asarray(np.clip(codes, first, last, dtype=np.float64), storage(dtype)), params


def _extremes(values: Array, axis: int | None) -> tuple[Array, Array]:
    if values.size == 0:
        raise UsageError("There are no values to take a range from.")
    if axis is None:
        low, high = row_min_max(values.reshape(1, -1))
        return low[0], high[0]
    if not -values.ndim <= axis < values.ndim:
        raise UsageError(f"The input's shape {values.shape} has no axis {axis}.")
    return row_min_max(np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1))


def _one_symmetric(values: Array, scale: Array, most: Array) -> Array:
    return np.asarray(np.clip(values, -most * scale, most * scale) * (1 / scale))


def _one_asymmetric(values: Array, low: Array, high: Array) -> Array:
    """Counts steps from the lower end, once both ends are nudged to lie on a code."""
    scale, zero_point = one_asymmetric(low, high)
    start, end = (np.asarray((code - zero_point) * scale, np.float32) for code in (0, 255))
    return round_away((np.clip(np.nan_to_num(values), start, end) - start) * (1 / np.asarray(scale, np.float32)))
