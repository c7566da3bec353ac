"""Learned rounding, by coordinate descent on a layer's error.

GPTQ never goes back, so its last columns have nothing left to make up for them. Here each code, and then each scale,
moves to where it errs least while all the others stay. No step can raise the error.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.model import Array

_COLUMNS_AT_ONCE = 32


def descend(
    weights: Array,
    codes: Array,
    scales: Array,
    bounds: tuple[int, int],
    covariance: Array,
    storable: Callable[[Array], Array],
    passes: int,
) -> tuple[Array, Array]:
    """Better codes, [outputs, columns], and scales, [outputs, blocks]. `storable` rounds scales as the file will."""
    codes, scales, length = np.array(codes.T, np.float32, order="C"), scales.T.copy(), weights.shape[1] // len(scales.T)
    errors = np.ascontiguousarray(codes * np.repeat(scales, length, axis=0) - weights.T, np.float32)
    for _ in range(passes):
        for number, scale in enumerate(scales):
            block = slice(number * length, (number + 1) * length)
            _move_scale(codes[block], scale, errors, covariance, block, storable)
            for start in range(block.start, block.stop, _COLUMNS_AT_ONCE):
                part = slice(start, min(start + _COLUMNS_AT_ONCE, block.stop))
                _move_codes(codes[part], scale, errors, covariance, part, bounds)
    return codes.T, scales.T


def _move_codes(
    codes: Array, scale: Array, errors: Array, covariance: Array, part: slice, bounds: tuple[int, int]
) -> None:
    slopes, within, moves = covariance[part] @ errors, covariance[part, part], np.zeros_like(codes)
    for column, code in enumerate(codes):
        slope = slopes[column] + within[column, :column] @ moves[:column]
        better = np.rint(code - slope / (within[column, column] * scale)).clip(*bounds)
        moves[column], code[...] = (better - code) * scale, better
    errors[part] += moves


def _move_scale(
    codes: Array, scale: Array, errors: Array, covariance: Array, block: slice, storable: Callable[[Array], Array]
) -> None:
    slope = np.einsum("co,co->o", codes, covariance[block] @ errors)
    curvature = np.einsum("co,co->o", codes, covariance[block, block] @ codes)
    step = np.divide(slope, curvature, out=np.zeros_like(slope), where=curvature > 0)
    better = storable(np.clip(scale - step, scale / 2, scale * 2))  # a scale must stay positive
    errors[block] += codes * (better - scale)
    scale[...] = better
