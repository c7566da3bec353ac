"""The Hessian of a layer's squared error, which is the covariance of its input. There is one for each group."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from qtool.model import Array
from qtool.solvers.cholesky import Factor, factorize, substitute
from qtool.workers import map_in_order, threads_for

# Of the median variance: a floor, and a share for sampling noise that grows as the columns over the rows. On held-back
# text 1.5 erred least, with 0.6 and 3 within 2%. Vision and audio models do alike from 0.3 to 1.5.
_DAMPING, _NOISE_DAMPING = 0.005, 1.5
# The same for a refit. Each half has half of the rows, which gives 2; cross-validation chose 2.5.
_RIDGE, _NOISE_RIDGE = 0.001, 2.5
_TIED_DAMPING = 0.5  # more favours the lookup, and less the layer
_DEAD = 1e-4  # of the mean variance


class Share(NamedTuple):
    """Of some of the samples. X is the layer's input, and E what the float weights then miss of the wanted results."""

    covariance: Array  # of X: [groups, columns, columns]
    cross: Array  # of X and E: [groups, columns, outputs]; zero where it was not worth finding


class HessianFactor(NamedTuple):
    """How each column makes up for the errors of those that were rounded before it.

    With Hessian = U U^T for an upper triangular U, the output's error is |(w - rounded) U|^2, whose k-th term
    involves only columns up to k. `shares` and `costs` are in the order of rounding.
    """

    order: Array  # [groups, columns]
    shares: Array  # [groups, columns, earlier columns]
    costs: Array  # [groups, columns]: what a squared error in a column costs, once the later ones have made up for it

    @property
    def column_costs(self) -> Array:
        """In the order of the weights."""
        return np.take_along_axis(self.costs, np.argsort(self.order), axis=1)


@dataclass(eq=False)
class Hessian:
    rows: int  # that it was measured on
    halves: Sequence[Share]  # of the even and the odd samples; they add up to the whole
    is_tied: bool = False  # a lookup reads the weights too, and needs each of them close to its own value
    anchor: Array | None = None  # [groups, columns]: an input whose result counts as much as all the samples' together
    _factors: dict[int, HessianFactor] = field(default_factory=dict, init=False)

    @property
    def variances(self) -> Array:
        return np.asarray(sum(np.einsum("gii->gi", half.covariance) for half in self.halves))

    def factor(self, block_size: int = 0) -> HessianFactor:
        """Of the damped Hessian. Columns with the most variance go first, and those of each block stay together."""
        if block_size not in self._factors:
            self._factors[block_size] = _in_order(self.damped(), block_size or 1)
        return self._factors[block_size]

    def damped(self) -> Array:
        variances, whole = self.variances, np.asarray(sum(half.covariance for half in self.halves))
        share = _DAMPING + _NOISE_DAMPING * variances.shape[1] / self.rows + _TIED_DAMPING * self.is_tied
        if self.anchor is not None:
            whole += self.anchor[:, :, None] * self.anchor[:, None]
        # The second term drowns the rounding of float32's sums, in channels that are far above the median.
        return _damp(whole, share * _median(variances) + 1e-5 * np.einsum("gii->gi", whole))


def refit(weights: Array, hessian: Hessian, threads: int = 1) -> Array:
    """Weights, [groups, outputs, columns], that take away the error of earlier layers, by ridge regression.

    Each half of the samples finds a correction, and it is applied as far as it also helps on the other half.
    """
    halves, variances = hessian.halves, hessian.variances
    if len(halves) < 2 or not any(half.cross.any() for half in halves):
        return weights
    # Each channel has a ridge of its own size, since one that suits a huge channel would freeze the rest.
    sizes = np.maximum(variances, _median(variances))
    share = _RIDGE + _NOISE_RIDGE * weights.shape[2] / hessian.rows
    ridge = share * sizes * (variances / sizes).mean(axis=1, keepdims=True) / 2

    def correction(half: int) -> tuple[Array, float, float]:
        """With how far it goes along the other half's error, and its size there."""
        own, other = halves[half], halves[1 - half]
        change = substitute(_factor_despite_noise(_damp(own.covariance.copy(), ridge)), own.cross)
        return change, float(np.vdot(change, other.cross)), float(np.vdot(change, other.covariance @ change))

    macs = halves[0].covariance.size * (weights.shape[1] + weights.shape[2])
    changes, gains, squares = zip(*map_in_order(correction, (0, 1), threads_for(macs, threads)), strict=True)
    trust = min(max(sum(gains) / sum(squares), 0), 1) if sum(squares) > 0 else 0
    # Where a few large events fill one half, the other is no check on it. The halves' variances then differ.
    even, odd = (np.einsum("gii->gi", half.covariance).astype(np.float64) for half in halves)
    trust *= max(4 * np.vdot(even, odd) / (np.vdot(even + odd, even + odd) + 1e-300), 0)
    # The mean of two corrections has half the noise of one.
    return np.asarray(weights + trust / (1 + trust) * (changes[0] + changes[1]).mT, np.float32)


def _median(variances: Array) -> Array:
    """[groups, 1], of the columns that are not dead. The mean would be that of a few huge channels."""
    dead = (variances < _DEAD * variances.mean(axis=1, keepdims=True)).sum(axis=1, keepdims=True)
    return np.take_along_axis(np.sort(variances), (dead + variances.shape[1] - 1) // 2, axis=1).clip(min=1e-20)


def _damp(covariance: Array, damping: Array) -> Array:
    """Adds to the diagonal in place, which pulls the result towards the original weights."""
    np.einsum("gii->gi", covariance)[...] += damping + 1e-20
    return covariance


def _in_order(damped: Array, block_size: int) -> HessianFactor:
    variances = np.einsum("gii->gi", damped)
    blocks = variances.reshape(len(damped), -1, block_size)
    ranks = np.argsort(np.argsort(-blocks.sum(axis=2), axis=1, kind="stable"), axis=1)
    order = np.lexsort((-variances, np.repeat(ranks, block_size, axis=1)))
    for matrix, backwards in zip(damped, order[:, ::-1], strict=True):
        matrix.take(backwards, 0).take(backwards, 1, matrix, mode="clip")
    lower = _factor_despite_noise(damped).lower
    diagonal = np.einsum("gii->gi", lower).copy()
    lower /= diagonal[:, None, :]
    shares = np.ascontiguousarray(lower[:, ::-1, ::-1], np.float32).mT
    return HessianFactor(order, shares, np.square(diagonal[:, ::-1], dtype=np.float32))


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
