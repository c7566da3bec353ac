"""x / |x|, as PyTorch's F.normalize and Keras's UnitNormalization arrive."""

from __future__ import annotations

import math
from collections.abc import Iterator

import numpy as np

from qtool.model import Operator
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import has_fixed_shape, reduced_axes
from qtool.transforms.legalize.arithmetic import reciprocal_root
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.patterns.formulas import is_pointwise
from qtool.transforms.patterns.matcher import Context, Part, Pattern, Spelling


def _squares(op: Operator) -> bool:
    return op.kind in ("ABS", "SQUARE", "POW") or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])


def _belongs(op: Operator) -> bool:
    is_known = op.kind in ("SUM", "SQRT", "RSQRT", "DIV", "BROADCAST_TO", "TILE") or is_pointwise(op)
    return (is_known or has_trait(op, Trait.RESHAPES | Trait.ARITHMETIC)) and has_fixed_shape(op.outputs[0])


def _spellings(part: Part, context: Context) -> Iterator[Spelling]:
    x, sums = part.source, [op for op in part.operators if op.kind == "SUM"]
    if not context.wants_integers or len(sums) != 1 or not x.shape == part.result.shape == sums[0].operand(0).shape:
        return
    extremes, (low, high) = context.stats.range_of(x), context.stats.range_of(sums[0].outputs[0]) or (0.0, 0.0)
    if not (extremes and x.shape and 0 < high < math.inf):
        return
    axes = tuple(reduced_axes(sums[0]))
    count = math.prod(x.shape[axis] for axis in axes)
    # At the shortest length that integers could tell from zero, an epsilon that matters shows.
    values = np.random.default_rng(0).normal(size=x.shape) * math.sqrt(max(low, high / 2**16) / count)
    found, squares = context.run(part.operators, values.astype(np.float32)), np.square(values).sum(axes, keepdims=True)
    wanted = {sums[0].outputs[0]: squares, part.result: values / np.sqrt(squares)}
    if not found or not all(np.allclose(found[t].ravel(), wanted[t].ravel(), rtol=1e-3, atol=0) for t in wanted):
        return

    steps = Steps(part.operators[-1], context.stats)
    squared = steps.add("MUL", [x, x], x.shape, (0.0, max(map(abs, extremes)) ** 2))
    total = steps.reduce("SUM", squared, axes, (low, high))
    scaled = steps.add("MUL", [x, reciprocal_root(steps, total)], x.shape, part.result)
    product = Spelling(steps.finish(scaled))
    whole = [Spelling([Operator("L2_NORMALIZATION", [x], [part.result])])] if axes == (len(x.shape) - 1,) else []
    # The operator rounds each value to 1/128, which errs by sqrt(count) / 128 in all. The product rounds the sum to
    # 1/255 of the largest, which puts the shortest vector off by high / low / 510.
    yield from [product, *whole] if high < 4 * math.sqrt(count) * low else [*whole, product]


UNIT_LENGTH = Pattern(_squares, _belongs, _spellings)
