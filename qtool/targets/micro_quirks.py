"""What TFLite Micro gets wrong, on its reference kernels or on CMSIS-NN's. Each was seen on the real program."""

from __future__ import annotations

import math

from qtool.model import Operator
from qtool.targets.quirks import Quirk, has_many_axes, is_grouped, lacks_type, shared_quirks
from qtool.transforms.legalize import fewer_axes, pieces, windows
from qtool.transforms.legalize.steps import RewritePattern

_MOST_CONCATENATED = 10
_MOST_CHANNELS_BY_ROWS = 16  # with more, and strides up to 2, CMSIS-NN runs TRANSPOSE_CONV as a plain convolution
_INTEGER = ("int8", "int16")
_FOUR_AXES = "TFLite Micro with CMSIS-NN runs this {kind} on at most four axes"


def _at_most_axes(count: int, kinds: str, rewrite_pattern: RewritePattern | None) -> Quirk:
    fault = f"TFLite Micro runs {{kind}} on at most {count} axes"
    return Quirk(kinds, lambda op: len(op.outputs[0].shape) > count, fault, rewrite_pattern)


def _pads(op: Operator) -> bool:
    paddings = op.operand(2)
    return not paddings.is_constant or bool(paddings.array().any())


def _misplaces_rows(op: Operator) -> bool:
    if len(op.outputs[0].shape) != 4:
        return False
    by_rows = op.operand(1).shape[-1] <= _MOST_CHANNELS_BY_ROWS or max(windows.strides(op)) > 2
    return by_rows and windows.leading_padding(op, op.outputs[0], 1) % windows.strides(op)[0] != 0


def _fills_many_axes(op: Operator) -> bool:
    return math.prod(op.outputs[0].shape[:-4]) > 1


def _casts_unusually(op: Operator) -> bool:
    return op.outputs[0].dtype == "bool" or not {op.operand(0).dtype, op.outputs[0].dtype}.isdisjoint(
        ("int64", "uint8")
    )


def _keeps_two_axes(op: Operator) -> bool:
    return op.operand(1).is_constant and op.operand(1).array().tolist() == [0, 1]


def misreads_int4(op: Operator) -> bool:
    if op.kind == "DEPTHWISE_CONV_2D" and (shape := op.operand(0).shape):
        is_plain = shape[0] == 1 and not is_grouped(op) and windows.dilations(op) == (1, 1)
        return shape[-1] % 2 == 1 and not is_plain
    return op.kind == "CONV_2D" and is_grouped(op)


