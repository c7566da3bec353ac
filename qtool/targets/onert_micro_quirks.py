"""What onert-micro's `mcu` kernels get wrong. Each was seen on the real program."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from qtool.model import Graph, Operator
from qtool.operators import Trait, has_trait
from qtool.targets.finding import Finding
from qtool.targets.quirks import (
    Quirk,
    always,
    broadcasts_many_axes,
    is_grouped,
    lacks_type,
    pads_by_its_input,
    shared_quirks,
)
from qtool.targets.view import OperatorView, zero_point
from qtool.transforms.legalize import arithmetic, fewer_axes, pieces, windows

_MOST_OUTPUTS = 5
_HIGHEST_TRANSPOSED_RANK = 5
_BROADCAST_IN_4D = "DIV SQUARED_DIFFERENCE MAXIMUM MINIMUM EQUAL NOT_EQUAL LESS LESS_EQUAL GREATER GREATER_EQUAL"
_FOUR_AXES = "onert-micro broadcasts this {kind} over at most four axes"
_FOUR_BYTES = "onert-micro's WHILE copies four bytes for each value, so it carries only float32 and int32"
_MANY_INPUTS = f"onert-micro takes {pieces.MOST_JOINED} inputs at most"
_CONVOLUTIONS = "CONV_2D DEPTHWISE_CONV_2D"


def _has_many_inputs(op: Operator) -> bool:
    return len(op.inputs) > pieces.MOST_JOINED


def _has_unusual_axes(op: Operator) -> bool:
    if not op.operand(1).is_constant:
        return False
    axes = op.operand(1).array().ravel().tolist()
    return len(axes) > 2 or axes != sorted(set(axes)) or min(axes, default=0) < 0


def _splits_unusually(op: Operator) -> bool:
    uneven = len({part.shape for part in op.outputs}) > 1
    return uneven or len(op.outputs) > _MOST_OUTPUTS or (pieces.split_axis(op) or 0) < 0


def _broadcasts_batches(op: Operator) -> bool:
    left, right = ((1,) * (5 - len(x.shape)) + x.shape[:-2] for x in op.operands)
    return left != right or len(op.outputs[0].shape) > 5


def _has_two_dilations(op: Operator) -> bool:
    return len(set(windows.dilations(op))) > 1 and op.operand(1).shape[2:3] != (1,)


QUIRKS = (
    *shared_quirks("onert-micro"),
    # Only STRIDED_SLICE has an int8 kernel.
    Quirk("SLICE", lambda op: op.outputs[0].dtype == "float32", None, pieces.plain_slice),
    Quirk("ADD SUB MUL", broadcasts_many_axes, _FOUR_AXES, fewer_axes.elementwise, ("float32",)),
    Quirk(_BROADCAST_IN_4D, broadcasts_many_axes, _FOUR_AXES, fewer_axes.elementwise),
    # Whether it will work in place depends on conversions that are yet to be planned. `overwritten_inputs` is exact.
    Quirk("ADD SUB MUL", arithmetic.overflows_in_place, None, arithmetic.not_over_a_small_input),
    Quirk("CONV_2D", is_grouped, "onert-micro has no grouped CONV_2D in float32", windows.split_groups, ("float32",)),
    Quirk(
        _CONVOLUTIONS,
        lambda op: op.outputs[0].shape[-1:] == (1,),
        "onert-micro refuses an int8 {kind} with one output channel",
        windows.second_channel,
        ("int8",),
    ),
    Quirk(
        _CONVOLUTIONS,
        _has_two_dilations,
        "onert-micro's int8 {kind} uses the height's dilation for the width too",
        windows.equal_dilations,
        ("int8",),
    ),
    Quirk(_CONVOLUTIONS, lambda op: op.activation in ("TANH", "SIGN_BIT"), "onert-micro fuses only clamps into {kind}"),
    Quirk(
        "TRANSPOSE_CONV",
        pads_by_its_input,
        "onert-micro pads this TRANSPOSE_CONV wrongly, by the size of its input",
        windows.crop_afterwards,
    ),
    Quirk(
        "BATCH_MATMUL",
        lambda op: bool(op.options.get("adj_x") or op.options.get("adj_y")),
        "onert-micro crashes or is wrong on a BATCH_MATMUL with adj_x or adj_y",
        arithmetic.transposed_operands,
    ),
    Quirk(
        "BATCH_MATMUL",
        _broadcasts_batches,
        "onert-micro needs the same batch axes on both sides of BATCH_MATMUL, and at most three",
        fewer_axes.matrix_product,
    ),
    Quirk(
        "TRANSPOSE",
        lambda op: len(op.operand(0).shape) > _HIGHEST_TRANSPOSED_RANK,
        f"onert-micro transposes at most {_HIGHEST_TRANSPOSED_RANK} axes",
        fewer_axes.transposition,
    ),
    Quirk(
        "MEAN SUM REDUCE_MAX REDUCE_PROD",
        _has_unusual_axes,
        "onert-micro's {kind} takes one or two axes, in rising order and not negative",
        fewer_axes.reduction,
    ),
    Quirk("MEAN", lambda op: op.operand(1).size == 1, None, fewer_axes.reduction),  # it reads a second axis regardless
    Quirk("SELECT_V2", lambda op: len({x.shape for x in op.operands}) > 1, "onert-micro does not broadcast SELECT_V2"),
    Quirk(
        "SPLIT SPLIT_V UNPACK",
        _splits_unusually,
        f"onert-micro's {{kind}} makes only equal parts, at most {_MOST_OUTPUTS}, along an axis that is not negative",
        pieces.split_as_slices,
    ),
    Quirk("CONCATENATION", _has_many_inputs, _MANY_INPUTS, pieces.join_in_stages),
    Quirk("PACK", _has_many_inputs, _MANY_INPUTS, pieces.pack_as_concatenation),
    Quirk("ADD_N", _has_many_inputs, _MANY_INPUTS),
    lacks_type(
        "onert-micro",
        "bool",
        """
        ARG_MAX ARG_MIN CONCATENATION EQUAL FILL GATHER GATHER_ND NOT_EQUAL PAD SELECT_V2 SLICE STRIDED_SLICE TRANSPOSE
        UNPACK
        """,
    ),
    lacks_type(
        "onert-micro",
        "int32",
        """
        ABS ADD_N ARG_MAX ARG_MIN FLOOR_DIV FLOOR_MOD GATHER_ND MAXIMUM MEAN MINIMUM NEG PAD SELECT_V2 SPACE_TO_DEPTH
        SPLIT SPLIT_V SQUARED_DIFFERENCE SUM TRANSPOSE UNPACK ZEROS_LIKE
        """,
    ),
    lacks_type(
        "onert-micro",
        "int64",
        """
        FILL FLOOR_MOD GATHER GATHER_ND MAXIMUM MEAN MINIMUM NEG PAD SELECT_V2 SPACE_TO_DEPTH SPLIT SPLIT_V
        STRIDED_SLICE SUM TRANSPOSE ZEROS_LIKE
        """,
    ),
    Quirk("WHILE", always, _FOUR_BYTES, precisions=("int8",)),
    Quirk("WHILE", lambda op: any(tensor.dtype not in ("float32", "int32") for tensor in op.outputs), _FOUR_BYTES),
    Quirk("WHILE", lambda op: len(op.outputs) > _MOST_OUTPUTS, f"onert-micro's WHILE carries {_MOST_OUTPUTS} at most"),
    Quirk("RESHAPE", lambda op: op.input(1) is None, "onert-micro needs the new shape of a RESHAPE as an operand"),
    Quirk(
        "CAST",
        lambda op: op.operand(0).dtype != "float32" or op.outputs[0].dtype not in ("int8", "int16", "int32"),
        "onert-micro casts only from float32, to int8, int16 or int32",
    ),
)


def product_zero_points(view: OperatorView) -> Iterator[Finding]:
    if view.op.kind == "MUL":
        for tensor in filter(zero_point, view.inputs):
            message = (
                "onert-micro's int8 MUL adds its inputs' zero points instead of subtracting them, so they must be 0"
            )
            yield view.finding("error", "input-zero-point", message, view.requantize, tensor)


def overwritten_inputs(graph: Graph) -> Iterator[Operator]:
    """It computes in place where nothing else reads the inputs, and at most one operator reads the result."""
    uses = Counter([*(tensor for op in graph.operators for tensor in op.operands), *graph.outputs])
    for op in graph.operators:
        if not has_trait(op, Trait.ARITHMETIC) or op.outputs[0] in graph.outputs:
            continue
        computed = (tensor for tensor in (*op.operands, *op.outputs) if not tensor.is_constant)
        if arithmetic.overflows_in_place(op) and all(uses[tensor] <= 1 for tensor in computed):
            yield op
