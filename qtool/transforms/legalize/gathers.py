"""Mends that leave only a GATHER by a vector of indices."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Operator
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
    indexed = x.shape[: indices.shape[-1]]
    places = np.ravel_multi_index(tuple(indices.array().reshape(-1, len(indexed)).T), indexed, mode="wrap")
    if np.array_equal(places, np.arange(math.prod(indexed))):
        return steps.finish(x)
    rows = steps.reshape(x, (1, math.prod(indexed), math.prod(x.shape[len(indexed) :])))
    shape = (1, places.size, rows.shape[-1])
    return steps.finish(steps.add("GATHER", [rows, steps.integers(places)], shape, result, axis=1))
