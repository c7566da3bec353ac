"""The rules that hold on LiteRT alone."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.model import Model, Tensor
from qtool.operators import Trait, has_trait, record_of, required_version
from qtool.targets.activation_rules import WIDEN_OUTPUT
from qtool.targets.costs import Kernel, is_noticeable
from qtool.targets.finding import Finding
from qtool.targets.modes import STATIC
from qtool.targets.view import OperatorView, scale
from qtool.targets.weight_rules import product_scale
from qtool.targets.xnnpack import XNNPACK
from qtool.transforms.legalize.guard_shared_buffers import overwrites

_XNNPACK_RATIO = 256
_INT4_BIAS = 1 << 27


def version(view: OperatorView) -> Iterator[Finding]:
    op = view.op
    if (needed := required_version(op)) > op.version:
        message = f"{op.kind} declares version {op.version} and needs {needed}, so an old runtime may miscompute it"
        yield view.finding("warning", "operator-version", message, view.requantize, read=True)


def scatter(view: OperatorView) -> Iterator[Finding]:
    result = view.op.outputs[0] if view.op.kind == "SCATTER_ND" else None
    if result and result.dtype in STATIC and result.quantization and result.quantization.zero_point.any():
        remedy = "Keep it float, with --keep-float SCATTER_ND."
        yield view.finding("error", "kernel", "SCATTER_ND is wrong unless its zero point is 0", remedy)


def xnnpack_sums(view: OperatorView) -> Iterator[Finding]:
    if has_trait(view.op, Trait.ARITHMETIC) and view.precision != "int16":
        left, right, output = map(scale, view.activations)
        if (left * right if view.op.kind == "MUL" else max(left, right)) >= _XNNPACK_RATIO * output:
            message = f"XNNPACK does not take {view.op.kind} where one step of input is 256 steps of output or more"
            yield view.finding("warning", "scale-ratio", message, WIDEN_OUTPUT, read=True)


def xnnpack_output_stage(view: OperatorView) -> Iterator[Finding]:
    has_stage = record_of(view.op).is_layer and view.weights and view.precision != "int16"
    if has_stage and product_scale(view).max() >= _XNNPACK_RATIO * scale(view.outputs[0]):
        message = f"XNNPACK refuses {view.op.kind} once input scale times weight scale is 256 times the output's"
        yield view.finding("error", "scale-ratio", message, WIDEN_OUTPUT)


def xnnpack_int4_bias(view: OperatorView) -> Iterator[Finding]:
    is_int4 = view.op.kind == "FULLY_CONNECTED" and view.precision == "int8" and view.op.operand(1).dtype == "int4"
    if is_int4 and view.bias and view.bias.is_constant and (abs(view.bias.array() / _INT4_BIAS) >= 1).any():
        message = "XNNPACK adds 16 times the bias of a layer with int4 weights, and this one then overflows"
        yield view.finding("error", "kernel", message, view.requantize, view.bias)


def overwritten_tensors(model: Model) -> Iterator[Finding]:
    for graph in model.graphs:
        for op, _, lost in overwrites(graph):
            message = f"Before LiteRT 2.5, {op.kind} {op.name!r} overwrites it too early, unless it is delegated."
            yield Finding("error", lost.name, "shared-buffer", message, "Write it again with `qtool quantize`.", "run")


def lowest_weight_codes(model: Model) -> Iterator[Finding]:
    for op in model.operators():
        weights = op.input(1) if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED") else None
        if weights and _holds_lowest_int8(weights):
            message = "Weights hold -128, which can overflow LiteRT's kernels for Arm."
            yield Finding("warning", weights.name, "weight-range", message, "Quantize them to -127..127.", "read")


def _holds_lowest_int8(weights: Tensor) -> bool:
    if weights.dtype != "int8" or not weights.is_constant or weights.sparsity:
        return False
    return any(codes.min(initial=0) == -128 for _, codes in weights.slabs())


def slow_kernels(model: Model) -> Iterator[Finding]:
    """Quantized operators that XNNPACK leaves out, where together they slow the model noticeably."""
    for graph in model.graphs:
        losses = {
            kernel: XNNPACK.nanoseconds(kernel) - XNNPACK.nanoseconds(Kernel(kernel.op, "float32"))
            for kernel in XNNPACK.undelegated(graph)
        }
        slow = {kernel: loss for kernel, loss in losses.items() if loss > 0}
        if not is_noticeable(sum(slow.values()), XNNPACK.total(graph), graph):
            continue
        for op, precision, weights, *_ in slow:
            is_narrow = weights is not None and weights.dtype in ("int4", "int2")
            form = f"{precision} {op.label}{f' with {weights.dtype} weights' if weights and is_narrow else ''}"
            message = f"XNNPACK does not take {form}, so it runs on a kernel that is slower than the float one."
            flag = "--weights int8" if is_narrow else "--mode int8" if precision == "int16" else "--prefer speed"
            remedy = f"For a CPU, quantize the float model with `qtool quantize {flag}`. An NPU may not mind."
            yield Finding("warning", op.name, "not-delegated", message, remedy, "run")
