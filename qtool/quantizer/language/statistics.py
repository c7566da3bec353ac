"""What the fit needs to know about a stage's input."""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.quantizer.techniques.gptq.moments import Products
from qtool.workers import map_in_order

# A decoder gives a few tokens, above all the first, activations a thousand times the usual. The next norm divides
# that away, so no row counts for more than one of this many times the median length.
_LONGEST_ROW = 2.0
# Of the median variance: a floor, and a share for sampling noise that grows as the columns over the rows. On held-back
# text 1.5 erred least, with 0.6 and 3 within 2%. The mean variance would be that of a few huge channels.
_DAMPING, _NOISE_DAMPING = 0.005, 1.5
# Of the median variance. A lookup in a tied table needs every weight close to its own value.
_TIED_DAMPING = 0.5
_PASSAGES_AT_ONCE = 4


def row_weights(*tensors: Array) -> Array:
    """[passages, rows, 1]: below 1 for a row that is unusually long in any of these."""
    weights = np.ones(tensors[0].shape[:2], np.float32)
    for tensor in tensors:
        lengths = np.sqrt(np.einsum("prc,prc->pr", tensor, tensor))
        if longest := _LONGEST_ROW * np.median(lengths):
            weights = np.minimum(weights, longest / np.maximum(lengths, longest))
    return weights[..., None]


def half_products(inputs: Array, targets: Array | None, weights: Array, threads: int) -> list[Products]:
    """The inputs' products with themselves and with `targets`, as means, for each half of the passages.

    They are not centred, since a decoder's layers have no bias that could take up a mean.
    """
    rows, columns = weights.size, inputs.shape[2]

    def sums(half: int) -> Products:
        covariance = np.zeros((columns, columns), np.float32)
        cross = np.zeros((columns, 0 if targets is None else targets.shape[2]), np.float32)
        for start in range(half * size, len(inputs), 2 * size):
            part = slice(start, start + size)
            weighted = (inputs[part] * weights[part]).reshape(-1, columns)
            covariance += weighted.T @ weighted
            if targets is not None:
                cross += weighted.T @ (targets[part] * weights[part]).reshape(len(weighted), -1)
        return Products(covariance[None] / rows, cross[None] / rows)

    size = min(_PASSAGES_AT_ONCE, max(len(inputs) // 4, 1))
    return map_in_order(sums, range(min(len(inputs), 2)), threads)


def damped_covariance(halves: list[Products], rows: int, is_tied: bool) -> Array:
    covariance = np.sum([half.covariance for half in halves], axis=0, dtype=np.float64)
    variances = np.einsum("gii->gi", covariance)
    share = _DAMPING + _NOISE_DAMPING * variances.size / rows + _TIED_DAMPING * is_tied
    variances += share * np.median(variances) + 1e-5 * variances + 1e-6 * variances.mean() + 1e-20
    return np.asarray(covariance)
