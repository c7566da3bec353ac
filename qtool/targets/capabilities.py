"""What a runtime's kernels compute correctly. The planner and `qtool check` rely on the same answers."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import ClassVar

from qtool.model import Operator, Tensor
from qtool.operators import RECORDS, ScaleRule
from qtool.targets.kernels import KernelTable
from qtool.targets.modes import STATIC
from qtool.targets.quirks import Quirk
from qtool.targets.weight_schemes import FormTable, WeightScheme

# The lowest and highest real value that a tensor takes.
Bounds = Callable[[Tensor], tuple[float, float]]


class Capabilities:
    """A precision is "float32", "dynamic", or the type of quantized activations."""

    name: ClassVar[str]
    title: ClassVar[str]
    evidence = "run"  # or "read", where its rules come from source code alone

    weight_schemes: ClassVar[FormTable]  # at precision "weight-only", a DEQUANTIZE reads the weights
    conversions: ClassVar[dict[str, tuple[str, ...]]]  # what QUANTIZE or DEQUANTIZE makes of each type
    kernels: ClassVar[KernelTable] = {}  # a kernel that is not listed is not claimed
    miscomputed: ClassVar[KernelTable] = {}  # kernels that run without an error, and give wrong values
    float_only = frozenset({"FLOOR", "CEIL", "ROUND", "SIGN", "L2_POOL_2D", "CONV_3D"})  # of the kinds without a record
    mixes_types = False  # an operator's output may have another type than its input, and its constants several scales
    narrow_slopes = True  # PRELU's slopes have 8 bits, even beside int16 activations
    fixed_scale_tolerance = 0.001
    quirks: tuple[Quirk, ...] = ()

    def refusal(self, op: Operator, precision: str, bounds: Bounds | None = None) -> str | None:
        """Why an operator of the float graph cannot have this precision; None if it can.

        A few kernels are right only for some values. Without the calibrated `bounds`, DIV is refused.
        """
        if reason := self.kernel_fault(op, precision) or self.operand_fault(op, precision):
            return reason
        if precision not in STATIC:
            return None
        if RECORDS[op.kind].matrices and (op.kind, precision) != ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int8"):
            return f"qtool has no {precision} form of {op.kind}"
        return self.value_fault(op, precision, bounds)

    def kernel_fault(self, op: Operator, precision: str) -> str | None:
        """Why no operator of this kind runs correctly at this precision."""
        precisions, words = self.precisions(op), "dynamic range" if precision == "dynamic" else precision
        if precision in precisions:
            return None
        if precision in self.miscomputed.get(op.kind, ()):
            return f"{self.title} computes {op.label} wrongly in {words}"
        has_others = precisions or op.kind in self.miscomputed
        return f"{self.title} has no {f'{words} ' if has_others else ''}kernel for {op.label}"

    def precisions(self, op: Operator) -> tuple[str, ...]:
        return self.kernels.get(op.label, ())

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        """Why this operator's shapes, constants or options rule out a kernel that exists."""
        faults = (quirk.fault for quirk in self.quirks if quirk.fault and quirk.concerns(op, precision))
        return next((fault.format(kind=op.kind) for fault in faults), None)

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        """Why the values that it meets rule out an integer kernel."""
        return None

    def fallback(self, op: Operator, precision: str) -> str | None:
        """Why it runs correctly, but not on the target's accelerator."""
        return None

    def accelerates(self, op: Operator, precision: str) -> bool:
        """Whether it runs correctly, and on the accelerator if there is one."""
        return not (self.refusal(op, precision) or self.fallback(op, precision))

    def weight_scheme(
        self, op: Operator, precision: str, weights: str, granularity: str, block_size: int
    ) -> WeightScheme | None:
        """The form closest to the one asked for that runs correctly; None to leave the weights float."""
        if precision == "dynamic" and self.kernel_fault(op, "int8" if op.kind == "GATHER" else precision):
            return None
        accepted = self.accepted_forms(op, precision)
        forms = self._candidates(op, weights, granularity == "per-channel", block_size)
        return next((form for form in forms if form.code in accepted), None)

    def _candidates(self, op: Operator, weights: str, per_channel: bool, block_size: int) -> Iterator[WeightScheme]:
        role = RECORDS[op.kind].weights if op.kind in RECORDS else None
        if block_size and role and op.operand(role.position).shape[-1] % block_size == 0:
            yield WeightScheme(weights, False, True, block_size)
        for dtype in (weights, "int8", "uint8", "int16"):
            for choice in (per_channel, not per_channel):
                yield WeightScheme(dtype, choice, dtype != "uint8")

    def accepted_forms(self, op: Operator, precision: str) -> list[str]:
        by_kind = self.weight_schemes.get(precision, {})
        return by_kind.get(op.kind, by_kind.get("*", "")).split()

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        rule = RECORDS[op.kind].scale_rule
        return "free" if rule == "fixed" and self.fixed_output(op, dtype) is None else rule

    def needs_symmetric_inputs(self, op: Operator) -> bool:
        """Whether its 8-bit kernel is right only for inputs whose zero point is 0."""
        return False

    def channel_constants(self, op: Operator, dtype: str, granularity: str) -> tuple[int, ...]:
        """The operands other than weights that need a scale for each index of their last axis."""
        return ()

    def tolerates(self, op: Operator, dtype: str) -> bool:
        """Whether its own kernel is right even where the scale rule is broken."""
        return False

    def fixed_output(self, op: Operator, dtype: str) -> tuple[float, int] | None:
        fixed = RECORDS[op.kind].fixed if op.kind in RECORDS else None
        if fixed is None:
            return None
        if dtype == "int16":
            return None if op.kind == "LOG_SOFTMAX" else (1 / 32768, 0)  # the others lie within [-1, 1]
        return fixed[0], fixed[1] + (128 if dtype == "uint8" else 0)

    def can_convert(self, source_dtype: str, dtype: str) -> bool:
        return dtype in self.conversions.get(source_dtype, ())

    def misreads_int32_bias(self, op: Operator) -> bool:
        """Of a layer with int16 activations, whose usual bias is int64."""
        return op.kind == "DEPTHWISE_CONV_2D"
