"""GPTQ: rounds one column after another, and lets the later ones make up for each error."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.model import Array
from qtool.numerics.substitution import MOST_ROWS, round_with_feedback
from qtool.solvers.hessian import HessianFactor


def gptq(
    weights: Array, factor: HessianFactor, block_size: int, candidates: Callable[[Array], Array], bounds: Array
) -> tuple[Array, Array]:
    """Codes for [groups, outputs, columns], and their scales as [groups, outputs, blocks]. A block may be a whole row.

    A scale that is chosen ahead suits weights which the feedback then moves. So each block is rounded when its turn
    comes, once on each of its `candidates`, and every output keeps the scale that cost least. `candidates` takes the
    block, as [groups, columns, outputs], and returns [groups, tries, outputs]. `bounds` is [2, groups, outputs].
    """
    (order, shares, costs), (count, outputs, columns) = factor, weights.shape
    groups = np.arange(count)[:, None]
    wanted = np.asarray(weights.mT[groups, order], np.float32)
    codes, errors = np.empty((2, *wanted.shape), np.float32)
    scales = np.empty((count, columns // block_size, outputs), np.float32)
    for start in range(0, columns, block_size):
        block = slice(start, start + block_size)
        aims = wanted[:, block] + shares[:, block, :start] @ errors[:, :start] if start else wanted[:, block]
        sizes, within = candidates(aims), shares[:, block, block]
        tries, sizes = sizes.shape[1], sizes.reshape(count, 1, -1)
        own, aims, limits = (np.tile(each, tries) for each in (wanted[:, block], aims, bounds))
        tried, missed = round_in_order(own, aims, sizes, within, limits)
        if tries > 1:
            totals = costs[:, None, block] @ np.square(aims - own + within @ missed)
            best = totals.reshape(count, tries, outputs).argmin(axis=1) * outputs + np.arange(outputs)
            tried, missed, sizes = (each.mT[groups, best].mT for each in (tried, missed, sizes))
        codes[groups, order[:, block]], errors[:, block] = tried, missed
        scales[groups, order[:, start, None] // block_size] = sizes
    return codes.mT, scales.mT


def round_in_order(wanted: Array, aims: Array, sizes: Array, shares: Array, bounds: Array) -> tuple[Array, Array]:
    """As `round_with_feedback`, for any number of rows."""
    codes, errors = np.empty((2, *wanted.shape), np.float32)
    for start in range(0, wanted.shape[1], MOST_ROWS):
        rows = slice(start, start + MOST_ROWS)
        moved = aims[:, rows] + shares[:, rows, :start] @ errors[:, :start] if start else aims[:, rows]
        codes[:, rows], errors[:, rows] = round_with_feedback(
            wanted[:, rows], moved, np.broadcast_to(sizes, moved.shape), shares[:, rows, rows], (bounds[0], bounds[1])
        )
    return codes, errors
