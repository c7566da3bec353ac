"""Finds the concatenations that put unlike quantities side by side, such as pixels and scores, and delays them.

What only moves the joined values can move each part by itself, on a scale of its own. The concatenation then comes
last, or falls away where the parts are cut out again.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Mapping, Sequence, Set
from typing import NamedTuple

import numpy as np

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Range, Trait, has_trait, record_of
from qtool.transforms.channels import layouts
from qtool.transforms.editing import has_fixed_shape, integers, replace_operators, reshape, resized
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import hull, keeps_values, useful_ranges

# From this ratio of ranges on, the smaller part would be left with 5 of 8 bits, or with 8 of 16.
_UNLIKE, _UNLIKE_IN_INT16 = 8, 128


def head_of(graph: Graph) -> list[Operator]:
    """The operators that no layer comes after."""
    feeding: set[Tensor] = set()
    head = []
    for op in reversed(graph.operators):
        if record_of(op).weight_positions or op.subgraphs or feeding.intersection(op.outputs):
            feeding.update(op.operands)
        else:
            head.append(op)
    return head[::-1]


def unlike_joins(graph: Graph, stats: Statistics, mode: str, by_kind: bool = False) -> list[Operator]:
    """Those of the head in which a part is dwarfed. With `by_kind`, also scores or classes beside other values."""
    joins = [op for op in head_of(graph) if has_trait(op, Trait.JOINS) and op.outputs[0].dtype == "float32"]
    if not joins:
        return []
    ranges, producers = useful_ranges(graph, stats, lambda _: mode), graph.producers()
    ratio = _UNLIKE_IN_INT16 if mode == "int16" else _UNLIKE

    def span(tensor: Tensor) -> float:
        low, high = hull(ranges.get(tensor, (0.0, 0.0)), (0.0, 0.0))
        # A score that calibration never saw fire is no smaller a quantity for that.
        return max(high - low, float(_kind_of(tensor, producers) == "score"))

    def is_unlike(op: Operator) -> bool:
        parts = [tensor for tensor in op.operands if not tensor.is_constant]
        is_mixed = by_kind and len({_kind_of(part, producers) for part in parts}) > 1
        return is_mixed or any(0 < ratio * span(part) < span(op.outputs[0]) < math.inf for part in parts)

    return list(filter(is_unlike, joins))


def _kind_of(tensor: Tensor, producers: Mapping[Tensor, Operator]) -> str:
    while (op := producers.get(tensor)) and keeps_values(op):
        tensor = layouts.source_of(op)
    return "score" if op and record_of(op).bounded else "class" if op and op.kind == "CAST" else "number"


class _Joined(NamedTuple):
    axis: int
    parts: list[Tensor]

    @property
    def widths(self) -> list[int]:
        return [part.shape[self.axis] for part in self.parts]


def delay_joins(graph: Graph, joins: Sequence[Operator], stats: Statistics, keep: Set[Tensor]) -> set[Tensor]:
    """The tensors in `keep` stay. Returns the results of these joins, and of those that have taken their places."""
    if not joins:
        return set()
    delay = _Delay(graph, stats)
    replacements = {op: steps for op in graph.operators if (steps := delay.replacement(op, op in joins, keep))}
    replace_operators(graph, replacements)
    return delay.results


class _Delay:
    """Each operator that it replaces keeps its outputs, which a concatenation of the moved parts now writes."""

    def __init__(self, graph: Graph, stats: Statistics) -> None:
        self._stats, self._producers = stats, graph.producers()
        self._readers, self._outputs = graph.consumers(), graph.outputs
        self._joined: dict[Tensor, _Joined] = {}
        self._steps: list[Operator] = []
        self.results: set[Tensor] = set()

    def replacement(self, op: Operator, is_unlike: bool, keep: Set[Tensor]) -> list[Operator]:
        self._steps = []
        if op.kind == "SHAPE" and (joined := self._joined.get(op.operand(0))):
            return [] if self._needs_length(op.outputs[0], joined.axis) else [op.replace(inputs=[joined.parts[0]])]
        if has_trait(op, Trait.JOINS):
            found = [self._through_join(op, is_unlike)]
        elif keeps_values(op) and (joined := self._joined.get(layouts.source_of(op))):
            found = self._through_cut(op, joined) or [self._through_move(op, joined)]
        else:
            return []
        if not all(found):
            return []
        for result, (axis, parts) in zip(op.outputs, filter(None, found), strict=True):
            if len(parts) == 1:
                self._steps.append(reshape(parts[0], result))
                continue
            self._steps.append(Operator("CONCATENATION", [*parts], [result], {"axis": axis}))
            self.results.add(result)
            if result not in keep:
                self._joined[result] = _Joined(axis, parts)
        return self._steps

    def _needs_length(self, shape: Tensor, axis: int) -> bool:
        """Whether anything reads that entry of a computed shape."""
        for op in self._readers[shape]:
            is_cut = has_trait(op, Trait.CUTS) and layouts.moves_values(op)
            picked = layouts.moved(op, np.arange(shape.size)) if is_cut else None
            if not picked or axis in picked[0]:
                return True
        return shape in self._outputs

    def _through_join(self, op: Operator, is_unlike: bool) -> _Joined | None:
        result, inner = op.outputs[0], [self._joined.get(tensor) for tensor in op.operands]
        if op.activation != "NONE" or not result.shape:
            return None
        axis, first = op.options.get("axis", 0) % len(result.shape), inner[0]
        if op.kind == "PACK":
            if not (is_unlike and has_fixed_shape(result)):
                return None
            columns = [self._part(result, at, axis, 1, [tensor]) for at, tensor in enumerate(op.operands)]
            self._steps += map(reshape, op.operands, columns)
            return _Joined(axis, columns)
        if first and first.axis != axis and all(j and (j.axis, j.widths) == (first.axis, first.widths) for j in inner):
            parts = []  # as the levels of a detector, each of which has the same columns
            for at, sources in enumerate(zip(*(each.parts for each in inner if each), strict=True)):
                parts.append(self._part(result, at, first.axis, first.widths[at], sources))
                self._steps.append(op.replace(inputs=list(sources), outputs=parts[-1:]))
            return _Joined(first.axis, parts)
        nested = [j.parts if j and j.axis == axis else [t] for t, j in zip(op.operands, inner, strict=True)]
        parts = list(itertools.chain(*nested))
        has_widths = all(len(t.shape) == len(result.shape) and t.declared_shape[axis] > 0 for t in parts)
        return _Joined(axis, parts) if has_widths and (is_unlike or len(parts) > len(nested)) else None

    def _through_cut(self, op: Operator, joined: _Joined) -> list[_Joined | None]:
        """Slices along the joined axis alone. Empty for any other operator."""
        source, axis = layouts.source_of(op), joined.axis
        if not (op.kind in ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V") and layouts.moves_values(op)):
            return []
        ends = list(itertools.accumulate(joined.widths))
        windows = layouts.moved(op, layouts.along(np.arange(ends[-1]), axis, len(source.shape))) or []
        found: list[_Joined | None] = []
        for result, window in zip(op.outputs, windows, strict=False):
            fits = has_fixed_shape(source) and result.shape == resized(source.shape, axis, window.size)
            if not (fits and window.size and (np.diff(window.reshape(-1)) == 1).all()):
                return [None]
            parts = []
            for at, (part, end, width) in enumerate(zip(joined.parts, ends, joined.widths, strict=True)):
                first, last = max(int(window.min()) - end + width, 0), min(int(window.max()) + 1 - end + width, width)
                if last - first == width:
                    parts.append(part)
                elif first < last:
                    parts.append(piece := self._part(result, at, axis, last - first, [part]))
                    begin = integers(f"{piece.name}/begin", resized((0,) * len(part.shape), axis, first))
                    size = integers(f"{piece.name}/size", piece.shape)
                    self._steps.append(Operator("SLICE", [part, begin, size], [piece]))
            found.append(_Joined(axis, parts))
        return found

    def _through_move(self, op: Operator, joined: _Joined) -> _Joined | None:
        if (axis := self._axis_after(op, joined)) is None:
            return None
        parts = []
        for at, (source, width) in enumerate(zip(joined.parts, joined.widths, strict=True)):
            parts.append(part := self._part(op.outputs[0], at, axis, width, [source]))
            moved = op.replace(inputs=[source, *op.inputs[1:]], outputs=[part])
            self._steps.append(reshape(source, part) if has_trait(op, Trait.RESHAPES) else moved)
        return _Joined(axis, parts)

    def _axis_after(self, op: Operator, joined: _Joined) -> int | None:
        """Where the joined axis lies in the result. None unless the operator leaves that axis as it is."""
        axis, after = joined.axis, op.outputs[0].declared_shape
        before = resized(joined.parts[0].declared_shape, axis, sum(joined.widths))
        if has_trait(op, Trait.RESHAPES) and after.count(-1) < 2 and -1 not in before[axis:]:
            ends = (at for at in range(len(after)) if math.prod(after[at:]) == math.prod(before[axis:]))
            return next((at for at in ends if after[at] == before[axis] and -1 not in after[at:]), None)
        if op.kind == "TRANSPOSE" and op.operand(1).is_constant and len(after) == len(before):
            return int((op.operand(1).array() % len(after)).argsort()[axis])
        if op.kind == "GATHER" and op.options.get("axis", 0) % len(before) < axis:
            kept = axis - len(before) + len(after)
            return kept if kept >= 0 and after[kept] == before[axis] else None
        if op.kind == "PAD" and len(after) == len(before):
            return axis if self._is_unpadded(op.operand(1), axis) else None
        return None

    def _is_unpadded(self, amounts: Tensor, axis: int) -> bool:
        if amounts.is_constant:
            return not amounts.array()[axis].any()
        rows = self._producers.get(amounts)
        if not rows or rows.kind != "PACK" or rows.options.get("axis", 0):
            return False
        return rows.operand(axis).is_constant and not rows.operand(axis).array().any()

    def _part(self, whole: Tensor, number: int, axis: int, width: int, sources: Sequence[Tensor]) -> Tensor:
        signature = whole.shape_signature and resized(whole.shape_signature, axis, width)
        shape = resized(whole.shape, axis, width)
        part = Tensor(f"{whole.name}/part{number}", shape, shape_signature=signature, has_rank=True)
        self._stats.set_like(sources[0], part, same_channels=False)
        seen: list[Range] = list(filter(None, map(self._stats.range_of, sources)))
        self._stats.set_range(part, functools.reduce(hull, seen) if seen else None)
        return part
