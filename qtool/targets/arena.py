"""Estimates the arena that TFLite Micro needs, by planning memory the way it does.

The sizes of its bookkeeping are those of a 64-bit build with the reference kernels; a 32-bit one needs less.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor
from qtool.model.dtypes import BITS, stored_bytes
from qtool.operators import RECORDS
from qtool.targets.target import ArenaReport

_METHOD = (
    "Activations and scratch buffers, placed largest first as TFLite Micro's greedy planner does, plus its records "
    "of each tensor, operator and channel on a 64-bit host. Optimized kernels such as CMSIS-NN add scratch buffers."
)

_ALIGNMENT = 16
_INTERPRETER_BYTES = 1024
_TENSOR_BYTES = 24
_PORT_BYTES = 128
_OPERATOR_BYTES = 192
_CHANNEL_BYTES = 8  # a multiplier and a shift
_PLANNING_BYTES = 88  # for each tensor; the planner works in the space that activations take later
_PREPARING_BYTES = 512  # likewise, for the operator that is being prepared
_RECURRENT_BYTES = 768
_LOOKUP_TABLE_BYTES = {("SOFTMAX", "int16"): 2080, ("ELU", "int8"): 256}


class _Block(NamedTuple):
    size: int
    first: int
    last: int


def estimate_arena(model: Model) -> ArenaReport:
    tensors, main = list(model.tensors()), model.graphs[0]
    while_planning = _PREPARING_BYTES + _PLANNING_BYTES * len(tensors)
    persistent = _aligned(
        _INTERPRETER_BYTES
        + _TENSOR_BYTES * len(tensors)
        + _PORT_BYTES * len([*main.inputs, *main.outputs])
        + sum(_bytes(tensor) for tensor in tensors if tensor.is_variable)
        + sum(map(_operator_bytes, model.operators()))
    )
    planned = _aligned(max(_planned_bytes(main), while_planning))
    return ArenaReport(
        bytes=planned + persistent, activation_bytes=planned, persistent_bytes=persistent, method=_METHOD
    )


def _aligned(size: int) -> int:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


def _bytes(tensor: Tensor) -> int:
    return _aligned(stored_bytes(tensor.dtype if tensor.dtype in BITS else "int32", tensor.size))


def _operator_bytes(op: Operator) -> int:
    size = _OPERATOR_BYTES
    record = RECORDS.get(op.kind)
    role = record and record.weights
    if role and role.bias and (weights := op.operand(role.position)).shape:
        per_channel = op.kind != "FULLY_CONNECTED" or (weights.quantization and weights.quantization.per_channel)
        size += _aligned(_CHANNEL_BYTES * weights.shape[role.axis(op)]) if per_channel else 0
    elif record and record.matrices:
        size += _RECURRENT_BYTES
    elif op.kind == "BATCH_MATMUL":
        size += sum(_PORT_BYTES + _bytes(tensor) for tensor in op.operands)  # it keeps transposed copies
    elif op.kind == "ASSIGN_VARIABLE":
        size += _PORT_BYTES + _bytes(op.operand(1))
    elif op.outputs:
        size += _LOOKUP_TABLE_BYTES.get((op.kind, op.outputs[0].dtype), 0)
    return size


def _scratch_sizes(op: Operator) -> Iterator[int]:
    """What an operator needs only while it runs."""
    yield from (tensor.size for tensor in op.operands if tensor.dtype == "int4")  # unpacked weights
    yield from map(_planned_bytes, op.subgraphs.values())
    if op.kind in ("MEAN", "SUM", "TRANSPOSE_CONV") and op.outputs[0].dtype != "float32":
        wide = op.kind == "TRANSPOSE_CONV" and op.outputs[0].dtype == "int16"
        yield op.outputs[0].size * (8 if wide else 4)  # accumulators
    elif op.kind == "UNIDIRECTIONAL_SEQUENCE_LSTM":
        yield from [_bytes(op.operand(19))] * 4  # one for each gate, the size of the cell state
    elif op.kind == "SVDF":
        yield from [4 * math.prod(op.operand(0).shape[:1] + op.operand(1).shape[:1]), 4 * op.outputs[0].size]
    elif op.custom_code == "TFLite_Detection_PostProcess" and len(op.operands) >= 2:
        boxes, scores = op.operands[:2]
        yield 4 * (boxes.size + scores.size) + 32 * math.prod(boxes.shape[1:2])


def _planned_bytes(graph: Graph) -> int:
    blocks = sorted(_blocks(graph), key=lambda block: -block.size)
    sizes, firsts, lasts = np.array(blocks, np.int64).reshape(-1, 3).T
    offsets = np.zeros_like(sizes)
    for index, block in enumerate(blocks):
        alive = np.flatnonzero((firsts[:index] <= block.last) & (lasts[:index] >= block.first))
        for start, size in sorted(zip(offsets[alive], sizes[alive], strict=True)):
            if start - offsets[index] >= block.size:
                break
            offsets[index] = max(offsets[index], start + size)
    return int((offsets + sizes).max(initial=0))


def _blocks(graph: Graph) -> list[_Block]:
    first = dict.fromkeys(graph.inputs, 0)
    last = dict(first)
    scratch = []
    for step, op in enumerate(graph.operators, 1):
        for tensor in (*op.operands, *op.outputs):
            first.setdefault(tensor, step)
            last[tensor] = step
        scratch += [_Block(_aligned(size), step, step) for size in _scratch_sizes(op)]
    last |= dict.fromkeys(graph.outputs, len(graph.operators))
    activations = [t for t in graph.tensors if t in first and not (t.is_constant or t.is_variable)]
    # Among blocks of one size, the planner takes the last one first.
    return [*(_Block(_bytes(tensor), first[tensor], last[tensor]) for tensor in activations), *scratch][::-1]
