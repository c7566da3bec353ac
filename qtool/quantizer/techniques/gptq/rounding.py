"""Fits a layer's weights to the input that it really gets, and rounds them so that the errors cancel.

Arrays hold one matrix for each group: weights are [groups, outputs, columns].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qtool.model import Array
from qtool.quantizer.techniques.gptq.moments import Products
from qtool.workers import map_in_order

_BLOCK = 64


def _damped(covariance: Array, share: float) -> Array:
    """Adds a share of the mean variance to the diagonal, which pulls the result towards the original weights."""
    damped = covariance.copy()
    diagonal = np.einsum("gii->gi", damped)
    diagonal += share * diagonal.mean(axis=1, keepdims=True) + 1e-20
    return damped


def _despite_noise(decompose: Callable[[Array], Array], damped: Array) -> Array:
    """An input that never varies leaves only rounding noise as its covariance, which need not be positive definite.

    The lowest eigenvalue tells the size of that noise. Damping of ten times as much drowns it, so such a group keeps
    its weights and is rounded to nearest.
    """
    try:
        return decompose(damped)
    except np.linalg.LinAlgError:
        eigenvalues = np.linalg.eigvalsh(damped)
        floor = np.finfo(damped.dtype).eps * damped.shape[1] * np.abs(eigenvalues).max(axis=1) + 1e-20
        lifts = 10 * np.maximum(floor - eigenvalues[:, 0], 0) + floor
        return decompose(damped + lifts[:, None, None] * np.eye(damped.shape[1]))


def refit(weights: Array, halves: Sequence[Products], rows: int, threads: int = 1) -> Array:
    """Ridge regression of the error that earlier layers left.

    Each half of the samples finds a correction, and it is applied as far as it also helps on the other half.
    """
    if len(halves) < 2:
        return weights
    # A larger ridge corrects less, and overfits less. The noise in a regression grows as its columns over its rows, and
    # each half has half of the rows, which gives 2; cross-validation chose 2.5. The floor covers float32's rounding.
    share = 0.001 + 2.5 * weights.shape[2] / rows

    def correction(half: Products) -> Array:
        return _despite_noise(lambda damped: np.linalg.solve(damped, half.cross), _damped(half.covariance, share))

    changes = map_in_order(correction, halves, threads)
    pairs = list(zip(changes, halves[::-1], strict=True))
    gain = sum(np.vdot(change, other.cross) for change, other in pairs)
    size = sum(map_in_order(lambda pair: np.vdot(pair[0], pair[1].covariance @ pair[0]), pairs, threads))
    trust = min(max(gain / size, 0), 1) if size > 0 else 0
    # The mean of two corrections has half the noise of one.
    return np.asarray(weights + trust / (1 + trust) * (changes[0] + changes[1]).swapaxes(1, 2), np.float32)


class Feedback(NamedTuple):
    """How each column makes up for the errors of those that were rounded before it.

    With covariance = U U^T for an upper triangular U, the output's error is |(w - rounded) U|^2, whose k-th term
    involves only columns up to k. The last two fields are in the order of rounding.
    """

    order: Array  # [groups, columns]
    shares: Array  # [groups, columns, earlier columns]
    costs: Array  # [groups, columns]: what a squared error in a column costs, once the later ones have made up for it


def feedback_for(damped: Array, block_size: int = 0) -> Feedback:
    """Columns with the most variance go first. With a `block_size`, the columns of each block stay together."""
    variances = np.einsum("gii->gi", damped)
    blocks = variances.reshape(len(damped), -1, block_size or 1)
    ranks = np.argsort(np.argsort(-blocks.sum(axis=2), axis=1, kind="stable"), axis=1)
    order = np.lexsort((-variances, np.repeat(ranks, block_size or 1, axis=1)))
    groups, backwards = np.arange(len(order))[:, None], order[:, ::-1]
    reordered = damped[groups[:, None], backwards[:, :, None], backwards[:, None, :]]
    upper = _despite_noise(np.linalg.cholesky, reordered)[:, ::-1, ::-1]
    diagonal = np.einsum("gii->gi", upper)
    shares = (upper / diagonal[:, None, :]).swapaxes(1, 2).astype(np.float32, order="C")
    return Feedback(order, shares, np.square(diagonal))


def round_with_feedback(
    steps: Array, scales: Array, bounds: tuple[ArrayLike, ArrayLike], covariance: Array, rows: int
) -> Array:
    """Rounds `steps`, the weights divided by `scales`, one column after another, as GPTQ does.

    `bounds` limits the result, for each output.
    """
    return round_columns(steps, scales, bounds, feedback_for(_for_rounding(covariance, rows)))


def round_columns(steps: Array, scales: Array, bounds: tuple[ArrayLike, ArrayLike], feedback: Feedback) -> Array:
    """As `round_with_feedback`, for callers that round many slabs of rows on one covariance."""
    columns, (order, shares, _) = steps.shape[2], feedback
    groups = np.arange(len(order))[:, None]
    wanted = steps.swapaxes(1, 2)[groups, order]
    sizes = np.broadcast_to(scales, steps.shape).swapaxes(1, 2)[groups, order]
    codes, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, columns, _BLOCK):
        earlier = shares[:, start : start + _BLOCK, :start] @ errors[:, :start]
        for column in range(start, min(start + _BLOCK, columns)):
            recent = shares[:, column, None, start:column] @ errors[:, start:column]
            aim = wanted[:, column] + (earlier[:, column - start] + recent[:, 0]) / sizes[:, column]
            codes[:, column] = np.minimum(np.maximum(np.rint(aim), bounds[0]), bounds[1])
            errors[:, column] = (wanted[:, column] - codes[:, column]) * sizes[:, column]
    restored = np.empty_like(codes)
    restored[groups, order] = codes
    return restored.swapaxes(1, 2)


def round_blocks(
    weights: Array, block_size: int, candidates: Callable[[Array], Array], bounds: tuple[int, int], feedback: Feedback
) -> tuple[Array, Array]:
    """Codes and block scales for one matrix, [outputs, columns], from a `feedback` that keeps its blocks together.

    A scale that is chosen ahead suits weights which the feedback then moves. So each block is rounded when its turn
    comes, once on each of its `candidates`, and every output keeps the scale that cost least. `candidates` takes the
    block, as [block_size, outputs], and returns [tries, outputs].
    """
    order, shares, costs = (part[0] for part in feedback)
    wanted = np.ascontiguousarray(weights.T[order], np.float32)
    codes, errors, outputs = np.empty_like(wanted), np.empty_like(wanted), np.arange(len(weights))
    scales = np.empty((len(weights), len(order) // block_size), np.float32)
    for start in range(0, len(order), block_size):
        block = slice(start, start + block_size)
        aims = wanted[block] + shares[block, :start] @ errors[:start]
        sizes = candidates(aims)
        tried, missed = np.empty((2, block_size, *sizes.shape), np.float32)
        total = np.zeros_like(sizes)
        for column, cost in enumerate(costs[block].astype(np.float32)):
            recent = shares[start + column, start : start + column] @ missed[:column].reshape(column, sizes.size)
            aim = recent.reshape(sizes.shape) + aims[column]
            rounded = np.rint(aim / sizes).clip(*bounds, out=tried[column]) * sizes
            np.subtract(wanted[start + column], rounded, out=missed[column])
            total += cost * np.square(aim - rounded)
        best = total.argmin(axis=0)
        codes[order[block]], errors[block] = tried[:, best, outputs], missed[:, best, outputs]
        scales[:, order[start] // block_size] = sizes[best, outputs]
    return codes.T, scales


def round_on_best_scales(
    weights: Array, scales: Array, stretches: Array, bounds: tuple[int, int], covariance: Array, rows: int
) -> tuple[Array, Array]:
    """Rounds each output with its scale times every stretch, and returns the codes and the stretch that err least.

    A short filter has few weights to make up for each other's errors, so much depends on where its grid falls.
    """
    groups, outputs, columns = weights.shape
    tried = np.tile(weights, (1, len(stretches), 1))
    sizes = (stretches[:, None] * scales[:, None, :]).reshape(groups, -1, 1)
    codes = round_with_feedback(tried / sizes, sizes, bounds, covariance, rows)
    missed = codes * sizes - tried
    errors = np.einsum("goc,goc->go", missed @ _for_rounding(covariance, rows).astype(np.float32), missed)
    best = errors.reshape(groups, -1, outputs).argmin(axis=1)
    chosen = np.take_along_axis(codes.reshape(groups, -1, outputs, columns), best[:, None, :, None], axis=1)
    return chosen[:, 0], stretches[best]


def _for_rounding(covariance: Array, rows: int) -> Array:
    """GPTQ's published damping of 1%, plus a share for sampling noise. Feedback suffers less from that than a refit."""
    return _damped(covariance, 0.01 + 0.2 * covariance.shape[1] / rows)
