"""oneDNN's saturate and round, as its CPU code does it."""

from __future__ import annotations

import numpy as np
from numpy.typing import ArrayLike

from qtool import kernels
from qtool.kernels import launch
from qtool.numerics.arrays import LIMITS, Array, contiguous, destination, kernel_output, numbers, require_choice
from qtool.numerics.rounding import round_to_bfloat16

SATURATE_TYPES = ("int8", "uint8", "int16", "int32", "float16", "bfloat16", "float32")
# 2**31 - 1 is no float32, and the nearest one would overflow int32.
LARGEST_FLOAT32_IN_INT32 = 2147483520


def saturate(x: ArrayLike, dtype: str, *, out: Array | None = None) -> Array:
    """Integer types: limits to the type and rounds ties to even; NaN gives 0. Float types: rounds, never limits.

    Real input is taken as float32, and integer input exactly. bfloat16 results are held as float32.
    """
    require_choice("dtype", dtype, SATURATE_TYPES)
    values = numbers(x, "input")
    values = contiguous(values, {"f": "float32", "b": "uint8"}.get(values.dtype.kind, values.dtype.name))
    out = destination(out, values.shape, dtype)
    (_to_integers if dtype in LIMITS else _to_floats)(values, dtype, out)
    return out


def _to_integers(values: Array, dtype: str, out: Array) -> None:
    low, high = LIMITS[dtype]
    real = values.dtype == np.float32
    high = min(high, LARGEST_FLOAT32_IN_INT32) if real else high
    if kernels.enabled() and (real or values.dtype.name in ("int8", "uint8", "int16", "int32")):
        kernel = {"f": "saturate_float32", "i": "saturate_signed", "u": "saturate_unsigned"}[values.dtype.kind]
        limits = [np.array(end, np.float32 if real else np.int32) for end in (low, high)]
        with kernel_output(out, values) as codes:
            launch.by_element(kernel, values, codes, limits)
    else:  # float64 holds every value that is not limited exactly.
        out[...] = np.rint(np.clip(np.nan_to_num(contiguous(values, np.float64)), low, high))


def _to_floats(values: Array, dtype: str, out: Array) -> None:
    if values.dtype != np.int32:
        values = contiguous(values, np.float32)
    if kernels.enabled() and dtype != "float32":
        with kernel_output(out, values) as results:
            launch.by_element(
                f"convert_int32_{dtype}" if values.dtype == np.int32 else f"convert_{dtype}", values, results
            )
        return
    values = contiguous(values, np.float32)
    bits = values.view(np.uint32)
    if dtype == "bfloat16":  # Subnormals become a zero of their sign.
        out[...] = round_to_bfloat16(np.where(bits & 0x7F800000, bits, bits & 0x80000000).view(np.float32))
    elif dtype == "float16":  # With the quiet bit set first, NumPy keeps a NaN's leading bits as they are.
        out[...] = contiguous(np.where(np.isnan(values), bits | 0x400000, bits).view(np.float32), np.float16)
    else:
        out[...] = values
