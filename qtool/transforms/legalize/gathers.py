"""Mends that leave only a GATHER by a vector of indices."""

from __future__ import annotations

import numpy as np

from qtool.model import Operator
from qtool.transforms.legalize.pieces import as_rows
from qtool.transforms.legalize.steps import Steps, around


def by_a_vector(steps: Steps, op: Operator) -> list[Operator] | None:
    x, indices = op.operands
    if op.options.get("batch_dims"):
        return None
    before, length, after = around(x.shape, op.options.get("axis", 0) % len(x.shape))
    vector = steps.integers(indices.array().ravel()) if indices.is_constant else steps.reshape(indices, (indices.size,))
    inputs = [steps.reshape(x, (before, length, after)), vector]
    return steps.finish(steps.again(inputs, (before, indices.size, after), axis=1))


def constant_gather_nd(steps: Steps, op: Operator) -> list[Operator] | None:
    """PyTorch's exports have some that move nothing."""
    (x, indices), result = op.operands, op.outputs[0]
    if not indices.is_constant:
        return None
    shape, rows = as_rows(op)
    if np.array_equal(rows, np.arange(shape[1])):
        return steps.finish(x)
    inputs = [steps.reshape(x, shape), steps.integers(rows)]
    return steps.finish(steps.add("GATHER", inputs, (1, rows.size, shape[2]), result, axis=1))
