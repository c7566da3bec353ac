"""Fits a layer's weights to the input that it really gets, and rounds them so that the errors cancel.

Arrays hold one matrix for each group: weights are [groups, outputs, columns].
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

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


def round_with_feedback(
    steps: Array, scales: Array, bounds: tuple[ArrayLike, ArrayLike], covariance: Array, rows: int
) -> Array:
    """Rounds `steps`, the weights divided by `scales`, one column after another, as GPTQ does.

    Columns with the most variance go first, and each column makes up for the errors of those before it.
    With covariance = U U^T for an upper triangular U, the output's error is |(w - rounded) U|^2, whose k-th term
    involves only columns up to k. `bounds` limits the result, for each output.
    """
    columns = steps.shape[2]
    damped = _for_rounding(covariance, rows)
    order = np.argsort(-np.einsum("gii->gi", damped), axis=1, kind="stable")
    groups, backwards = np.arange(len(order))[:, None], order[:, ::-1]
    reordered = damped[groups[:, None], backwards[:, :, None], backwards[:, None, :]]
    upper = _despite_noise(np.linalg.cholesky, reordered)[:, ::-1, ::-1]
    feedback = (upper / np.einsum("gii->gi", upper)[:, None, :]).swapaxes(1, 2).astype(np.float32, order="C")
    wanted = steps.swapaxes(1, 2)[groups, order]
    sizes = np.broadcast_to(scales, steps.shape).swapaxes(1, 2)[groups, order]
    codes, errors = np.empty_like(wanted), np.empty_like(wanted)
    for start in range(0, columns, _BLOCK):
        earlier = feedback[:, start : start + _BLOCK, :start] @ errors[:, :start]
        for column in range(start, min(start + _BLOCK, columns)):
            recent = feedback[:, column, None, start:column] @ errors[:, start:column]
            aim = wanted[:, column] + (earlier[:, column - start] + recent[:, 0]) / sizes[:, column]
            codes[:, column] = np.minimum(np.maximum(np.rint(aim), bounds[0]), bounds[1])
            errors[:, column] = (wanted[:, column] - codes[:, column]) * sizes[:, column]
    restored = np.empty_like(codes)
    restored[groups, order] = codes
    return restored.swapaxes(1, 2)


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
