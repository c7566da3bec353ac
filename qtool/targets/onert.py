"""onert, the runtime of Samsung's ONE for phones and televisions."""

from __future__ import annotations

import math
from collections.abc import Iterator, Set
from typing import ClassVar

from qtool.errors import UsageError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.runtime import runtimes
from qtool.targets.finding import Finding
from qtool.targets.kernels import kernel_table
from qtool.targets.one import OneScheme
from qtool.targets.quirks import (
    Quirk,
    always,
    broadcasts_many_axes,
    has_many_axes,
    is_grouped,
    needs_computed_first_operand,
    shared_quirks,
)
from qtool.targets.view import OperatorView
from qtool.targets.weight_schemes import FormTable
from qtool.transforms.editing import redirect_readers, reduced_axes, reshape, splice
from qtool.transforms.legalize import fewer_axes, gathers, pieces, windows
from qtool.transforms.legalize.arithmetic import prelu_as_sum
from qtool.transforms.legalize.masks_and_ids import legalize_masks_and_ids
from qtool.transforms.legalize.spellings import flatten_dense, legalize
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.statistics import Statistics

_KERNELS = kernel_table(
    {
        "float32 int8 uint8 dynamic": "CONV_2D DEPTHWISE_CONV_2D",
        "float32 int8 uint8": """
            ADD AVERAGE_POOL_2D CONCATENATION DEPTH_TO_SPACE EXPAND_DIMS MUL PAD PADV2 RESHAPE RESIZE_BILINEAR SHAPE
            SOFTMAX SQUEEZE SUB
        """,
        "float32 uint8 dynamic": "FULLY_CONNECTED",
        "float32 uint8": """
            ARG_MAX ARG_MIN BATCH_TO_SPACE_ND EQUAL GATHER GREATER GREATER_EQUAL L2_NORMALIZATION LESS LESS_EQUAL
            LOGISTIC LOG_SOFTMAX MAXIMUM MAX_POOL_2D MEAN MINIMUM NOT_EQUAL SLICE SPACE_TO_BATCH_ND SPACE_TO_DEPTH SPLIT
            TANH TRANSPOSE
        """,
        "float32": """
            ABS ADD_N BATCH_MATMUL BROADCAST_TO CAST COS DEQUANTIZE DIV ELU EXP FILL FLOOR FLOOR_DIV FLOOR_MOD GELU IF
            L2_POOL_2D LEAKY_RELU LOG LOGICAL_AND LOGICAL_NOT LOGICAL_OR NEG ONE_HOT PACK POW QUANTIZE RANGE RANK
            REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_PROD RELU RELU6 REVERSE_V2 RMS_NORM ROPE ROUND RSQRT SELECT
            SELECT_V2 SIN SQRT SQUARE SQUARED_DIFFERENCE STRIDED_SLICE SUM TILE UNPACK WHILE ZEROS_LIKE
            TFLite_Detection_PostProcess
        """,
    }
)


def _drops_odd_axes(op: Operator) -> bool:
    """Of four, it can drop height and width. Any reduction but MEAN can also drop the last, or all but one."""
    if len(op.operand(0).shape) != 4 or op.options.get("keep_dims") or not (axes := reduced_axes(op)):
        return False
    return axes != [1, 2] and (op.kind == "MEAN" or (axes != [3] and len(axes) < 3))


_REDUCTIONS, _FOUR_AXES = "MEAN REDUCE_MAX REDUCE_PROD SUM", "onert runs {kind} correctly on at most four axes"
_QUIRKS = (
    *(quirk for quirk in shared_quirks("onert") if quirk.kinds == "STRIDED_SLICE"),
    Quirk("CONV_2D", is_grouped, "onert computes a grouped CONV_2D wrongly", windows.split_groups),
    Quirk(_REDUCTIONS, _drops_odd_axes, "onert needs keep_dims for a {kind} over these axes", fewer_axes.reduction),
    Quirk(_REDUCTIONS, has_many_axes, _FOUR_AXES, fewer_axes.reduction),
    Quirk("GATHER_ND", always, None, gathers.constant_gather_nd),
    needs_computed_first_operand("onert"),
    Quirk("BATCH_MATMUL", has_many_axes, _FOUR_AXES, fewer_axes.matrix_product),
    Quirk("MAXIMUM MINIMUM SQUARED_DIFFERENCE", has_many_axes, _FOUR_AXES, fewer_axes.elementwise),
    Quirk("FLOOR_DIV", broadcasts_many_axes, _FOUR_AXES, fewer_axes.elementwise),
    Quirk("PAD PADV2", has_many_axes, _FOUR_AXES, fewer_axes.padding),
    Quirk("SLICE", has_many_axes, _FOUR_AXES, pieces.plain_slice),
    Quirk(
        "STRIDED_SLICE", lambda op: len(op.operand(0).shape) > 5, "onert slices at most five axes", pieces.plain_slice
    ),
)


def _dropped_axes(view: OperatorView) -> Iterator[Finding]:
    if view.op.kind == "FULLY_CONNECTED" and len(view.op.outputs[0].shape) > 2:
        message = "onert ignores keep_num_dims, so later operators get this tensor with two axes"
        yield view.finding("warning", "operands", message, "Try the model with `qtool compare --runtime onert`.")


