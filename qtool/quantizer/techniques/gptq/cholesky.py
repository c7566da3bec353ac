"""Cholesky's method in blocks, for a stack of matrices, in their own type.

numpy.linalg computes everything in float64, and solves only by LU, which together take five times as long. SciPy has
both, but importing it would add a quarter to the time of a small model.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.model import Array

_BLOCK = 64  # larger blocks spend more in numpy.linalg, and smaller ones make the products less efficient


class Factor(NamedTuple):
    lower: Array
    inverses: list[tuple[slice, Array]]  # of the blocks on its diagonal


def factorize(matrices: Array) -> Factor:
    """Raises LinAlgError unless each is positive definite."""
    lower, inverses = np.zeros_like(matrices), []
    for start in range(0, matrices.shape[1], _BLOCK):
        block, below = slice(start, start + _BLOCK), slice(start + _BLOCK, None)
        panel = matrices[:, start:, block] - lower[:, start:, :start] @ lower[:, block, :start].mT
        lower[:, block, block] = np.linalg.cholesky(panel[:, :_BLOCK])
        inverse = np.linalg.inv(lower[:, block, block])
        lower[:, below, block] = panel[:, _BLOCK:] @ inverse.mT
        inverses.append((block, inverse))
    return Factor(lower, inverses)


def solve(factor: Factor, targets: Array) -> Array:
    lower, result = factor.lower, np.empty_like(targets)
    for block, inverse in factor.inverses:
        result[:, block] = inverse @ (targets[:, block] - lower[:, block, : block.start] @ result[:, : block.start])
    for block, inverse in reversed(factor.inverses):
        result[:, block] = inverse.mT @ (result[:, block] - lower[:, block.stop :, block].mT @ result[:, block.stop :])
    return result
