"""The steps of GPTQ in which each row of a small matrix waits for the rows above it.

Both take stacks of matrices. NumPy takes the kernels' steps in their order, and so gives the same bits.
"""

from __future__ import annotations

import numpy as np

from qtool import kernels
from qtool.kernels import launch
from qtool.numerics.arrays import Array, reals

MOST_ROWS = 64  # as in kernels/c/substitution.h


def round_with_feedback(
    wanted: Array, aims: Array, sizes: Array, shares: Array, bounds: tuple[Array, Array]
) -> tuple[Array, Array]:
    """The codes, and what they miss of `wanted`, for at most MOST_ROWS rows.

    Row k rounds its aims, plus shares[k, j] of what each earlier row j missed, to multiples of its `sizes`. `bounds`
    has the lowest and the highest code of each column.
    """
    wanted, sizes, shares, low, high = map(reals, (wanted, sizes, shares, *bounds))
    codes, errors = np.empty_like(wanted), np.array(aims, np.float32, order="C")
    _, steps, width = wanted.shape
    if kernels.enabled() and wanted.size:
        launch.run_each("round_with_feedback", [(wanted, sizes, shares, low, high, codes, errors)], width, steps)
        return codes, errors
    with np.errstate(all="ignore"):
        for step in range(steps):  # until its turn, a row's aims stand in the place of its errors
            codes[:, step] = np.rint(np.fmin(np.fmax(errors[:, step] / sizes[:, step], low), high)) + 0  # never -0.0
            errors[:, step] = wanted[:, step] - codes[:, step] * sizes[:, step]
            errors[:, step + 1 :] += shares[:, step + 1 :, step, None] * errors[:, step, None]
    return codes, errors


def factor_and_invert(matrices: Array) -> tuple[Array, Array]:
    """The lower Cholesky factors of symmetric matrices of at most MOST_ROWS, and their inverses.

    Raises LinAlgError unless each is positive definite.
    """
    if matrices.dtype == np.float64:
        return (lower := np.linalg.cholesky(matrices)), np.linalg.inv(lower)
    size = matrices.shape[1]
    lower, inverse = np.zeros((2, *matrices.shape), np.float32)
    if kernels.enabled():
        launch.run_each("factor_and_invert", [(reals(matrices), lower, inverse)], size, size)
    else:
        # The elimination that turns a matrix into its factor's transpose turns the identity into the factor's inverse.
        rows = matrices.copy()
        with np.errstate(all="ignore"):
            for step in range(size):
                root, solved = np.sqrt(rows[:, step, step, None]), inverse[:, step, : step + 1]
                lower[:, step:, step], solved[:, step] = rows[:, step, step:] / root, 1
                solved /= root
                shares = lower[:, step + 1 :, step, None]
                rows[:, step + 1 :, step + 1 :] -= shares * shares.mT
                inverse[:, step + 1 :, : step + 1] -= shares * solved[:, None]
    if not np.isfinite(inverse).all():
        raise np.linalg.LinAlgError("not positive definite")
    return lower, inverse
