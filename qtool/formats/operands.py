"""Checks that an operator has the operands, ranks and options that its kind needs."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache

from qtool.formats.builtins import BUILTINS, builtin_of
from qtool.formats.custom_options import custom_options
from qtool.formats.faults import Damaged, Unsupported
from qtool.formats.limits import MAX_GRU_STEPS
from qtool.model import Operator, Tensor

_LSTM_OMISSIONS = (1, 5, 9, 10, 11, 12, 16, 17)  # the input gate, the peepholes and the projection
# Inputs that may be omitted although required ones follow them.
_OMISSIBLE = {
    "BIDIRECTIONAL_SEQUENCE_LSTM": (*_LSTM_OMISSIONS, *(position + 17 for position in _LSTM_OMISSIONS)),
    "GRU": (2,),
    "LSTM": _LSTM_OMISSIONS,
    "SVDF": (3,),
    "UNIDIRECTIONAL_SEQUENCE_LSTM": _LSTM_OMISSIONS,
}
# For each kind: the positions of the data and the bias, the weights' rank, and their axes of outputs and inputs.
_WEIGHTED = {
    "CONV_2D": (0, 2, 4, 0, 3),
    "CONV_3D": (0, 2, 5, 4, 3),
    "CONV_3D_TRANSPOSE": (2, 3, 5, 3, 4),
    "DEPTHWISE_CONV_2D": (0, 2, 4, 3, 0),
    "FULLY_CONNECTED": (0, 2, 2, 0, 1),
    "TRANSPOSE_CONV": (2, 3, 4, 0, 3),
}
# The inputs that hold axes, sizes or offsets. Rules and transforms read their values as plain integers.
_PARAMETERS = {
    **dict.fromkeys(("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "ARG_MAX", "ARG_MIN"), (1,)),
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TRANSPOSE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), (1,)),
    **dict.fromkeys(("SLICE", "SPLIT_V", "SPACE_TO_BATCH_ND", "BATCH_TO_SPACE_ND"), (1, 2)),
    "SPLIT": (0,),
    "STRIDED_SLICE": (1, 2, 3),
}
# The input whose values enlarge the output. Runtimes go by these, whatever shape the file gives the output.
_SIZED_BY = {
    **dict.fromkeys(("PAD", "PADV2", "MIRROR_PAD", "TILE", "BROADCAST_TO"), 1),
    **dict.fromkeys(("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"), 1),
    "FILL": 0,
    "SPACE_TO_BATCH_ND": 2,
}
_HARMLESS_SIZE = 1 << 16  # Some files have placeholders for shapes, so a small excess says nothing.
# The input whose type the output has, for kernels that would run with any other.
_TYPED_BY = {"EMBEDDING_LOOKUP": 1, "UNIDIRECTIONAL_SEQUENCE_LSTM": 0}
_POSITIVE_OPTIONS = frozenset(
    [f"stride_{axis}" for axis in "whd"]
    + [f"dilation_{axis}_factor" for axis in "whd"]
    + ["filter_width", "filter_height"]
)


def validate_operator(op: Operator) -> None:
    builtin = builtin_of(op.kind)
    for side, tensors, counts in ("inputs", op.inputs, builtin.inputs), ("outputs", op.outputs, builtin.outputs):
        fewest, most = _bounds(counts)
        if not fewest <= len(tensors) <= most:
            raise _misfit(op, f"has {len(tensors)} {side}, not {counts.replace('-', ' to ').replace('+', ' or more')}")
    if None in op.inputs and op.kind != "CUSTOM" and op.kind in BUILTINS:
        _validate_omissions(op)
    for name in sorted(_POSITIVE_OPTIONS.intersection(op.options)):
        if op.options[name] < 1:
            raise _misfit(op, f"has a {name} of {op.options[name]}")
    # Its kernels follow the offsets in these options without a check.
    if op.custom_code == "TFLite_Detection_PostProcess" and not custom_options(op):
        raise _misfit(op, "has no readable options")
    _validate_types(op)
    if op.kind in _SHAPE_RULES:
        _SHAPE_RULES[op.kind](op)


@cache
def _bounds(counts: str) -> tuple[int, float]:
    fewest, _, most = counts.rstrip("+").partition("-")
    return int(fewest), math.inf if counts.endswith("+") else int(most or fewest)


def _misfit(op: Operator, detail: str) -> Damaged:
    return Damaged(f"{op.label} {op.name!r} {detail}")


def _validate_omissions(op: Operator) -> None:
    builtin = BUILTINS[op.kind]
    fewest, most = _bounds(builtin.inputs)
    required = len(op.inputs) if most == math.inf and builtin.code >= 0 else fewest
    for position, tensor in enumerate(op.inputs[:required]):
        if tensor is None and position not in _OMISSIBLE.get(op.kind, ()):
            raise _misfit(op, f"lacks its input {position}")


def _validate_types(op: Operator) -> None:
    for position in _PARAMETERS.get(op.kind, ()):
        if "int" not in (tensor := op.operand(position)).dtype or tensor.sparsity:
            raise _misfit(op, f"needs dense integers as its input {position}")
    if op.kind in _TYPED_BY and op.operand(_TYPED_BY[op.kind]).dtype == "float32" != op.outputs[0].dtype:
        raise _misfit(op, f"turns float32 into {op.outputs[0].dtype}")


def _has_rank(tensor: Tensor) -> bool:
    """Files give an activation of unknown rank the shape of a scalar."""
    return bool(tensor.shape) or tensor.is_constant


def _last_axis(tensor: Tensor) -> int | None:
    """None where it is known only at run time."""
    return tensor.shape[-1] if tensor.shape and (tensor.shape_signature or (0,))[-1] != -1 else None


def _weighted(op: Operator) -> None:
    data_position, bias_position, rank, output_axis, input_axis = _WEIGHTED[op.kind]
    data, weights, bias = op.operand(data_position), op.operand(1), op.input(bias_position)
    if data is weights and weights.is_constant:
        raise _misfit(op, "takes its weights as its data too")
    if bias and bias.sparsity:
        raise _misfit(op, "has a sparse bias")
    if not _has_rank(weights):
        return
    if len(weights.shape) != rank or not weights.size:
        raise _misfit(op, f"has weights of shape {list(weights.shape)}, and needs {rank} axes that are not empty")
    if -1 in (weights.shape_signature or ()):
        return
    outputs, inputs = weights.shape[output_axis], weights.shape[input_axis]
    if bias and _has_rank(bias) and bias.size != outputs:
        raise _misfit(op, f"has {outputs} output channels, but a bias of shape {list(bias.shape)}")
    if _last_axis(op.outputs[0]) not in (None, outputs):
        raise _misfit(op, f"has {outputs} output channels, but an output of shape {list(op.outputs[0].shape)}")
    if data.shape and not _takes(op.kind, data, rank, inputs, outputs):
        raise _misfit(op, f"cannot apply weights of shape {list(weights.shape)} to an input of {list(data.shape)}")


def _takes(kind: str, data: Tensor, rank: int, inputs: int, outputs: int) -> bool:
    if kind == "FULLY_CONNECTED":
        return data.size % inputs == 0 or -1 in (data.shape_signature or ())
    channels = _last_axis(data)
    if len(data.shape) != rank or channels == 0:
        return False
    if kind == "DEPTHWISE_CONV_2D":
        return inputs == 1 and outputs % (channels or 1) == 0
    return channels is None or channels % inputs == 0  # a multiple makes groups


def _calling(op: Operator) -> None:
    inputs = len(op.inputs) - (op.kind == "IF")  # the condition is not passed on
    for name, callee in op.subgraphs.items():
        outputs = 1 if name == "cond_subgraph_index" else len(op.outputs)
        if (len(callee.inputs), len(callee.outputs)) != (inputs, outputs) or (
            op.kind == "WHILE" and inputs != len(op.outputs)
        ):
            raise _misfit(op, f"does not have the inputs and outputs of the subgraph {callee.name!r} that it calls")


def _require_shapes(op: Operator, fit: bool) -> None:
    if not fit:
        raise _misfit(op, f"cannot take inputs of shapes {[list(tensor.shape) for tensor in op.operands]}")


def _stretches_to(shape: tuple[int, ...], whole: tuple[int, ...]) -> bool:
    pairs = zip(reversed(shape), reversed(whole), strict=False)
    return len(shape) <= len(whole) and all(size in (1, wanted) for size, wanted in pairs)


def _matrices(op: Operator) -> None:
    operands = op.operands if op.kind == "BATCH_MATMUL" else op.operands[1:]
    _require_shapes(op, all(len(tensor.shape) >= 2 for tensor in operands if tensor.is_constant))


def _along_one_axis(op: Operator) -> None:
    _require_shapes(op, op.operand(1).size == 1)


def _instance_norm(op: Operator) -> None:
    x, *parameters = op.operands
    channels = x.shape[1:2] if len(x.shape) == 3 else x.shape[-1:]
    _require_shapes(op, len(x.shape) in (3, 4) and all(_stretches_to(t.shape, channels) for t in parameters))


def _along_features(op: Operator) -> None:
    x, *parameters = op.operands
    _require_shapes(op, bool(x.shape) and all(_stretches_to(tensor.shape, x.shape) for tensor in parameters))
    _require_shapes(op, op.kind != "ROPE" or x.shape[-1] % 2 == 0)


def _enlarging(op: Operator) -> None:
    sizes, result = op.operand(_SIZED_BY[op.kind]), op.outputs[0]
    if sizes.is_constant and sizes.dtype in ("int32", "int64") and not sizes.sparsity and result.shape:
        largest = int(sizes.array().max(initial=0))
        if largest > max(result.size, _HARMLESS_SIZE) and result.size and -1 not in result.declared_shape:
            raise _misfit(op, f"asks for a size of {largest:,}, but has an output of shape {list(result.shape)}")


def _gru(op: Operator) -> None:
    x, input_weights, state = op.operand(0), op.operand(1), op.inputs[-1]
    state_weights = op.inputs[len(op.inputs) // 2]  # a draft of the operator had no biases
    if len(op.inputs) == 5 or state is None or state_weights is None:
        raise _misfit(op, "lacks one of its inputs")
    _require_shapes(op, len(x.shape) == 3 and len(state_weights.shape) == 2 and 0 not in (x.size, state_weights.size))
    units = state_weights.shape[1]
    _require_shapes(op, (input_weights.shape, state_weights.shape[0]) == ((3 * units, x.shape[2]), 3 * units))
    _require_shapes(op, state.size in (x.shape[0] * units, x.shape[1] * units))
    if (steps := max(x.shape[:2])) > MAX_GRU_STEPS:
        raise Unsupported.beyond(f"a GRU of {steps:,} steps", MAX_GRU_STEPS)


_SHAPE_RULES: dict[str, Callable[[Operator], None]] = {
    **dict.fromkeys(_WEIGHTED, _weighted),
    **dict.fromkeys(("CALL_ONCE", "IF", "STABLEHLO_COMPOSITE", "WHILE"), _calling),
    **dict.fromkeys(("BATCH_MATMUL", "EMBEDDING_LOOKUP"), _matrices),
    **dict.fromkeys(("ARG_MAX", "ARG_MIN"), _along_one_axis),
    **dict.fromkeys(_SIZED_BY, _enlarging),
    "GRU": _gru,
    "INSTANCE_NORM": _instance_norm,
    "RMS_NORM": _along_features,
    "ROPE": _along_features,
}
