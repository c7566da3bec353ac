"""Fits a layer's weights to the input that it really gets, and rounds them so that the errors cancel.

Arrays hold one matrix for each group: weights are [groups, outputs, columns].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from qtool.model import Array
from qtool.numerics.substitution import MOST_ROWS, round_with_feedback
from qtool.quantizer.techniques.gptq.cholesky import Factor, factorize, solve
from qtool.quantizer.techniques.gptq.moments import Products
from qtool.workers import map_in_order, threads_for


def _damped(covariance: Array, share: float) -> Array:
    """Adds a share of the mean variance to the diagonal, which pulls the result towards the original weights."""
    damped = covariance.copy()
    diagonal = np.einsum("gii->gi", damped)
    diagonal += share * diagonal.mean(axis=1, keepdims=True) + 1e-20
    return damped


def _factor_despite_noise(damped: Array) -> Factor:
    """An input that never varies leaves only rounding noise as its covariance, which need not be positive definite.

    The lowest eigenvalue tells the size of that noise. Damping of ten times as much drowns it, so such a group keeps
    its weights and is rounded to nearest.
    """
    try:
        return factorize(damped)
    except np.linalg.LinAlgError:
        eigenvalues = np.linalg.eigvalsh(damped)
        floor = np.finfo(damped.dtype).eps * damped.shape[1] * np.abs(eigenvalues).max(axis=1) + 1e-20
        lifts = 10 * np.maximum(floor - eigenvalues[:, 0], 0) + floor
        return factorize(damped + lifts[:, None, None] * np.eye(damped.shape[1], dtype=damped.dtype))


def refit(weights: Array, halves: Sequence[Products], rows: int, threads: int = 1) -> Array:
    """Ridge regression of the error that earlier layers left.

    Each half of the samples finds a correction, and it is applied as far as it also helps on the other half.
    """
    if len(halves) < 2 or not any(half.cross.any() for half in halves):
        return weights
    # A larger ridge corrects less, and overfits less. The noise in a regression grows as its columns over its rows, and
    # each half has half of the rows, which gives 2; cross-validation chose 2.5. The floor covers float32's rounding.
    share = 0.001 + 2.5 * weights.shape[2] / rows

    def correction(half: int) -> tuple[Array, float, float]:
        """With how far it goes along the other half's error, and its size there."""
        own, other = halves[half], halves[1 - half]
        change = solve(_factor_despite_noise(_damped(own.covariance, share)), own.cross)
        return change, float(np.vdot(change, other.cross)), float(np.vdot(change, other.covariance @ change))

    products = halves[0].covariance.size * (weights.shape[1] + weights.shape[2])
    changes, gains, sizes = zip(*map_in_order(correction, (0, 1), threads_for(products, threads)), strict=True)
    gain, size = sum(gains), sum(sizes)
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
    reordered = np.empty_like(damped)
    for matrix, backwards, out in zip(damped, order[:, ::-1], reordered, strict=True):
        matrix.take(backwards, 0).take(backwards, 1, out, mode="clip")
    lower = _factor_despite_noise(reordered).lower
    diagonal = np.einsum("gii->gi", lower).copy()
    lower /= diagonal[:, None, :]
    return Feedback(order, np.ascontiguousarray(lower[:, ::-1, ::-1], np.float32).mT, np.square(diagonal[:, ::-1]))


def round_columns(steps: Array, scales: Array, bounds: tuple[ArrayLike, ArrayLike], feedback: Feedback) -> Array:
    """Rounds `steps`, the weights divided by `scales`, one column after another, as GPTQ does.

    `bounds` limits the result, for each output.
    """
    order, shares, _ = feedback
    groups = np.arange(len(order))[:, None]
    sizes, wanted = (np.broadcast_to(each, steps.shape).mT[groups, order] for each in (scales, steps))
    wanted *= sizes
    low, high = (np.full(steps.shape[:2], bound, np.float32) for bound in bounds)
    codes, errors = np.empty(wanted.shape, np.float32), np.empty(wanted.shape, np.float32)
    for start in range(0, steps.shape[2], MOST_ROWS):
        block = slice(start, start + MOST_ROWS)
        aims = wanted[:, block] + shares[:, block, :start] @ errors[:, :start]
        codes[groups, order[:, block]], errors[:, block] = round_with_feedback(
            wanted[:, block], aims, sizes[:, block], shares[:, block, block], (low, high)
        )
    return codes.mT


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
    weights: Array, scales: Array, stretches: Array, bounds: tuple[int, int], damped: Array, feedback: Feedback
) -> tuple[Array, Array]:
    """Rounds each output with its scale times every stretch, and returns the codes and the stretch that err least.

    A short filter has few weights to make up for each other's errors, so much depends on where its grid falls.
    """
    groups, outputs, columns = weights.shape
    tried = np.tile(weights, (1, len(stretches), 1))
    sizes = (stretches[:, None] * scales[:, None, :]).reshape(groups, -1, 1)
    codes = round_columns(tried / sizes, sizes, bounds, feedback)
    missed = codes * sizes - tried
    errors = np.einsum("goc,goc->go", missed @ damped, missed)
    best = errors.reshape(groups, -1, outputs).argmin(axis=1)
    chosen = np.take_along_axis(codes.reshape(groups, -1, outputs, columns), best[:, None, :, None], axis=1)
    return chosen[:, 0], stretches[best]


def damped_for_rounding(covariance: Array, rows: int) -> Array:
    """GPTQ's published damping of 1%, plus a share for sampling noise. Feedback suffers less from that than a refit."""
    return _damped(covariance, 0.01 + 0.2 * covariance.shape[1] / rows)