class Onert(OneScheme):
    name = title = "onert"
    runtime = runtimes.ONERT
    also_reads = ("tflite",)
    reads_offset_buffers = False
    modes = ("uint8", "weight-only")
    wider_types = ("float32",)
    kernels = _KERNELS
    quirks = _QUIRKS
    miscomputed: ClassVar = {
        "SUM": ("uint8",),
        "SPLIT_V": ("float32", "uint8"),
        "ARG_MAX": ("int8",),
        "ARG_MIN": ("int8",),
    }
    fixed_scale_tolerance = 0.005  # it takes both ONE's 1/255 and TFLite's 1/256
    operator_rules = (_dropped_axes,)
    weight_schemes: ClassVar[FormTable] = {
        "uint8": {"CONV_2D": "u8c u8t", "DEPTHWISE_CONV_2D": "u8c u8t", "*": "u8t"},
        "int8": {"*": "8c 8t"},
        "dynamic": {"FULLY_CONNECTED": "8t", "*": "8c"},
        "weight-only": {"*": "8t u8t"},
    }
    conversions: ClassVar = {"float32": ("uint8",), "uint8": ("float32", "int8"), "int8": ("float32", "uint8")}

    def validate(
        self, mode: str, weights: str, block_size: int, granularity: str, input_type: str, output_type: str
    ) -> None:
        super().validate(mode, weights, block_size, granularity, input_type, output_type)
        if granularity == "per-channel":
            raise UsageError(
                "onert computes FULLY_CONNECTED and DEQUANTIZE wrongly per channel. Use --granularity per-tensor."
            )

    def tolerates(self, op: Operator, dtype: str) -> bool:
        return op.kind in ("CONCATENATION", "LOGISTIC", "TANH") and dtype == "uint8"

    def operand_fault(self, op: Operator, precision: str) -> str | None:
        shape = op.operands[0].shape if op.operands else ()
        match op.kind:
            case "RESIZE_BILINEAR" if precision == "int8" and op.options.get("half_pixel_centers"):
                return "onert computes RESIZE_BILINEAR with half_pixel_centers wrongly in int8"
            case "RMS_NORM" if len(shape) not in (3, 4) or len(op.operand(1).shape) != 1:
                return "onert runs RMS_NORM only on three or four axes, with a gamma of one axis"
            case "ROPE" if math.prod(op.operand(1).shape[:-1]) > 1:
                return "onert applies the first row of ROPE's tables to every position"
            case "RESHAPE" if op.input(1) is None:
                return "onert needs the new shape of a RESHAPE as an operand"
            case "SELECT" | "SELECT_V2" if op.outputs[0].dtype == "int32":
                return f"onert has no int32 kernel for {op.kind}"
        if has_trait(op, Trait.COMPARES) and broadcasts_many_axes(op):
            return f"onert broadcasts {op.kind} wrongly over more than four axes"
        if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and op.activation in ("TANH", "SIGN_BIT"):
            return f"onert has no fused {op.activation}"
        return super().operand_fault(op, precision)

    def lower(self, graph: Graph, mode: str, stats: Statistics, keep: Set[Tensor]) -> None:
        def runs(op: Operator) -> bool:
            return self.refusal(op, "float32") is None

        legalize_masks_and_ids(graph, stats, runs)
        legalize(graph, stats, runs, improve=False)  # what it has only in float
        self.lowering("float32", stats).apply(graph)  # what it lacks even in float
        # Not among the equivalents, or ABS and LEAKY_RELU would become this sum too, which is slower than they are.
        splice(graph, lambda op: prelu_as_sum(Steps(op, stats), op) if op.kind == "PRELU" else None)
        flatten_dense(graph, stats)

    def finish(self, model: Model) -> list[str]:
        for graph in model.entry_graphs():
            for output in filter(_can_be_copied, _overwritten_outputs(graph)):
                producer, inner = graph.producers()[output], output.replace(name=f"{output.name}/inner", origin=None)
                producer.outputs[producer.outputs.index(output)] = inner
                redirect_readers(graph, {output: inner})
                graph.operators.append(reshape(inner, output))
                graph.tidy()
        return []

    def model_findings(self, model: Model) -> Iterator[Finding]:
        for output in (each for graph in model.entry_graphs() for each in _overwritten_outputs(graph)):
            message = "onert's Python package can overwrite an output that another operator reads."
            fixed = "" if _can_be_copied(output) else " --input-shape ..."
            remedy = f"`qtool quantize --target onert{fixed}` gives such an output a copy."
            yield Finding("warning", output.name, "operands", message, remedy, "run")


ONERT = Onert()


def _overwritten_outputs(graph: Graph) -> list[Tensor]:
    """Where onert allocates the outputs itself, it frees each after its last reader."""
    written, readers = graph.producers(), graph.consumers()
    return [output for output in dict.fromkeys(graph.outputs) if output in written and readers.get(output)]


def _can_be_copied(output: Tensor) -> bool:
    return output.declared_shape.count(-1) < 2  # a RESHAPE infers only one axis
