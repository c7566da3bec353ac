"""Cholesky's method in blocks, for a stack of matrices, in their own type.

numpy.linalg computes everything in float64, and solves only by LU, which together take five times as long. SciPy has
both, but importing it would add a quarter to the time of a small model.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.model import Array
from qtool.numerics.substitution import MOST_ROWS, factor_and_invert


class Factor(NamedTuple):
    lower: Array
    inverses: list[tuple[slice, Array]]  # of the blocks on its diagonal


def factorize(matrices: Array) -> Factor:
    """Raises LinAlgError unless each is positive definite."""
    lower, inverses = np.zeros(matrices.shape, matrices.dtype), []
    for start in range(0, matrices.shape[1], MOST_ROWS):
        block, below = slice(start, start + MOST_ROWS), slice(start + MOST_ROWS, None)
        panel = matrices[:, start:, block] - lower[:, start:, :start] @ lower[:, block, :start].mT
        lower[:, block, block], inverse = factor_and_invert(panel[:, :MOST_ROWS])
        lower[:, below, block] = panel[:, MOST_ROWS:] @ inverse.mT
        inverses.append((block, inverse))
    return Factor(lower, inverses)


def substitute(factor: Factor, targets: Array) -> Array:
    """The matrices' inverses times `targets`."""
    lower, result = factor.lower, np.empty_like(targets)
    for block, inverse in factor.inverses:
        result[:, block] = inverse @ (targets[:, block] - lower[:, block, : block.start] @ result[:, : block.start])
    for block, inverse in reversed(factor.inverses):
        result[:, block] = inverse.mT @ (result[:, block] - lower[:, block.stop :, block].mT @ result[:, block.stop :])
    return result
