"""Finds the grid that float weights already lie on, as after quantization-aware training, GPTQ or dequantizing."""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.model.dtypes import code_range
from qtool.solvers.scales import MIN_SCALE, weight_bounds

_FEWEST_WEIGHTS = 8  # to a scale; fewer may fit one of the grids by chance
_GLIMPSED_ROWS, _GLIMPSED_COLUMNS = 4, 32
_MOST_STEPS_OFF = 0.15  # beyond this, the rounding of a checkpoint hides its grid


def may_lie_on_grid(rows: Array, dtype: str) -> bool:
    """From a glimpse, so that ordinary weights cost next to nothing."""
    rows = rows[:: -(-len(rows) // _GLIMPSED_ROWS)]
    if rows.shape[1] < _FEWEST_WEIGHTS or not np.isfinite(rows).all():
        return False
    reaches = np.arange(1, 1 - code_range(dtype)[0], dtype=np.float32)[:, None, None]
    steps = rows[:, :_GLIMPSED_COLUMNS] / _extremes(rows)[:, None] * reaches
    return bool(_are_whole(steps, reaches, _precision(rows)).any(axis=0).all())


def grid_scales(rows: Array, dtype: str) -> Array | None:
    """For each row, the finest scale of which all its values are codes. None unless every row has one.

    A row's extreme is some code, though not always the last, so each is tried in turn.
    """
    if not np.isfinite(rows).all():
        return None
    extremes, precision = _extremes(rows), _precision(rows)
    # Training may use int8's lowest code, which kernels do not take. Such a weight is clipped by one step.
    lowest, highest = code_range(dtype)[0], weight_bounds(dtype)[1]
    scales, todo = np.full(len(rows), MIN_SCALE, np.float32), np.flatnonzero(rows.any(axis=1))
    for reach in (*range(highest, highest // 2, -1), -lowest):  # a coarser grid is part of one of these
        sizes = extremes[todo, None] / np.float32(reach)
        likely = np.flatnonzero(_are_whole(rows[todo, :_GLIMPSED_COLUMNS] / sizes, reach, precision))
        steps = rows[todo[likely]] / sizes[likely]
        fits = _are_whole(steps, reach, precision) & (steps.max(axis=1) < highest + 0.5)
        scales[todo[likely[fits]]] = sizes[likely[fits], 0]
        if not (todo := np.delete(todo, likely[fits])).size:
            return scales
    return None


def _extremes(rows: Array) -> Array:
    return np.asarray(np.maximum(np.abs(rows).max(axis=1), np.finfo(np.float32).tiny))


def _precision(rows: Array) -> float:
    """The relative error of a value beside its row's extreme. Checkpoints are often kept in bfloat16 or float16."""
    bits = int(np.bitwise_or.reduce(rows.view(np.uint32), axis=None))
    return 2.0**-7 if not bits & 0xFFFF else 2.0**-10 if not bits & 0x1FFF else 2.0**-20


def _are_whole(steps: Array, reach: Array | int, precision: float) -> Array:
    return np.asarray((np.abs(steps - np.rint(steps)) <= np.minimum(reach * precision, _MOST_STEPS_OFF)).all(axis=-1))
