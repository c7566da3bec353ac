"""RSQRT in float32, int8 and int16, as each runtime computes it."""

from __future__ import annotations

import functools

import numpy as np
from numpy.typing import ArrayLike

from qtool import kernels
from qtool.errors import UsageError
from qtool.kernels import launch
from qtool.numerics.arrays import (
    LIMITS,
    Array,
    contiguous,
    destination,
    integers,
    kernel_output,
    numbers,
    reals,
    require_choice,
)
from qtool.numerics.params import QuantParams
from qtool.numerics.rsqrt_codes import RULES

RUNTIMES = {"litert": "LiteRT", "tflite-micro": "TFLite Micro", "onert-micro": "onert-micro", "exact": "exact"}


def rsqrt(
    x: ArrayLike,
    input_params: QuantParams | None = None,
    output_params: QuantParams | None = None,
    runtime: str = "litert",
    *,
    out: Array | None = None,
) -> Array:
    """1 / sqrt(x): of real values without parameters, else of codes. Raises UsageError where the runtime would fail."""
    require_choice("runtime", runtime, RUNTIMES)
    if input_params is None and output_params is None:
        return _of_reals(numbers(x, "input"), runtime, out)
    if not (isinstance(input_params, QuantParams) and isinstance(output_params, QuantParams)):
        raise UsageError("Integer rsqrt needs QuantParams for both the input and the output.")
    if reason := refusal(runtime, input_params, output_params):
        raise UsageError(reason)
    codes = integers(x, input_params.dtype, "input code")
    parameters = [*input_params.against(codes.shape), *output_params.against(codes.shape)]
    out = destination(out, codes.shape, output_params.dtype)
    if codes.size and fails_below_zero(runtime):
        _refuse_negative(codes, parameters[1], runtime)
    shape = np.broadcast_shapes(*(parameter.shape for parameter in parameters))
    channels = int(np.prod(shape))
    if codes.size and codes.size >= channels * 256**codes.itemsize and channels == max(shape, default=1):
        tables = _tables(runtime, input_params.dtype, *(tuple(parameter.flat) for parameter in parameters))
        axis = -len(shape) or -1
        _look_up(contiguous(np.moveaxis(codes, axis, -1), codes.dtype), tables, np.moveaxis(out, axis, -1))
    else:
        out[...] = _of_codes(runtime, codes, *parameters)
    return out


def refusal(runtime: str, input_params: QuantParams, output_params: QuantParams) -> str | None:
    """Why the runtime would not run an RSQRT with these tensors, whatever their values."""
    dtype = input_params.dtype
    if dtype != output_params.dtype or dtype not in ("int8", "int16"):
        return f"rsqrt needs its input and output both int8 or both int16, not {dtype} and {output_params.dtype}."
    if (runtime, dtype) not in RULES:
        return f"{RUNTIMES[runtime]} has no {dtype} rsqrt."
    if dtype == "int16" and (np.any(input_params.zero_point) or np.any(output_params.zero_point)):
        return "int16 rsqrt needs both zero points to be 0; LiteRT and TFLite Micro refuse any other."
    return None


def fails_below_zero(runtime: str) -> bool:
    return runtime != "onert-micro"


def _refuse_negative(codes: Array, zero_point: Array, runtime: str) -> None:
    flat = codes.reshape(-1)
    lowest = min(launch.in_parts(lambda part: int(flat[part].min()), flat.size, flat.size))
    if lowest < zero_point.max() and (negative := codes < zero_point.astype(codes.dtype)).any():
        code, zero = codes[negative][0], np.broadcast_to(zero_point, codes.shape)[negative][0]
        outcome = "it has no real rsqrt" if runtime == "exact" else f"{RUNTIMES[runtime]} fails on it"
        raise UsageError(f"The input code {code} is below the zero point {zero}, so it is negative, and {outcome}.")


def _of_reals(given: Array, runtime: str, out: Array | None) -> Array:
    if given.dtype.name in ("int8", "int16"):
        raise UsageError(f"rsqrt of {given.dtype} codes needs input_params and output_params.")
    values, out = reals(given), destination(out, given.shape, "float32")
    if kernels.enabled():
        with kernel_output(out, values) as results:
            launch.by_element("rsqrt_exact" if runtime == "exact" else "rsqrt_float32", values, results)
    else:
        with np.errstate(all="ignore"):
            out[...] = 1 / np.sqrt(contiguous(values, np.float64) if runtime == "exact" else values)
    return out


def _of_codes(
    runtime: str, codes: Array, input_scale: Array, input_zero: Array, output_scale: Array, output_zero: Array
) -> Array:
    dtype = codes.dtype.name
    with np.errstate(all="ignore"):
        results = RULES[runtime, dtype](codes.astype(np.int64) - input_zero, input_scale, output_scale, output_zero)
        return np.asarray(np.clip(np.nan_to_num(results), *LIMITS[dtype]), dtype)


@functools.lru_cache(maxsize=4)
def _tables(runtime: str, dtype: str, *parameters: tuple[np.generic, ...]) -> Array:
    """A row of results for each channel, indexed by a code's bits read as unsigned."""
    codes = np.arange(256 ** np.dtype(dtype).itemsize).astype(dtype)
    return np.atleast_2d(_of_codes(runtime, codes, *(np.array(values)[:, None] for values in parameters)))


def _look_up(codes: Array, tables: Array, out: Array) -> None:
    rows = codes.reshape(-1, len(tables))
    if kernels.enabled():
        with kernel_output(out, codes) as results:
            launch.by_row(f"look_up_{codes.dtype}", [rows, results.reshape(rows.shape)], [tables])
    else:
        out[...] = tables[np.arange(len(tables)), rows].reshape(out.shape)
