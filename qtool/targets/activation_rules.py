"""Rules on the parameters of a quantized operator's inputs and outputs."""

from __future__ import annotations

import math
from collections.abc import Iterator

from qtool.model import Tensor
from qtool.model.dtypes import code_range
from qtool.operators import Trait, has_trait
from qtool.targets.finding import Finding, Severity
from qtool.targets.view import OperatorView, params, same_parameters, scale, zero_point

# ADD and SUB shift their inputs left by 20 bits, and abort unless what remains to multiply by is under 1.
_ABORTING_SUM_RATIO = 1 << 19
WIDEN_OUTPUT = "Widen the output's range, with --set-range."


def operand_types(view: OperatorView) -> Iterator[Finding]:
    """The other rules presume that this one found nothing."""
    op, dtype = view.op, view.precision
    # Only TFLite's kernels are known to need one type throughout; FULLY_CONNECTED may also widen its output.
    may_differ = view.outputs if op.kind == "FULLY_CONNECTED" or view.target.mixes_types else []
    for tensor in view.activations:
        if tensor.dtype != dtype and tensor not in may_differ:
            message = f"{op.kind} mixes {tensor.dtype} with {dtype}"
            yield view.finding("error", "mixed-types", message, "Put a QUANTIZE or DEQUANTIZE between them.", tensor)
        elif not tensor.quantization:
            yield view.finding("error", "missing-scale", f"this {dtype} operand has no scale", view.requantize, tensor)
        elif tensor.quantization.scale.size > 1 and not (tensor.is_constant and view.target.mixes_types):
            message = f"{op.kind} takes one scale for this operand, and it has {tensor.quantization.scale.size}"
            yield view.finding("error", "per-channel-activation", message, "Quantize it per tensor.", tensor)


def scale_rule(view: OperatorView) -> Iterator[Finding]:
    op, target, dtype = view.op, view.target, view.precision
    severity: Severity = "warning" if target.tolerates(op, dtype) else "error"
    outcome = "other runtimes need" if severity == "warning" else f"{target.title} needs"
    rule = target.scale_rule(op, dtype)
    if rule == "same":
        first, *others = [*view.activations, *view.weights]
        if odd := next((tensor for tensor in others if not same_parameters(first, tensor)), None):
            message = f"{outcome} one scale and zero point around {dtype} {op.kind}; {first.name!r} has others"
            yield view.finding(severity, "same-scale", message, "Tie them, or put a QUANTIZE between them.", odd)
    elif rule == "fixed" and (fixed := target.fixed_output(op, dtype)):
        output = op.outputs[0]
        tolerance = target.fixed_scale_tolerance
        if not math.isclose(scale(output), fixed[0], rel_tol=tolerance) or zero_point(output) != fixed[1]:
            message = f"{outcome} scale 1/{1 / fixed[0]:.0f} and zero point {fixed[1]} after {dtype} {op.kind}"
            yield view.finding(severity, "fixed-scale", message, "Give it those, and requantize after it if need be.")


def int16_zero_points(view: OperatorView) -> Iterator[Finding]:
    only_copies = view.record and view.record.scale_rule == "same" and "PAD" not in view.op.kind
    if view.precision == "int16" and not only_copies:
        for tensor in view.activations:
            if tensor.dtype == "int16" and params(tensor).zero_point.any():
                message = f"int16 {view.op.kind} needs zero point 0"
                yield view.finding("error", "int16-zero-point", message, "Quantize it symmetrically.", tensor)


def values(view: OperatorView) -> Iterator[Finding]:
    if fault := view.target.value_fault(view.op, view.precision, _representable):
        # An int16 range is symmetric whatever the values are, so it proves nothing about their sign.
        severity: Severity = "warning" if view.precision == "int16" else "error"
        yield view.finding(severity, "value-range", fault, f"Keep it float, with --keep-float {view.op.kind}.")
    if has_trait(view.op, Trait.NONNEGATIVE_INPUT) and view.precision != "int16":
        source = view.inputs[0]
        if _representable(source)[0] < 0:
            message = f"{view.op.kind} fails during inference on a negative value, which this range allows"
            yield view.finding("warning", "negative-input", message, "Give it a range that starts at 0.", source)


def _representable(tensor: Tensor) -> tuple[float, float]:
    low, high = code_range(tensor.dtype)
    return (low - zero_point(tensor)) * scale(tensor), (high - zero_point(tensor)) * scale(tensor)


def sums(view: OperatorView) -> Iterator[Finding]:
    """For the targets that use TFLite's kernels."""
    op = view.op
    if not has_trait(op, Trait.ARITHMETIC):
        return
    left, right, output = map(scale, view.activations)
    if view.precision == "int16":
        exponents = [math.log2(value / output) for value in (left, right)]
        powers_of_two = all(abs(math.log2(s) - round(math.log2(s))) < 1e-3 for s in (left, right, output))
        shifts_only = op.kind != "MUL" and powers_of_two and op.options.get("pot_scale_int16", True)
        if shifts_only and round(max(exponents)) != 0:
            message = f"with pot_scale_int16, {op.kind} needs its larger input scale to equal the output's"
            yield view.finding("error", "power-of-two-scales", message, "Set that option to false.")
    elif op.kind != "MUL" and max(left, right) / output >= _ABORTING_SUM_RATIO:
        yield view.finding(
            "error", "scale-ratio", f"{op.kind} aborts on an input scale 2^19 times the output's", WIDEN_OUTPUT
        )


def prelu_slope(view: OperatorView) -> Iterator[Finding]:
    if view.op.kind == "PRELU" and view.target.narrow_slopes:
        slope, wanted = view.op.operand(1), "uint8" if view.precision == "uint8" else "int8"
        if slope.dtype != wanted or not slope.quantization or slope.quantization.per_channel:
            message = f"{view.precision} PRELU misreads a slope that is not {wanted} per tensor"
            yield view.finding("error", "prelu-slope", message, view.requantize, slope)


RULES = (scale_rule, int16_zero_points, values, prelu_slope)
