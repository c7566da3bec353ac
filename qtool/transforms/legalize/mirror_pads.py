"""Spells MIRROR_PAD with slices and concatenations, which XNNPACK takes. LiteRT's own kernel moves one value at a time.

The slices count from the ends of each axis, so the model can still be resized.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable
from functools import cache

from qtool.model import Graph, Operator, Tensor
from qtool.operators import required_version
from qtool.transforms.editing import Shape, integers, resized, splice
from qtool.transforms.legalize.steps import MOST_AXES


def mirror_with_slices(graph: Graph, pads: Iterable[Operator], most_joined: int) -> None:
    """In a float or a quantized graph. A padding stays if one side has more rows than a concatenation may join."""
    limits = cache(lambda values: integers(f"mirror_limits_{'_'.join(map(str, values))}", values))
    short = (op for op in pads if op.operand(1).is_constant and 0 < op.operand(1).array().max(initial=0) <= most_joined)
    splice(graph, {op: _spelled(op, limits) for op in short if len(op.operand(0).shape) <= MOST_AXES}.get)


def _spelled(op: Operator, limits: Callable[[Shape], Tensor]) -> list[Operator]:
    steps: list[Operator] = []

    def add(kind: str, inputs: list[Tensor], axis: int, length: int, declared: int, options: dict[str, int]) -> Tensor:
        like = inputs[0]
        shape, signature = resized(like.shape, axis, length), resized(like.declared_shape, axis, declared)
        result = Tensor(f"{op.name}/{len(steps)}", shape, like.dtype, quantization=like.quantization)
        result.shape_signature = signature if -1 in signature else None
        steps.append(step := Operator(kind, [*inputs], [result], options))
        step.version = required_version(step)
        return result

    def row(whole: Tensor, axis: int, index: int) -> Tensor:
        rank = len(whole.shape)
        begin, end = (limits(resized((0,) * rank, axis, at)) for at in (index, index + 1))
        others = (1 << rank) - 1 - (1 << axis)
        masks = {"begin_mask": others, "end_mask": others | (index == -1) << axis}
        return add("STRIDED_SLICE", [whole, begin, end, limits((1,) * rank)], axis, 1, 1, masks)

    def joined(parts: list[Tensor], axis: int) -> list[Tensor]:
        length = sum(part.shape[axis] for part in parts)
        declared = -1 if any(part.declared_shape[axis] < 0 for part in parts) else length
        return [add("CONCATENATION", parts, axis, length, declared, {"axis": axis})] if len(parts) > 1 else parts

    x, first = op.operand(0), 0 if op.options.get("mode") else 1  # SYMMETRIC repeats the edge, and REFLECT does not
    for axis, (before, after) in reversed(list(enumerate(op.operand(1).array().tolist()))):
        head = joined([row(x, axis, first + at) for at in reversed(range(before))], axis)
        tail = joined([row(x, axis, -1 - first - at) for at in range(after)], axis)
        (x,) = joined([*head, x, *tail], axis)
    steps[-1].outputs = op.outputs
    return steps
