"""Arm's Ethos-U55 and U65. Vela places what it can on the NPU, and TFLite Micro runs the rest."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from typing import ClassVar

from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import RECORDS, ScaleRule, Trait, has_trait
from qtool.targets.capabilities import Bounds
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.micro import TFLITE_MICRO
from qtool.targets.modes import STATIC
from qtool.targets.quirks import Quirk, is_grouped
from qtool.targets.target import Target
from qtool.targets.view import OperatorView
from qtool.targets.weight_schemes import FormTable
from qtool.transforms.editing import has_constant_parameters, prune, reduced_axes
from qtool.transforms.legalize.fewer_axes import LONGEST_REDUCED
from qtool.transforms.legalize.steps import RewritePattern
from qtool.transforms.legalize.windows import dilations, keep_apart, split_groups, strides
from qtool.transforms.statistics import Statistics

# What Vela places on the NPU. It makes one custom operator, ethos-u, of all that it placed.
_KERNELS = kernel_table(
    {
        "int8 int16 uint8": """
            ABS ADD AVERAGE_POOL_2D CONCATENATION CONV_2D DEPTHWISE_CONV_2D EXP EXPAND_DIMS FULLY_CONNECTED LEAKY_RELU
            LOGISTIC MAXIMUM MAX_POOL_2D MEAN MINIMUM MIRROR_PAD MUL PACK PAD PADV2 REDUCE_MAX REDUCE_MIN RELU RELU6
            RELU_0_TO_1 RELU_N1_TO_1 RESHAPE RESIZE_BILINEAR RESIZE_NEAREST_NEIGHBOR SLICE SOFTMAX SPLIT SPLIT_V
            SQUARED_DIFFERENCE SQUEEZE STRIDED_SLICE SUB SUM TANH TILE TRANSPOSE TRANSPOSE_CONV UNPACK
        """,
        "int8 int16": "LOG RSQRT UNIDIRECTIONAL_SEQUENCE_LSTM",
        "int8 uint8": "ARG_MAX GELU HARD_SWISH",
        "float32": "QUANTIZE ethos-u",
        "int16": "NEG",
        "int8": "BATCH_MATMUL ELU PRELU",
    }
)
_BIAS_LIMIT = 1 << 40
_LONGEST_STRIDE = 3  # with padding or a dilation
_WITH_CONSTANT_PARAMETERS = ("MEAN", "PAD", "PADV2", "MIRROR_PAD", "SLICE", "STRIDED_SLICE", "TRANSPOSE")


def _wide_bias(view: OperatorView) -> Iterator[Finding]:
    if view.weights and (bias := view.bias) and bias.is_constant and abs(bias.array()).max() >= _BIAS_LIMIT:
        message = "the operator runs on the CPU, because the NPU holds a bias in 40 bits"
        yield view.finding("warning", "cpu-fallback", message, view.requantize, bias, read=True)


class _Vela(Target):
    """The limits on what it places on the NPU."""

    quirks = (
        Quirk(
            "CONV_2D",
            lambda op: is_grouped(op) and max(strides(op)) > _LONGEST_STRIDE,
            f"Vela fails on a grouped CONV_2D with a stride above {_LONGEST_STRIDE}",
            split_groups,
        ),
    )


class EthosU(Target):
    name = "ethos-u"
    title = "Ethos-U"
    static_memory = True
    integer_io = True
    wider_types = ("int16",)
    modes = ("int8", "int16")
    kernels = _KERNELS
    integer_rules = (_wide_bias,)
    conversions: ClassVar = {**TFLITE_MICRO.conversions, **dict.fromkeys(STATIC, ("float32", *STATIC))}
    weight_schemes: ClassVar[FormTable] = {
        **TFLITE_MICRO.weight_schemes,
        "int8": {
            **dict.fromkeys(("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED", "TRANSPOSE_CONV"), "8c 8t"),
            "*": "8t",
        },
        "int16": {**TFLITE_MICRO.weight_schemes["int16"], "FULLY_CONNECTED": "8c 8t"},
        "uint8": {"*": "u8t"},
    }

    def fallback(self, op: Operator, precision: str) -> str | None:
        if op.kind == "QUANTIZE" and op.operand(0).dtype == "float32":
            return "the NPU reads no float32"
        if super().kernel_fault(op, precision):
            form = precision if precision in STATIC else "unquantized"
            return f"the NPU lacks {f'{form} ' if self.precisions(op) else ''}{op.label}"
        return _obstacle(op, precision)

    def kernel_fault(self, op: Operator, precision: str) -> str | None:
        if precision == "int16" and op.kind in ("HARD_SWISH", "PRELU"):
            return f"Vela fails on {op.kind} in int16"
        obstacle = self.fallback(op, precision)
        on_cpu = obstacle and TFLITE_MICRO.kernel_fault(op, precision)
        return on_cpu and f"{obstacle}, and {on_cpu}"

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        return self._executor(op, precision).operand_fault(op, precision)

    def value_fault(self, op: Operator, dtype: str, bounds: Bounds | None) -> str | None:
        return self._executor(op, dtype).value_fault(op, dtype, bounds)

    def scale_rule(self, op: Operator, dtype: str) -> ScaleRule:
        # The CPU's rules hold on the NPU too, so that the model can be tried on TFLite Micro before Vela compiles it.
        return TFLITE_MICRO.scale_rule(op, dtype)

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return op.kind == "RELU6" or TFLITE_MICRO.tolerates(op, dtype)

    def misreads_int32_bias(self, op: Operator) -> bool:
        return False

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        super().lower(graph, mode, stats, keep)
        keep_apart(graph, stats, lambda first, second: _fails_merged(first, second) and self.accelerates(second, mode))
        prune(graph)  # such as the slices for parts of a split that nothing reads

    def rewrite_patterns(self, op: Operator, mode: str) -> list[RewritePattern]:
        return self._executor(op, mode).rewrite_patterns(op, mode)

    def _executor(self, op: Operator, precision: str) -> Target:
        return TFLITE_MICRO if self.fallback(op, precision) else _Vela()


ETHOS_U = EthosU()


def _fails_merged(first: Operator, second: Operator) -> bool:
    """Vela merges a PAD into a reader that may have no padding, and a depth multiplier into a join or a PAD."""
    if has_trait(first, Trait.PADS):
        return max(strides(second)) > _LONGEST_STRIDE
    has_multiplier = first.kind == "DEPTHWISE_CONV_2D" and is_grouped(first) and first.operand(0).shape[-1] > 1
    return has_multiplier and has_trait(second, Trait.PADS | Trait.JOINS)


def _obstacle(op: Operator, precision: str) -> str | None:
    """The limits that `vela --supported-ops-report` lists, as far as ordinary models meet them."""
    if op.kind not in RECORDS:
        return None
    if op.kind in _WITH_CONSTANT_PARAMETERS and not has_constant_parameters(op):
        return f"the NPU needs constant parameters for {op.kind}"
    shape = op.operand(0).shape
    match op.kind:
        case "CONV_2D" | "DEPTHWISE_CONV_2D" | "AVERAGE_POOL_2D" | "MAX_POOL_2D":
            return _window_obstacle(op)
        case "FULLY_CONNECTED" if precision == "int16" and not op.operand(1).is_constant:
            return "the NPU multiplies two activations only in int8"
        case "TRANSPOSE_CONV" if strides(op) not in ((1, 1), (2, 2)) and 1 not in op.operand(2).shape[1:3]:
            return "the NPU runs TRANSPOSE_CONV only with strides of 1 or 2"
        case "RESIZE_BILINEAR" | "RESIZE_NEAREST_NEIGHBOR":
            return _resize_obstacle(op)
        case "MEAN" if shape:
            return _mean_obstacle(shape, reduced_axes(op))
        case "ARG_MAX" if math.prod(shape[-1:]) > 127 or not _along_last_axis(op):
            return "the NPU runs ARG_MAX only along a last axis of at most 127"
        case "STRIDED_SLICE" if not _strides_fit(op.operand(3).array().ravel()):
            return "the NPU strides only forwards, and not over channels"
        case "SOFTMAX" if math.prod(shape[-3:-1]) >= 1 << 16:
            return "the NPU runs SOFTMAX on fewer than 65,536 rows"
    return None


def _strides_fit(strides: Array) -> bool:
    return bool((strides >= 0).all() and (strides[-1:] == 1).all())


def _along_last_axis(op: Operator) -> bool:
    axis = op.operand(1)
    return axis.is_constant and int(axis.array().flat[0]) in (-1, len(op.operand(0).shape) - 1)


def _mean_obstacle(shape: tuple[int, ...], axes: list[int]) -> str | None:
    if math.prod(shape[:-3]) > 1:
        return "the NPU averages only within a batch of 1"
    if len(shape) - 1 in axes and len(shape) > 2 and 1 not in shape[-3:]:
        return "the NPU averages over channels only where height or width is 1"
    if any(shape[axis] > LONGEST_REDUCED for axis in axes):
        return f"the NPU averages over axes of at most {LONGEST_REDUCED}"
    return None


def _window_obstacle(op: Operator) -> str | None:
    padded = op.options.get("padding", "SAME") == "SAME"
    dilated = max(dilations(op)) > 1
    if max(strides(op)) > _LONGEST_STRIDE and (padded or dilated or op.kind == "DEPTHWISE_CONV_2D"):
        return f"the NPU runs this {op.kind} only with strides up to {_LONGEST_STRIDE}"
    if op.kind == "AVERAGE_POOL_2D" and padded and max(op.options["filter_height"], op.options["filter_width"]) > 8:
        return "the NPU pads an AVERAGE_POOL_2D only up to a window of 8"
    return None


def _resize_obstacle(op: Operator) -> str | None:
    before, after = op.operand(0).shape[1:3], op.outputs[0].shape[1:3]
    has_centres = op.kind == "RESIZE_BILINEAR" and op.options.get("half_pixel_centers")
    if before == (1, 1) or (before == after and not has_centres) or len(before) != len(after):  # or an unknown rank
        return None
    corner = int(op.options.get("align_corners", False))
    factors = {
        (new - corner) / max(old - corner, 1) for old, new in zip(before, after, strict=True) if (old, new) != (1, 1)
    }
    allowed = (2,) if has_centres else (2, 4, 8)
    if len(factors) == 1 and factors.pop() in allowed:
        return None
    return f"the NPU enlarges with this {op.kind} only by {'2, 4 or 8' if len(allowed) > 1 else '2'}"
