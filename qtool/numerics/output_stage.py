"""The GEMMLowp output stage of the Arm Compute Library, with a multiplier and shift for each channel besides."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from qtool.errors import UsageError
from qtool.numerics import lowering
from qtool.numerics.arrays import (
    LIMITS,
    Array,
    Bounds,
    along_axis,
    destination,
    integers,
    numbers,
    ordered_bounds,
    require_choice,
    scales,
)
from qtool.numerics.requantization import mantissa_and_shift
from qtool.numerics.scaling import Scaling

KINDS = ("fixedpoint", "scale", "float")
STAGE_TYPES = ("int8", "uint8", "int16")


@dataclass(frozen=True, eq=False)
class OutputStage:
    """Turns int32 accumulators into codes. With v = accumulator + bias, and before the bounds:

    "fixedpoint": v * multiplier / 2**31, rounded, shifted right with rounding, plus offset (ignored for int16).
    "scale" (QUANTIZE_DOWN): (v + offset) * multiplier, shifted right without rounding. Equal bounds mean none.
    "float": v * multiplier + offset in float32, rounded; the multiplier is real.
    """

    kind: str = "fixedpoint"
    multiplier: Any = None
    right_shift: Any = 0
    offset: int = 0
    dtype: str = "int8"
    bounds: Bounds | None = None

    @classmethod
    def from_scale(
        cls,
        real: ArrayLike,
        offset: int = 0,
        dtype: str = "int8",
        bounds: Bounds | None = None,
        kind: str = "fixedpoint",
    ) -> OutputStage:
        """The stage that multiplies by `real`, taken as float32 as in Arm's calculate_quantized_multiplier."""
        require_choice("kind of a stage made from a scale", kind, ("fixedpoint", "float"))
        scale = scales(real)
        if kind == "float":
            return cls(kind, scale.tolist(), 0, offset, dtype, bounds)
        multiplier, shift = mantissa_and_shift(scale, 31)
        return cls(kind, multiplier.tolist(), (shift - 31).tolist(), offset, dtype, bounds)

    def validate(self, acc: ArrayLike, bias: ArrayLike | None = None, *, out: Array | None = None) -> None:
        """Raises UsageError, with the reason, where Arm's validate() refuses."""
        _, accumulators, _ = self.prepare(acc, bias)
        if out is not None:
            destination(out, accumulators.shape, self.dtype)

    def run(self, acc: ArrayLike, bias: ArrayLike | None = None, *, out: Array | None = None) -> Array:
        scaling, accumulators, biases = self.prepare(acc, bias)
        return lowering.apply(scaling, accumulators, biases, destination(out, accumulators.shape, self.dtype))

    def prepare(self, acc: ArrayLike, bias: ArrayLike | None) -> tuple[Scaling, Array, Array]:
        """Checks everything, in Arm's order, and gives the scaling with its accumulators and bias."""
        require_choice("output stage's dtype", self.dtype, STAGE_TYPES)
        require_choice("output stage's kind", self.kind, KINDS)
        if (self.kind, self.dtype) == ("scale", "int16"):
            raise UsageError("The scale stage (QUANTIZE_DOWN) gives only int8 or uint8. Use fixedpoint for int16.")
        accumulators, bounds = _int32(acc, "accumulator"), self._limits()
        biases = _one_a_column(bias, accumulators.shape)
        offset = integers(self.offset, "int32", "offset")
        if offset.size != 1:
            raise UsageError(f"The output stage has one offset for all channels, not {offset.size}.")
        multiplier, shift = self._factors(accumulators.shape)
        if self.kind == "scale":
            return Scaling("floor", multiplier, shift, 0, bounds), accumulators, np.asarray(biases + offset.item())
        if self.kind == "float":
            return Scaling("float", multiplier, shift, offset.item(), bounds), accumulators, biases
        used_offset = 0 if self.dtype == "int16" else offset.item()
        return Scaling("double", multiplier, np.asarray(shift + 31), used_offset, bounds), accumulators, biases

    def _factors(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        if self.multiplier is None:
            raise UsageError("The output stage needs a multiplier. OutputStage.from_scale finds one.")
        shift = integers(self.right_shift, "int32", "right shift").astype(np.int64)
        if self.kind != "float":
            multiplier = integers(self.multiplier, "int32", "multiplier").astype(np.int64)
        elif shift.any():
            raise UsageError("The float stage has no shift. Fold it into the real multiplier.")
        else:
            multiplier = scales(self.multiplier, "multiplier")
        return along_axis(multiplier, shape, None, "multiplier"), along_axis(shift, shape, None, "right shift")

    def _limits(self) -> Bounds:
        first, last = LIMITS[self.dtype]
        if self.bounds is None:
            return first, last
        low, high = ordered_bounds(self.bounds)
        if self.kind != "scale":  # Arm's kernels wrap a bound outside the type; here it saturates.
            return min(max(low, first), last), min(max(high, first), last)
        if low < first or high > last:
            raise UsageError(
                f"The scale stage needs bounds within {self.dtype}, {first} to {last}, not {low} to {high}."
            )
        return (first, last) if low == high else (low, high)


def _int32(values: ArrayLike, what: str) -> Array:
    """int64 passes if its values fit, because that is what Python's integers become."""
    array = numbers(values, what)
    if array.size and array.dtype.name not in ("int32", "int64"):
        raise UsageError(f"The output stage's {what} must be int32, not {array.dtype.name}.")
    return integers(array, "int32", what)


def _one_a_column(bias: ArrayLike | None, shape: tuple[int, ...]) -> Array:
    if bias is None:
        return np.zeros((), np.int64)
    biases, columns = _int32(bias, "bias"), shape[-1] if shape else 1
    if biases.shape != (columns,):
        raise UsageError(
            f"The bias must be one row with an entry for each of the {columns} channels, not of shape {biases.shape}."
        )
    return along_axis(biases.astype(np.int64), shape, None, "bias")
