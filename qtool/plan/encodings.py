"""Chooses the scale and zero point of every activation.

Tensors that must share them form a group. An operator with several inputs, or a loop, is a constraint: an input joins
its group if that costs little, and otherwise keeps a range of its own and is requantized on the way in.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qtool.errors import FileError, UsageError
from qtool.model import Graph, Operator, Quantization, Tensor
from qtool.model.dtypes import code_range
from qtool.operators import RECORDS, Range, Trait, has_trait
from qtool.plan.precision import data_positions, is_float, variable_users
from qtool.plan.prepared import Prepared
from qtool.transforms.useful_ranges import hull

Reader = tuple[Operator | Graph, int]  # an operator's input, or a graph's output

_SILENT_RANGE = (0.0, 1 / 16)  # for a tensor that was always zero
_MIN_SCALE = 1e-12
_MAX_SCALE = float(np.finfo(np.float32).max)
_CHEAP_GROWTH = 1.4  # joining a wider group costs about as much as being rounded twice
_FEWEST_ALIGNED_CODES = 20  # so that a scale grows by 5% at most
_MAX_RATIO = 127  # kernels and XNNPACK refuse an output scale 128 times finer than their inputs'
_FAINTEST_TERM = 1000  # XNNPACK takes a sum whose scale is up to 1,024 times that of a term
_MAX_SUM_RATIOS = (2**19 - 1, 2**14 - 1)  # beyond these, sums of 8 and of 16 bits abort


class Encoding(NamedTuple):
    dtype: str
    scale: float = 0.0
    zero_point: int = 0

    @classmethod
    def of(cls, tensor: Tensor) -> Encoding:
        if tensor.quantization is None:
            return cls(tensor.dtype)
        return cls(tensor.dtype, float(tensor.quantization.scale.flat[0]), int(tensor.quantization.zero_point.flat[0]))

    @classmethod
    def covering(cls, extremes: Range, dtype: str, symmetric: bool = False) -> Encoding:
        low, high = hull(extremes, (0.0, 0.0))
        low, high = (low, high) if low < high else _SILENT_RANGE
        first, last = code_range(dtype)
        if symmetric or dtype == "int16":
            return cls(dtype, _float32(max(-low, high) / last), 0)
        scale = _float32((high - low) / (last - first))
        return cls(dtype, scale, min(first + round(-low / scale), last))

    @property
    def quantization(self) -> Quantization | None:
        return Quantization.per_tensor(self.scale, self.zero_point) if self.scale else None

    @property
    def range(self) -> Range:
        first, last = code_range(self.dtype)
        return (first - self.zero_point) * self.scale, (last - self.zero_point) * self.scale


FLOAT = Encoding("float32")


def _float32(scale: float) -> float:
    return float(np.float32(max(scale, _MIN_SCALE)))


class _SharedScaleConstraint(NamedTuple):
    dtype: str
    sources: list[tuple[Reader, Tensor]]
    results: list[Tensor]
    carries_state: bool = False  # its sources hold values that its results were never seen to


class _Group:
    def __init__(self, tensor: Tensor, dtype: str, extremes: Range) -> None:
        self.members, self.dtype, self.range = [tensor], dtype, extremes
        self.fixed: Encoding | None = None
        self.min_scale = 0.0
        self.symmetric = False

    @property
    def span(self) -> float:
        return max(self.range[1], 0) - min(self.range[0], 0)

    @property
    def encoding(self) -> Encoding:
        encoding = self.fixed or Encoding.covering(self.range, self.dtype, self.symmetric)
        return (
            encoding
            if self.fixed or encoding.scale >= self.min_scale
            else encoding._replace(scale=_float32(self.min_scale))
        )


class EncodingChooser:
    """`dtypes` holds the full-integer operators. `weight_scales` has the largest scale of each one's weights."""

    def __init__(
        self,
        prepared: Prepared,
        dtypes: Mapping[Operator, str],
        ranges: Mapping[Tensor, Range],
        weight_scales: Mapping[Operator, float],
        feedback: Sequence[tuple[Graph, int, int]],
    ) -> None:
        self._prepared, self._dtypes, self._ranges = prepared, dtypes, ranges
        self._groups: dict[tuple[Tensor, str], _Group] = {}
        self._wanted: dict[Reader, tuple[Tensor, str]] = {}
        self._readers = {tensor: ops for graph in prepared.model.graphs for tensor, ops in graph.consumers().items()}
        self._outputs = {tensor for graph in prepared.model.graphs for tensor in graph.outputs}
        self._movers: set[Operator] = set()
        self.results: dict[Tensor, str] = {}  # what constraints write, such as the inputs of a loop's body
        for op, dtype in dtypes.items():
            self._fix_output(op, dtype)
        constraints = [*self._operator_constraints(), *self._state_constraints(feedback)]
        for constraint in constraints:
            self._open(constraint)
        for constraint in reversed(constraints):
            self._admit_sources(constraint)
        for op in filter(prepared.settings.target.needs_symmetric_inputs, dtypes):
            for position in data_positions(op):
                self._group(op.operand(position), dtypes[op]).symmetric = True
        for op, dtype in dtypes.items():
            self._bound_scale_ratio(op, dtype, weight_scales.get(op, 0.0))
            if op.kind == "MEAN" and is_float(op.outputs[0]):
                self._align_mean(op, dtype)
        for op, dtype in dtypes.items() if prepared.settings.target.costs else ():
            if op.kind in ("ADD", "SUB") and dtype != "int16":
                self._coarsen_faint_terms(op, dtype)

    def encoding(self, tensor: Tensor, dtype: str) -> Encoding:
        return self._group(tensor, dtype).encoding

    def shared_encoding(self, reader: Reader) -> Encoding | None:
        return self.encoding(*self._wanted[reader]) if reader in self._wanted else None

    def sharing_readers(self) -> list[Reader]:
        return list(self._wanted)

    def encoding_read_by(self, op: Operator, position: int) -> Encoding:
        encoding = self.shared_encoding((op, position)) or self.encoding(op.operand(position), self._dtypes[op])
        if encoding.zero_point and self._prepared.settings.target.needs_symmetric_inputs(op):  # it was fixed otherwise
            return Encoding.covering(encoding.range, encoding.dtype, symmetric=True)
        return encoding

    def _group(self, tensor: Tensor, dtype: str) -> _Group:
        if (tensor, dtype) not in self._groups:
            group = self._groups[tensor, dtype] = _Group(tensor, dtype, self._ranges.get(tensor, (0.0, 0.0)))
            if tensor in self._prepared.given_ranges:
                group.fixed = Encoding.covering(self._prepared.given_ranges[tensor], dtype)
        return self._groups[tensor, dtype]

    def _merge(self, group: _Group, other: _Group) -> None:
        if other is not group:
            group.range, group.fixed = hull(group.range, other.range), group.fixed or other.fixed
            group.members += other.members
            self._groups.update({(tensor, group.dtype): group for tensor in other.members})

    def _fix_output(self, op: Operator, dtype: str) -> None:
        if op.kind == "DEQUANTIZE":
            fixed = Encoding.of(op.operand(0))
        elif op.kind == "EMBEDDING_LOOKUP":  # it copies the table's codes, which have no zero point
            fixed = Encoding.covering(self._prepared.stats.range_of(op.operand(1)) or (0, 0), dtype, dtype != "uint8")
        elif op.kind in RECORDS and (numbers := self._prepared.settings.target.fixed_output(op, dtype)):
            fixed = Encoding(dtype, _float32(numbers[0]), numbers[1])
        else:
            return
        self._group(op.outputs[0], dtype).fixed = fixed

    def _operator_constraints(self) -> Iterator[_SharedScaleConstraint]:
        for op, dtype in self._dtypes.items():
            sources: list[tuple[Reader, Tensor]] = [((op, p), op.operand(p)) for p in data_positions(op)]
            if op.subgraphs:
                yield from _call_constraints(op, dtype)
            elif has_trait(op, Trait.CONVERTS) or op.kind == "ASSIGN_VARIABLE" or not sources:
                continue
            elif not any(map(is_float, op.outputs)):
                if len(sources) > 1:  # equal numbers must compare as equal
                    yield _SharedScaleConstraint(dtype, sources, [Tensor("comparison", ())], carries_state=True)
            elif self._prepared.settings.target.scale_rule(op, dtype) == "same":
                if len(sources) == 1 or op.kind == "PADV2":
                    self._movers.add(op)
                yield _SharedScaleConstraint(dtype, sources, list(filter(is_float, op.outputs)))

    def _state_constraints(self, feedback: Sequence[tuple[Graph, int, int]]) -> Iterator[_SharedScaleConstraint]:
        for users in variable_users(self._prepared.model):
            if dtype := next((self._dtypes[op] for op in users if op in self._dtypes), None):
                sources: list[tuple[Reader, Tensor]] = [((op, 1), op.operand(1)) for op in users if not op.outputs]
                results = [tensor for op in users for tensor in op.outputs]
                yield _SharedScaleConstraint(dtype, sources, results or [Tensor("variable", ())], carries_state=True)
        for graph, output, position in feedback:
            if is_float(state := graph.inputs[position]):
                yield _SharedScaleConstraint(
                    self._prepared.settings.mode, [((graph, output), graph.outputs[output])], [state], True
                )

    def _open(self, constraint: _SharedScaleConstraint) -> None:
        first, *others = constraint.results
        group = self._group(first, constraint.dtype)
        for result in others:
            self._merge(group, self._group(result, constraint.dtype))
        if constraint.carries_state:
            self.results.update(dict.fromkeys(constraint.results, constraint.dtype))
        for reader, tensor in constraint.sources:
            self._wanted[reader] = first, constraint.dtype
            if tensor in self._ranges and (constraint.carries_state or tensor.is_constant):
                group.range = hull(group.range, self._ranges[tensor])
        for (op, _), tensor in constraint.sources:
            if op in self._movers and not tensor.is_constant:
                source = self._group(tensor, constraint.dtype)
                if not (source.fixed and group.fixed):
                    self._merge(source, group)
                    group = source

    def _admit_sources(self, constraint: _SharedScaleConstraint) -> None:
        for (reader, _), tensor in constraint.sources:
            group = self._group(constraint.results[0], constraint.dtype)
            if not tensor.is_constant and self._may_join(self._group(tensor, constraint.dtype), group, reader):
                self._merge(group, self._group(tensor, constraint.dtype))

    def _may_join(self, source: _Group, group: _Group, reader: Operator | Graph) -> bool:
        if source.fixed and group.fixed:
            return source.fixed == group.fixed
        if fixed := source.fixed or group.fixed:
            (low, high), free = fixed.range, group if source.fixed else source
            fits = low - fixed.scale <= free.range[0] and free.range[1] <= high + fixed.scale
            return fits and (high - low <= _CHEAP_GROWTH * free.span or self._only_feeds(source, reader))
        low, high = hull(hull(source.range, group.range), (0.0, 0.0))
        cheap_for_source = high - low <= _CHEAP_GROWTH * source.span or self._only_feeds(source, reader)
        return cheap_for_source and high - low <= _CHEAP_GROWTH * group.span

    def _only_feeds(self, group: _Group, reader: Operator | Graph) -> bool:
        return all(
            tensor not in self._outputs
            and all(op is reader or op in self._movers for op in self._readers.get(tensor, ()))
            for tensor in group.members
        )

    def _bound_scale_ratio(self, op: Operator, dtype: str, weight_scale: float) -> None:
        """A nearly constant output would otherwise get a scale so fine that its multiplier overflows."""
        if not (weight_scale or has_trait(op, Trait.RESCALES)):
            return
        scales = [self.encoding_read_by(op, position).scale for position in data_positions(op)]
        if scales and is_float(op.outputs[0]):
            steps = {"ADD": max(scales), "SUB": max(scales), "SQUARED_DIFFERENCE": max(scales) ** 2}
            step = steps.get(op.kind, math.prod(scales) * (weight_scale or 1))
            if step > _MAX_SCALE:
                cause = f"weights ahead of {op.outputs[0].name} are so large that its scale overflows float32"
                raise FileError(self._prepared.model.path, cause, "The model is probably damaged. Export it again.")
            group = self._group(op.outputs[0], dtype)
            given = next((tensor for tensor in group.members if tensor in self._prepared.given_ranges), None)
            limit = _MAX_SUM_RATIOS[dtype == "int16"] if op.kind in ("ADD", "SUB") else _MAX_RATIO
            if given and group.encoding.scale < step / limit:
                raise UsageError(f"The range set for {given.name} is too narrow for its integer {op.kind}. Widen it.")
            group.min_scale = max(group.min_scale, step / _MAX_RATIO)

    def _coarsen_faint_terms(self, op: Operator, dtype: str) -> None:
        """A term that spans less than a step of the sum needs no fine scale, and XNNPACK would decline the sum."""
        least = self.encoding(op.outputs[0], dtype).scale / _FAINTEST_TERM
        for position in data_positions(op):
            if self._only_feeds(group := self._group(op.operand(position), dtype), op):
                group.min_scale = max(group.min_scale, least)

    def _align_mean(self, op: Operator, dtype: str) -> None:
        """LiteRT's own kernel takes off the input's zero point in whole output codes, which shifts every result.

        So the scale grows a little, until that is a whole number.
        """
        read, group = self.encoding_read_by(op, 0), self._group(op.outputs[0], dtype)
        offset = abs(read.zero_point) * read.scale
        if (codes := math.floor(offset / group.encoding.scale)) >= _FEWEST_ALIGNED_CODES:
            group.min_scale = max(group.min_scale, offset / (codes + 0.01))  # the kernel may round down


def _call_constraints(op: Operator, dtype: str) -> Iterator[_SharedScaleConstraint]:
    """Caller and callee copy bytes to each other, so both sides of each port must agree."""
    graphs = list(op.subgraphs.values())
    ports: list[tuple[list[tuple[Reader, Tensor]], list[Tensor]]] = []
    if op.kind == "WHILE":
        body = op.subgraphs["body_subgraph_index"]
        for slot, result in enumerate(op.outputs):
            sources: list[tuple[Reader, Tensor]] = [((op, slot), op.operand(slot)), ((body, slot), body.outputs[slot])]
            ports.append((sources, [result, *(graph.inputs[slot] for graph in graphs)]))
    else:
        for slot, tensor in enumerate(op.operands[1:]):
            ports.append(([((op, slot + 1), tensor)], [graph.inputs[slot] for graph in graphs]))
        for slot, result in enumerate(op.outputs):
            ports.append(([((graph, slot), graph.outputs[slot]) for graph in graphs], [result]))
    for sources, results in ports:
        if is_float(results[0]):
            yield _SharedScaleConstraint(dtype, sources, results, carries_state=True)
