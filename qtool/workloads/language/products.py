"""A decoder's layers in NumPy, for all tokens at once."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.transforms import layers
from qtool.workers import map_in_order

# Enough for BLAS to reach its speed. The split must not depend on the threads, since it decides how sums are rounded.
_ROWS = 1024


def is_lookup(op: Operator) -> bool:
    return op.kind == "EMBEDDING_LOOKUP" and layers.is_float_constant(op.input(1)) and len(op.operand(1).shape) == 2


def is_dense(op: Operator) -> bool:
    return op.kind == "FULLY_CONNECTED" and layers.is_layer(op) and op.activation == "NONE"


def row_slabs(weights: Tensor, rows: int) -> Iterator[Array]:
    """Copies of so many rows at a time, which leave none of the model's file in memory."""
    assert weights.data is not None
    columns = weights.shape[-1]
    return (piece.view(np.float32).reshape(-1, columns).copy() for piece in weights.data.pieces(4 * rows * columns))


def matrix_of(op: Operator) -> Array:
    whole = np.empty(op.operand(1).shape, np.float32)
    for start, slab in op.operand(1).slabs():
        whole[start : start + len(slab)] = slab
    return whole


def product(inputs: Array, matrix: Array, threads: int, out: Array | None = None) -> Array:
    """Of [..., columns] and [outputs, columns]."""
    rows = inputs.reshape(-1, matrix.shape[1])
    outputs = np.empty((*inputs.shape[:-1], len(matrix)), np.float32) if out is None else out
    flat = outputs.reshape(len(rows), -1)
    parts = [slice(start, start + _ROWS) for start in range(0, len(rows), _ROWS)]
    map_in_order(lambda part: np.matmul(rows[part], matrix.T, out=flat[part]), parts, threads)
    return outputs


def multiply(inputs: Array, matrix: Array, op: Operator, threads: int, out: Array | None = None) -> Array:
    """What the dense layer `op` gives if `matrix` is its weights."""
    outputs = product(inputs, matrix, threads, out)
    if bias := layers.bias_of(op):
        outputs += bias.real()
    return outputs


def float_outputs(op: Operator, inputs: Array, threads: int) -> Array:
    """Of a lookup or a dense layer, with its own weights. `inputs` is [..., columns]."""
    if is_lookup(op):
        return _rows_of(op.operand(1), inputs[..., 0])
    return multiply(inputs, matrix_of(op), op, threads)


def _rows_of(table: Tensor, ids: Array) -> Array:
    """A slab at a time, since the whole table may take gigabytes."""
    rows = np.zeros((*ids.shape, table.shape[1]), np.float32)
    for start, slab in table.slabs():
        is_here = (start <= ids) & (ids < start + len(slab))
        rows[is_here] = slab[ids[is_here] - start]
    return rows


def head_outputs(op: Operator, inputs: Array) -> Array:
    """As `float_outputs`, with only a slab of the vocabulary's weights in memory."""
    outputs = np.concatenate([inputs @ slab.T for slab in row_slabs(op.operand(1), 4 * _ROWS)], axis=-1)
    bias = layers.bias_of(op)
    return outputs + bias.real() if bias else outputs
