"""PyTorch's adaptive average pooling to a size that does not divide its input's.

It arrives as a GATHER_ND of every window, on six axes, then masks and sums. Here it is one MEAN for each row of
windows, and then one for each column.
"""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from qtool.model import Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import has_fixed_shape, resized
from qtool.transforms.legalize.steps import Steps, around
from qtool.transforms.patterns.matcher import Context, Part, Pattern, Spelling


def window_values(op: Operator) -> int:
    """Those that it gathers, if its indices have two axes for each indexed one: which window, and where in it."""
    shape = op.operand(1).shape if op.kind == "GATHER_ND" else ()
    return max(op.outputs[0].size, math.prod(shape)) if shape and len(shape) == 2 * shape[-1] + 1 else 0


def _gathers_windows(op: Operator) -> bool:
    return bool(window_values(op)) and op.operand(1).is_constant


def _belongs(op: Operator) -> bool:
    is_known = op.kind in ("GATHER_ND", "SELECT", "SELECT_V2", "MEAN", "SUM", "DIV")
    is_known |= has_trait(op, Trait.REORDERS | Trait.CUTS | Trait.ARITHMETIC) and op.activation == "NONE"
    return is_known and all(map(has_fixed_shape, op.operands + op.outputs))


def _windows(size: int, count: int) -> list[range]:
    return [range(index * size // count, math.ceil((index + 1) * size / count)) for index in range(count)]


def _spellings(part: Part, context: Context) -> Iterator[Spelling]:
    x, result, gather = part.source, part.result, part.operators[0]
    counts = gather.operand(1).shape[:-1:2] if _gathers_windows(gather) else ()
    channels = math.prod(x.shape[len(counts) :])
    if not counts or result.size != math.prod(counts) * channels or len(part.operators) == 1:
        return
    means = np.random.default_rng(0).normal(size=x.shape).astype(np.float32)
    if not (found := context.run(part.operators, means)):
        return
    for axis, count in enumerate(counts):
        means = np.stack([means.take(window, axis).mean(axis) for window in _windows(x.shape[axis], count)], axis)
    by_window = means.reshape(-1, channels)
    for order in ((0, 1), (1, 0)):
        if np.allclose(found[result].ravel(), by_window.transpose(order).ravel(), atol=1e-5):
            steps = Steps(part.operators[-1], context.stats)
            pooled = steps.reshape(_pooled(steps, x, counts), by_window.shape)
            yield Spelling(steps.finish(pooled if order == (0, 1) else steps.transpose(pooled, order)))


def _pooled(steps: Steps, x: Tensor, counts: tuple[int, ...]) -> Tensor:
    shape = x.shape
    changes = [(axis, count) for axis, count in enumerate(counts) if count != shape[axis]]
    for axis, count in changes:
        like = steps.op.outputs[0] if axis == changes[-1][0] else x
        before, size, after = around(shape, axis)
        lines = steps.reshape(x, (1, before, size, after))
        means = [steps.reduce("MEAN", steps.cut(lines, {2: window}), [2], like) for window in _windows(size, count)]
        x, shape = steps.join(means, 2, like), resized(shape, axis, count)
    return x


ADAPTIVE_POOL = Pattern(_gathers_windows, _belongs, _spellings)
