"""The Hessian of a dense layer that reads every token of some passages."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Array
from qtool.solvers.hessian import Hessian, Share
from qtool.workers import map_in_order

# A decoder gives a few tokens, above all the first, activations a thousand times the usual. The next norm divides
# that away, so no row counts for more than one of this many times the median length.
_LONGEST_ROW = 2.0
_PASSAGES_AT_ONCE = 4
# Of one Hessian. Solving takes about 35 bytes for the square of this, and time for its cube.
MOST_COLUMNS = 4096


def column_parts(columns: int, multiple: int) -> list[slice]:
    """As few and as even as `MOST_COLUMNS` allows. Each begins at a multiple of so many columns."""
    size = math.ceil(columns / math.ceil(columns / MOST_COLUMNS) / multiple) * multiple
    return [slice(start, start + size) for start in range(0, columns, size)]


def row_weights(*tensors: Array) -> Array:
    """[passages, rows, 1]: below 1 for a row that is unusually long in any of these."""
    weights = np.ones(tensors[0].shape[:2], np.float32)
    for tensor in tensors:
        lengths = np.sqrt(np.einsum("prc,prc->pr", tensor, tensor))
        if longest := _LONGEST_ROW * np.median(lengths):
            weights = np.minimum(weights, longest / np.maximum(lengths, longest))
    return weights[..., None]


def token_hessian(inputs: Array, threads: int, targets: Array | None = None, weights: Array | None = None) -> Hessian:
    """Its `cross` is the product with `targets`. Neither is centred, since a decoder has no bias to take up a mean.

    Most heads rest their attention on the first token, so its errors reach every other. First tokens soon look alike,
    so their mean is the anchor. Weighing each of them up would leave a refit few rows to go by.
    """
    weights = row_weights(inputs) if weights is None else weights
    rows, columns = weights.size, inputs.shape[2]

    def sums(half: int) -> Share:
        covariance = np.zeros((columns, columns), np.float32)
        cross = np.zeros((columns, 0 if targets is None else targets.shape[2]), np.float32)
        for start in range(half * size, len(inputs), 2 * size):
            part = slice(start, start + size)
            weighted = (inputs[part] * weights[part]).reshape(-1, columns)
            covariance += weighted.T @ weighted
            if targets is not None:
                cross += weighted.T @ (targets[part] * weights[part]).reshape(len(weighted), -1)
        covariance /= rows
        cross /= rows
        return Share(covariance[None], cross[None])

    size = min(_PASSAGES_AT_ONCE, max(len(inputs) // 4, 1))
    sink = (inputs[:, 0] * weights[:, 0]).mean(axis=0, keepdims=True)
    return Hessian(rows, map_in_order(sums, range(min(len(inputs), 2)), threads), anchor=sink)
