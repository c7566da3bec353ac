"""Accumulators to codes, by each runtime's rounding rule."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import UsageError
from qtool.numerics import lowering
from qtool.numerics.arrays import (
    Array,
    Bounds,
    along_axis,
    code_bounds,
    destination,
    integers,
    numbers,
    reals,
    require_choice,
    scales,
)
from qtool.numerics.rounding import round_away, shift_ties_up
from qtool.numerics.scaling import Scaling

OUTPUT_TYPES = ("int8", "uint8", "int16", "int32")


class Rounding(NamedTuple):
    rule: str  # Of Scaling.
    scale_form: str  # "q31" or "q15" from quantize_multiplier, "mantissa" of the float32, "float32" or "float64".
    accumulator_bits: int
    origin: str
    defined_scales: tuple[float, float]  # From, and below. Outside, the original refuses or overflows.


ROUNDINGS = {
    "double": Rounding("double", "q31", 32, "gemmlowp", (0, 2.0**30)),
    "single": Rounding("ties_up", "q31", 32, "TFLite's single-rounding build", (0, 2.0**30)),
    "up-up": Rounding("up_up", "q31", 32, "LiteRT without delegates", (0, 2.0**30)),
    "wide": Rounding("ties_up", "q15", 48, "TFLite's 16x8 rule", (0, 2.0**7)),
    "float64": Rounding("float64", "float64", 64, "LiteRT's reference FULLY_CONNECTED", (0, np.inf)),
    "precise": Rounding("ties_away", "mantissa", 32, "XNNPACK", (2.0**-32, 1)),
    "fp32": Rounding("fp32", "float32", 32, "XNNPACK", (2.0**-32, 256)),
    "rndnu": Rounding("ties_up", "mantissa", 32, "XNNPACK", (2.0**-32, 256)),
}


def quantize_multiplier(real: ArrayLike, *, single_rounding: bool = False) -> tuple[Any, Any]:
    """TFLite's (multiplier, left_shift), with real = multiplier / 2**31 * 2**left_shift. Below 2**-32 it is (0, 0).

    One number gives two ints, and an array two int32 arrays. Single-rounding builds stop at a shift of 30.
    """
    values = reals(real, "multiplier", np.float64)
    if not np.isfinite(values).all():
        raise UsageError(f"The multiplier must be finite, not {values[~np.isfinite(values)][0]}.")
    fraction, shift = np.frexp(values)
    multiplier = round_away(fraction * 2**31)
    carried = multiplier == 2**31
    multiplier, shift = np.where(carried, 2**30, multiplier), shift + carried
    if single_rounding:
        multiplier, shift = np.where(shift > 30, 2**31 - 1, multiplier), np.minimum(shift, 30)
    multiplier, shift = (np.where(shift < -31, 0, part).astype(np.int32) for part in (multiplier, shift))
    return (multiplier, shift) if values.ndim else (int(multiplier), int(shift))


def requantize(
    acc: ArrayLike,
    scale: ArrayLike,
    zero_point: int = 0,
    dtype: str = "int8",
    rounding: str = "double",
    bias: ArrayLike | None = None,
    bounds: Bounds | None = None,
    *,
    out: Array | None = None,
) -> Array:
    """round((acc + bias) * scale) + zero_point, limited to `bounds` or the type.

    The scale and the bias have one entry, or one a channel. Accumulators are int32, or int64 for "wide" and "float64".
    """
    scaling, accumulators, biases = prepare(acc, scale, zero_point, dtype, rounding, bias, bounds)
    return lowering.apply(scaling, accumulators, biases, destination(out, accumulators.shape, dtype))


def prepare(
    acc: ArrayLike,
    scale: ArrayLike,
    zero_point: int,
    dtype: str,
    rounding: str,
    bias: ArrayLike | None,
    bounds: Bounds | None,
) -> tuple[Scaling, Array, Array]:
    """Checks the arguments of requantize, and gives the scaling with its accumulators and bias."""
    require_choice("rounding", rounding, ROUNDINGS)
    require_choice("dtype", dtype, OUTPUT_TYPES)
    chosen, given = ROUNDINGS[rounding], numbers(acc, "accumulator")
    long_type = "int64" if chosen.accumulator_bits > 32 else "int32"
    accumulators = integers(given, "int32" if np.can_cast(given.dtype, np.int32) else long_type, "accumulator")
    biases = integers(0 if bias is None else bias, long_type, "bias").astype(np.int64)
    if (np.abs(biases.astype(np.float64)) > 2**47).any():
        raise UsageError("The bias must fit 48 bits, as TFLite's 16x8 kernels require.")
    offset = integers(zero_point, dtype, "zero point")
    if offset.size != 1:
        raise UsageError(f"The output has one zero point for all channels, not {offset.size}.")
    factor = scales(scale, dtype=np.float32 if chosen.scale_form in ("mantissa", "float32") else np.float64)
    multiplier, shift = _in_form(along_axis(factor, accumulators.shape, None, "scale"), chosen.scale_form)
    scaling = Scaling(
        chosen.rule, multiplier, shift, offset.item(), code_bounds(bounds, dtype), chosen.accumulator_bits
    )
    return scaling, accumulators, along_axis(biases, accumulators.shape, None, "bias")


def mantissa_and_shift(scale: Array, bits: int) -> tuple[Array, Array]:
    """A float32 scale as exactly multiplier / 2**shift, where the multiplier has that many bits (24 or more)."""
    fraction, exponent = np.frexp(scale.astype(np.float64))
    return np.asarray(fraction * 2**bits, np.int64), np.asarray(bits - exponent, np.int64)


def _in_form(scale: Array, form: str) -> tuple[Array, Array]:
    if form in ("float32", "float64"):
        return scale, np.zeros((), np.int64)
    if form == "mantissa":
        return mantissa_and_shift(scale, 24)
    multiplier, left_shift = (np.asarray(part, np.int64) for part in quantize_multiplier(scale))
    if form == "q15":
        return np.asarray(np.minimum(shift_ties_up(multiplier, 16), 32767)), np.asarray(15 - left_shift)
    return multiplier, np.asarray(31 - left_shift)
