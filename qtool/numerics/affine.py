"""Real values to codes and back, with given parameters."""

from __future__ import annotations

import math

import numpy as np
from numpy.typing import ArrayLike

from qtool import kernels
from qtool.errors import UsageError
from qtool.kernels import launch
from qtool.numerics.arrays import (
    Array,
    Bounds,
    code_bounds,
    destination,
    integers,
    kernel_output,
    reals,
    require_choice,
)
from qtool.numerics.dynamic import DynamicParams
from qtool.numerics.params import QuantParams
from qtool.numerics.rounding import round_away

QUANTIZE_ROUNDINGS = ("away", "even", "xnnpack")


def quantize(
    x: ArrayLike,
    params: QuantParams,
    rounding: str = "away",
    *,
    out: Array | None = None,
    bounds: Bounds | None = None,
) -> Array:
    """round(x / scale) + zero_point in float32, limited to `bounds` or the type. NaN counts as zero.

    Ties go "away" from zero, as in TFLite's reference kernel, or to "even". "xnnpack" also rounds to even, but
    multiplies by 1 / scale.
    """
    require_choice("rounding", rounding, QUANTIZE_ROUNDINGS)
    if not isinstance(params, QuantParams):
        raise UsageError(f"The parameters must be QuantParams, not {type(params).__name__}.")
    values = reals(x)
    scale, zero_point = params.against(values.shape)
    low, high = code_bounds(bounds, params.dtype)
    out = destination(out, values.shape, params.dtype)
    with np.errstate(all="ignore"):
        factor = np.asarray(1 / scale) if rounding == "xnnpack" else scale
        if kernels.enabled() and params.dtype != "int32":
            reach = [np.asarray(end - zero_point, np.float32) for end in (low, high)]
            with kernel_output(out, values) as codes:
                parameters = [factor, *reach, zero_point]
                launch.by_element(f"quantize_{rounding}", values, codes, parameters, _inner(values, scale))
        else:
            steps = np.nan_to_num(values * factor if rounding == "xnnpack" else values / factor)
            out[...] = np.clip((round_away(steps) if rounding == "away" else np.rint(steps)) + zero_point, low, high)
    return out


def dequantize(q: ArrayLike, params: QuantParams | DynamicParams, *, out: Array | None = None) -> Array:
    """scale * (q - zero_point), rounded once to float32."""
    if not isinstance(params, QuantParams | DynamicParams):
        raise UsageError(f"The parameters must be QuantParams or DynamicParams, not {type(params).__name__}.")
    codes = integers(q, params.dtype, "code")
    scale, zero_point = params.against(codes.shape)
    out = destination(out, codes.shape, "float32")
    if kernels.enabled() and params.dtype != "int32":
        kernel = "dequantize_unsigned" if params.dtype == "uint8" else "dequantize_signed"
        with kernel_output(out, codes) as values:
            launch.by_element(kernel, codes, values, [scale, zero_point], _inner(codes, scale))
    else:
        with np.errstate(all="ignore"):
            out[...] = np.subtract(codes, zero_point, dtype=np.float64) * scale
    return out


def _inner(x: Array, parameter: Array) -> int:
    """How many neighbouring elements of x share one entry of a parameter that broadcasts against it."""
    last_varying = max((axis - parameter.ndim for axis, size in enumerate(parameter.shape) if size != 1), default=-1)
    return math.prod(x.shape[x.ndim + last_varying + 1 :])
