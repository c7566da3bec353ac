"""Turns callers' arguments into checked, contiguous arrays."""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, DTypeLike, NDArray

from qtool.errors import UsageError

Array = NDArray[Any]
Bounds = tuple[int, int]

LIMITS: dict[str, Bounds] = {
    "int4": (-8, 7),
    "int8": (-128, 127),
    "uint8": (0, 255),
    "int16": (-32768, 32767),
    "int32": (-(2**31), 2**31 - 1),
    "int64": (-(2**63), 2**63 - 1),
}
INT32_MIN, INT32_MAX = LIMITS["int32"]


def storage(dtype: str) -> np.dtype[Any]:
    """NumPy has neither int4 nor bfloat16, so their values are held in the next wider type."""
    return np.dtype({"int4": "int8", "bfloat16": "float32"}.get(dtype, dtype))


def require_choice(what: str, value: object, choices: Collection[str]) -> None:
    if not isinstance(value, str) or value not in choices:
        raise UsageError(f"The {what} must be one of {', '.join(choices)}, not {value!r}.")


def contiguous(array: Array, dtype: DTypeLike) -> Array:
    """Aligned, in C order and native byte order; a copy only if need be."""
    if array.dtype == dtype and array.flags.c_contiguous and array.flags.aligned:
        return array
    with np.errstate(over="ignore", invalid="ignore"):
        return array.astype(dtype, order="C")


def numbers(values: ArrayLike, what: str) -> Array:
    try:
        array = np.asarray(values)
        if array.dtype.kind in "OV":  # Python integers beyond 64 bits, or another package's bfloat16.
            array = array.astype(np.float64)
    except (TypeError, ValueError, OverflowError) as error:
        raise UsageError(f"The {what} must be a number or an array of numbers: {error}.") from None
    if array.dtype.kind not in "biuf":
        raise UsageError(f"The {what} must be a number or an array of numbers, not of type {array.dtype}.")
    return array


def reals(values: ArrayLike, what: str = "input", dtype: DTypeLike = np.float32) -> Array:
    return contiguous(numbers(values, what), dtype)


def integers(values: ArrayLike, dtype: str, what: str) -> Array:
    """Refuses fractions and values outside the type, which a cast would silently change."""
    array = numbers(values, what)
    low, high = LIMITS[dtype]
    if array.size and (dtype == "int4" or not np.can_cast(array.dtype, dtype)):
        if array.dtype.kind == "f" and (broken := array != np.floor(array)).any():
            raise UsageError(f"The {what} {array[broken][0]} is not a whole number.")
        for end in (array.min().item(), array.max().item()):
            if not low <= end <= high:
                raise UsageError(f"The {what} {end:.0f} is outside {dtype}, which holds {low} to {high}.")
    return contiguous(array, storage(dtype))


def scales(values: ArrayLike, what: str = "scale", dtype: DTypeLike = np.float32) -> Array:
    given = numbers(values, what)
    array = contiguous(given, dtype)
    usable = (array > 0) & (array < np.inf)
    if not usable.all():
        raise UsageError(f"The {what} must be positive and finite in {array.dtype}, not {given[~usable][0]}.")
    return array


def code_bounds(bounds: Bounds | None, dtype: str) -> Bounds:
    """The lowest and highest code allowed: `bounds`, which must lie within the type, else the whole type."""
    if bounds is None:
        return LIMITS[dtype]
    low, high = ordered_bounds(bounds)
    integers([low, high], dtype, "bound")
    return low, high


def ordered_bounds(bounds: Bounds) -> Bounds:
    try:
        low, high = map(operator.index, bounds)
    except (TypeError, ValueError):
        raise UsageError(f"The bounds must be two whole numbers, the lower first, not {bounds!r}.") from None
    if low > high:
        raise UsageError(f"The lower bound {low} is above the upper bound {high}.")
    return low, high


def along_axis(parameter: ArrayLike, shape: tuple[int, ...], axis: int | None, what: str) -> Array:
    """One value, or one a channel, shaped to broadcast against `shape`. Without an axis, the last holds channels."""
    array = np.asarray(parameter)
    if array.size == 1:
        return array.reshape(())
    if array.ndim != 1:
        raise UsageError(f"The {what} must be one value or one a channel, not an array of shape {array.shape}.")
    axis = -1 if axis is None else axis
    if not -len(shape) <= axis < len(shape):
        raise UsageError(f"The {what} is per channel, but the input's shape {shape} has no axis {axis}.")
    if shape[axis] != array.size:
        raise UsageError(
            f"The {what} has {array.size} entries, but the input has {shape[axis]} channels "
            f"(axis {axis} of shape {shape})."
        )
    return array.reshape(-1, *[1] * (len(shape) - 1 - axis % len(shape)))


def destination(out: Array | None, shape: tuple[int, ...], dtype: str) -> Array:
    """The caller's `out`, checked, or a new array."""
    if out is None:
        return np.empty(shape, storage(dtype))
    if not isinstance(out, np.ndarray) or (out.shape, out.dtype) != (shape, storage(dtype)) or not out.flags.writeable:
        raise UsageError(f"out must be a writable {storage(dtype)} array of shape {shape}.")
    return out


@contextmanager
def kernel_output(out: Array, source: Array) -> Iterator[Array]:
    """Yields `out`, or a stand-in that is then copied to it where a kernel cannot write there directly."""
    if out.flags.c_contiguous and out.flags.aligned and not np.may_share_memory(out, source):
        yield out
    else:
        stand_in = np.empty(out.shape, out.dtype)
        yield stand_in
        out[...] = stand_in
