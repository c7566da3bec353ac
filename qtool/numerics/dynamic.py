"""XNNPACK's dynamic quantization (qd8 and qdu8): each row gets parameters of its own."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qtool import kernels
from qtool.errors import UsageError
from qtool.kernels import launch
from qtool.numerics.arrays import LIMITS, Array, contiguous, destination, kernel_output, numbers, require_choice
from qtool.numerics.rounding import round_to_bfloat16
from qtool.numerics.statistics import row_min_max

SOURCES = ("float32", "float16", "bfloat16")


class DynamicParams(NamedTuple):
    """Each row's parameters as XNNPACK has them, so a degenerate row's scale can be zero, infinite or NaN.

    `multiplier` quantizes, and is rounded to the source type. `scale` dequantizes, and is not.
    """

    scale: Any
    zero_point: Any
    multiplier: Any
    dtype: str

    def against(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """The scale and the zero point, shaped to broadcast against the rows of an array of that shape."""
        if np.ndim(self.scale) == 0:
            return np.asarray(self.scale), np.asarray(self.zero_point)
        if self.scale.shape != shape[:-1]:
            raise UsageError(f"The parameters are for rows of shape {self.scale.shape}, not {shape[:-1]}.")
        return self.scale[..., None], self.zero_point[..., None]


def dynamic_params(lo: ArrayLike, hi: ArrayLike, dtype: str = "int8", source: str = "float32") -> DynamicParams:
    """The parameters of rows with these extremes, which are first rounded to `source`."""
    _require_types(dtype, source)
    low, high = _in_source(numbers(lo, "lower end"), source), _in_source(numbers(hi, "upper end"), source)
    if low.shape != high.shape and 1 not in (low.size, high.size):
        raise UsageError(f"The lower ends have shape {low.shape}, but the upper ends {high.shape}.")
    with np.errstate(all="ignore"):
        # As on x86, a NaN lower end counts as zero and a NaN upper end stays.
        low, high = np.where(low < 0, low, 0), np.maximum(high, 0)
        multiplier = np.where(low == high, np.float32(1), np.float32(255) / (high - low))
        below, above = low * multiplier, high * multiplier
        ideal = np.where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
        zero_point = np.rint(np.fmin(np.fmax(ideal, -128), 127)).astype(np.int32) + (128 + LIMITS[dtype][0])
        return DynamicParams(1 / multiplier, zero_point, _in_source(multiplier, source)[()], dtype)


def quantize_rows(
    x: ArrayLike, dtype: str = "int8", source: str = "float32", *, out: Array | None = None
) -> tuple[Array, DynamicParams]:
    """The codes and the parameters of each row along the last axis. Values are first rounded to `source`."""
    _require_types(dtype, source)
    values = numbers(x, "input")
    if values.ndim == 0:
        raise UsageError("The input must be a row or an array of rows, not one number.")
    out = destination(out, values.shape, dtype)
    if kernels.enabled() and values.size:
        return out, _quantize_rows_in_c(values, dtype, source, out)
    values, rows = _in_source(values, source), values.shape[:-1]
    low, high = row_min_max(values.reshape(int(np.prod(rows)), values.shape[-1]))
    params = dynamic_params(low.reshape(rows), high.reshape(rows), dtype, source)
    out[...] = dynamic_codes(values, np.expand_dims(params.multiplier, -1), params.against(out.shape)[1], dtype)
    return out, params


def dynamic_codes(x: Array, multiplier: Array, zero_point: Array, dtype: str) -> Array:
    """XNNPACK's element rule. Its kernels disagree on a NaN product; here that is the zero point."""
    with np.errstate(all="ignore"):
        # The least float32 in place of zero changes no finite value's code, and lets infinities saturate.
        product = x * np.where(multiplier == 0, np.finfo(np.float32).smallest_subnormal, multiplier)
        return np.asarray(np.clip(np.rint(np.nan_to_num(product)) + zero_point, *LIMITS[dtype]))


def _quantize_rows_in_c(values: Array, dtype: str, source: str, out: Array) -> DynamicParams:
    keeps_halves = source == "float16" and values.dtype == np.float16
    values = contiguous(values, np.float16 if keeps_halves else np.float32)
    rows, width = values.shape[:-1], values.shape[-1]
    scale, zero_point, multiplier = (np.empty(rows, kind) for kind in (np.float32, np.int32, np.float32))
    with kernel_output(out, values) as codes:
        per_row = [array.reshape(-1) for array in (scale, zero_point, multiplier)]
        arrays = [values.reshape(-1, width), codes.reshape(-1, width), *per_row]
        launch.by_row(f"quantize_rows_{source}", arrays, [np.array([LIMITS[dtype][0]], np.int32)])
    return DynamicParams(scale[()], zero_point[()], multiplier[()], dtype)


def _require_types(dtype: str, source: str) -> None:
    require_choice("dtype of XNNPACK's dynamic rule", dtype, ("int8", "uint8"))
    require_choice("source", source, SOURCES)


def _in_source(values: Array, source: str) -> Array:
    """The nearest values of the source type, as float32."""
    values = contiguous(values, np.float32)
    if source == "float16":
        return contiguous(contiguous(values, np.float16), np.float32)
    return round_to_bfloat16(values) if source == "bfloat16" else values
