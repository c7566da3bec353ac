"""What LiteRT shares with the runtimes that borrowed its kernels."""

from __future__ import annotations

from qtool.model import Operator
from qtool.model.dtypes import BITS
from qtool.operators import ScaleRule, Trait, has_trait
from qtool.targets.activation_rules import sums
from qtool.targets.capabilities import Bounds
from qtool.targets.target import Target
from qtool.targets.view import Rule


class TFLiteKernels(Target):
    integer_rules: tuple[Rule, ...] = (sums,)
    keeps_scale: tuple[str, ...] = ("NEG",)  # beside those whose records say so. This one negates the codes

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        # int16 comparisons ignore the scales, and equal values on two different grids are no longer equal.
        if has_trait(op, Trait.COMPARES) and (dtype == "int16" or op.kind in ("EQUAL", "NOT_EQUAL")):
            return "same"
        return "same" if op.kind in self.keeps_scale else super().scale_rule(op, dtype)

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return (has_trait(op, Trait.COMPARES) and dtype != "int16") or (op.kind == "CONCATENATION" and dtype == "uint8")

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        if op.kind == "DIV":
            return _division_fault(op, dtype, bounds)
        if has_trait(op, Trait.COMPARES) and dtype != "int16" and bounds:
            # The kernel rounds both sides to multiples of 1/256, with a multiplier that must stay under 1.
            widest = max(_step(*bounds(tensor), dtype) for tensor in op.operands)
            if not 1 / 1024 <= widest < 1:
                return f"{dtype} {op.kind} is wrong for a range under 0.25 or from 255 up"
        return None


def _division_fault(op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
    numerator, divisor = op.operands
    if divisor.is_constant and divisor.size == 1 and divisor.real().item() > 0:
        return None
    if bounds is None or bounds(numerator)[0] < 0:
        return f"{dtype} DIV saturates on a numerator that is one step below zero"
    low, high = bounds(divisor)
    # A finished model does not tell whether its divisor reaches zero, because every quantized range contains zero.
    if divisor.quantization:
        return None
    if max(low, -high) < _step(low, high, dtype):
        return f"{dtype} DIV fails on a divisor that rounds to zero"
    smallest = max(bounds(numerator)[0], _step(*bounds(numerator), dtype))
    if smallest < max(high, -low) * _step(*bounds(op.outputs[0]), dtype) / 4:  # its final shift would pass 31 bits
        return f"{dtype} DIV saturates on a quotient under a quarter of a step"
    return None


def _step(low: float, high: float, dtype: str) -> float:
    span = 2 * max(-low, high) if dtype == "int16" else max(high, 0) - min(low, 0)
    return span / ((1 << BITS[dtype]) - 1)