QUIRKS = (
    *shared_quirks("TFLite Micro"),
    Quirk(
        "CONCATENATION",
        lambda op: len(op.inputs) > _MOST_CONCATENATED,
        f"TFLite Micro concatenates at most {_MOST_CONCATENATED} tensors",
        pieces.join_in_stages,
    ),
    _at_most_axes(5, "TRANSPOSE", fewer_axes.transposition),
    _at_most_axes(5, "BROADCAST_TO", pieces.copies_as_concatenation),
    _at_most_axes(5, "PAD PADV2", fewer_axes.padding),
    _at_most_axes(5, "SLICE", pieces.plain_slice),
    _at_most_axes(4, "PRELU", fewer_axes.elementwise),
    _at_most_axes(6, "REVERSE_V2", None),
    Quirk("GATHER GATHER_ND", lambda op: op.operand(1).dtype != "int32", "TFLite Micro needs int32 indices for {kind}"),
    Quirk(
        "FULLY_CONNECTED",
        lambda op: not op.operand(1).is_constant,
        "TFLite Micro has no int16 FULLY_CONNECTED for weights that are computed",
        precisions=("int16",),
    ),
    Quirk(
        "SPACE_TO_BATCH_ND",
        _pads,
        "TFLite Micro pads SPACE_TO_BATCH_ND with the code 0 instead of the zero point",
        precisions=_INTEGER,
    ),
    Quirk("STRIDED_SLICE", lambda op: len(op.operand(0).shape) > 4, _FOUR_AXES, pieces.plain_slice),
    Quirk("L2_NORMALIZATION", has_many_axes, _FOUR_AXES, fewer_axes.rows),
    lacks_type(
        "TFLite Micro",
        "bool",
        """
        ARG_MAX ARG_MIN DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL GATHER GATHER_ND MIRROR_PAD PAD PADV2 SELECT_V2 TRANSPOSE
        UNPACK
        """,
    ),
    lacks_type(
        "TFLite Micro",
        "int32",
        """
        ABS ADD_N ARG_MAX ARG_MIN CUMSUM DEPTH_TO_SPACE EXPAND_DIMS FLOOR_DIV FLOOR_MOD GATHER GATHER_ND MEAN MIRROR_PAD
        NEG REDUCE_MAX REDUCE_MIN SELECT_V2 SPACE_TO_DEPTH SUM TRANSPOSE
        """,
    ),
    lacks_type(
        "TFLite Micro",
        "int64",
        """
        ADD CUMSUM DEPTH_TO_SPACE DYNAMIC_UPDATE_SLICE EXPAND_DIMS FILL FLOOR_MOD GATHER GATHER_ND MEAN MIRROR_PAD MUL
        NEG PAD PADV2 REDUCE_MAX REDUCE_MIN SELECT_V2 SLICE SPACE_TO_DEPTH SPLIT SPLIT_V STRIDED_SLICE SUB SUM TRANSPOSE
        """,
    ),
    Quirk("CAST", _casts_unusually, "TFLite Micro has no CAST into bool, nor from or into int64 or uint8"),
    # CMSIS-NN
    Quirk("MAXIMUM MINIMUM", has_many_axes, _FOUR_AXES, fewer_axes.elementwise),
    Quirk("DIV RSQRT", has_many_axes, None, fewer_axes.elementwise, _INTEGER),  # a MAXIMUM may come to guard them
    Quirk("BATCH_MATMUL", has_many_axes, _FOUR_AXES, fewer_axes.matrix_product),
    Quirk("TRANSPOSE", has_many_axes, _FOUR_AXES, fewer_axes.transposition, ("int8",)),
    Quirk("PAD PADV2", _fills_many_axes, _FOUR_AXES, fewer_axes.padding, ("int8",)),
    Quirk(
        "TRANSPOSE",
        _keeps_two_axes,
        "CMSIS-NN swaps the axes of an int8 matrix even where TRANSPOSE keeps their order",
        fewer_axes.transposition,
        ("int8",),
    ),
    Quirk(
        "FULLY_CONNECTED",
        lambda op: len(op.outputs[0].shape) not in (2, 3, 4),
        "TFLite Micro with CMSIS-NN aborts unless FULLY_CONNECTED has two to four axes",
        fewer_axes.dense,
    ),
    Quirk("CONV_2D", is_grouped, "CMSIS-NN computes a grouped int16 CONV_2D wrongly", windows.split_groups, ("int16",)),
    Quirk(
        "TRANSPOSE_CONV",
        _misplaces_rows,
        "CMSIS-NN computes int8 TRANSPOSE_CONV wrongly where the padding is no multiple of the stride",
        windows.crop_afterwards,
        ("int8",),
    ),
    Quirk(
        "TRANSPOSE_CONV",
        lambda op: op.activation != "NONE",
        "TFLite Micro with CMSIS-NN ignores the fused activation of an int16 TRANSPOSE_CONV",
        windows.separate_activation,
        ("int16",),
    ),
    Quirk(
        "TRANSPOSE_CONV",
        lambda op: op.input(3) is None,
        "TFLite Micro with CMSIS-NN crashes on an int16 TRANSPOSE_CONV without a bias",
        windows.zero_bias,
        ("int16",),
    ),
)
