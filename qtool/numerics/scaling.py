"""The one description of requantization: accumulator, bias, multiply, round, offset, clamp.

Every runtime's rule and every output stage is a Scaling. Wherever an original would overflow, this saturates.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from qtool.numerics.arrays import Array, Bounds
from qtool.numerics.rounding import round_away, saturate_int32, shift_ties_away, shift_ties_up

Steps = dict[str, Array]
Shift = Callable[[Array, Array], Array]


def _shift_floor(x: Array, shift: Array) -> Array:
    return np.asarray(x >> np.minimum(shift, 63))


# These round the whole product once.
ONE_ROUNDING: dict[str, Shift] = {"ties_up": shift_ties_up, "ties_away": shift_ties_away, "floor": _shift_floor}
# These round the product's high half with ties up, and then round again in the shift.
TWO_ROUNDINGS: dict[str, Shift] = {"double": shift_ties_away, "up_up": shift_ties_up}


class Scaling(NamedTuple):
    """Scales by multiplier / 2**shift. Both have one entry, or one a channel along the last axis.

    `rule` is a key above, with an int64 multiplier that fits int32; or "fp32", "float" or "float64", with a real one
    and no shift.
    """

    rule: str
    multiplier: Array
    shift: Array
    offset: int
    bounds: Bounds
    accumulator_bits: int = 32

    def factor(self) -> Array:
        """The real number that it scales by."""
        with np.errstate(over="ignore"):
            return np.asarray(np.ldexp(self.multiplier, -np.clip(self.shift, -2000, 2000).astype(np.intc)))

    def steps(self, accumulators: Array, bias: Array) -> Steps:
        """Every intermediate value by name, in order. The last is the result."""
        total = _add_saturating(accumulators, bias, self.accumulator_bits)
        with np.errstate(over="ignore"):
            scaled = self._scale(total)
        last = list(scaled.values())[-1]
        if self.rule == "float":  # The only rule that rounds after the offset.
            moved = last + np.float32(self.offset)
            ending = {"offset": moved, "round": round_away(moved)}
        else:
            ending = {"offset": last + np.int64(self.offset)}
        result = np.clip(list(ending.values())[-1], *self.bounds).astype(np.int64)
        return {"accumulator": accumulators, "plus bias": total, **scaled, **ending, "clamp": result}

    def _scale(self, total: Array) -> Steps:
        if self.rule in TWO_ROUNDINGS:
            return round_twice(total * self.multiplier, self.shift, TWO_ROUNDINGS[self.rule])
        if self.rule in ONE_ROUNDING:
            product = total * self.multiplier
            return {"multiply": product, "shift": _shifted(product, self.shift, ONE_ROUNDING[self.rule])}
        product = total.astype(self.multiplier.dtype) * self.multiplier
        if self.rule == "float":
            return {"multiply": product}
        return {"multiply": product, "round": np.rint(product) if self.rule == "fp32" else round_away(product)}


def round_twice(product: Array, shift: Array, second: Shift = shift_ties_away) -> Steps:
    """product / 2**shift. By default as gemmlowp does it, and TFLite's MultiplyByQuantizedMultiplier."""
    high = _shifted(product, np.minimum(shift, 31), shift_ties_up)
    high = np.where(shift < 31, high, saturate_int32(high))  # Only (-2**31)**2 needs it.
    return {"high multiply": high, "shift": second(high, np.maximum(shift - 31, 0))}


def _add_saturating(accumulators: Array, bias: Array, bits: int) -> Array:
    low, high = -(1 << bits - 1), (1 << bits - 1) - 1
    # Limiting first keeps the sum within int64. A bias has at most 48 bits.
    limited = np.clip(accumulators.astype(np.int64), -(2**63) - np.minimum(bias, 0), 2**63 - 1 - np.maximum(bias, 0))
    return np.asarray(np.clip(limited + bias, low, high))


def _shifted(product: Array, shift: Array, shift_right: Shift) -> Array:
    """product / 2**shift, where a negative shift goes left. It stops at 2**33, which no offset can bring back."""
    left = np.clip(-shift, 0, 33)
    enough = 1 << (33 - left)
    return np.asarray(np.clip(shift_right(product, np.maximum(shift, 0)), -enough, enough) << left)
