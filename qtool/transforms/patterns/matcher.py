"""Finds the parts of a graph that compute one tensor from one other, and replaces those that a pattern knows.

Each exporter spells a function in its own way, and each release in another. So a pattern says only what kinds of
operator a part may hold, and knows it by the values that it computes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence, Set
from typing import NamedTuple

from qtool.model import Array, Graph, Operator, Tensor
from qtool.transforms.editing import replace_operators
from qtool.transforms.statistics import Statistics


class Part(NamedTuple):
    """Nothing else reads what lies between its source and its result."""

    source: Tensor
    operators: list[Operator]
    owns_source: bool  # nothing else reads that either

    @property
    def result(self) -> Tensor:
        return self.operators[-1].outputs[0]


class Context(NamedTuple):
    stats: Statistics
    precision: str
    wants_integers: bool  # even at the cost of more operators
    fears_overflow: bool  # in integers or in float16
    takes: Callable[[Operator], bool]  # whether the target's accelerator runs it at the precision, once it is lowered
    takes_float: Callable[[Operator], bool]
    run: Callable[[Sequence[Operator], Array], Mapping[Tensor, Array]]  # all that they make of their one input


class Approximation(NamedTuple):
    function: str
    formula: str
    error: float  # the largest, over the range of its input


class Spelling(NamedTuple):
    operators: list[Operator]
    approximation: Approximation | None = None


class Pattern(NamedTuple):
    starts_with: Callable[[Operator], bool]  # one of the source's readers
    holds: Callable[[Operator], bool]  # every operator
    spellings: Callable[[Part, Context], Iterator[Spelling]]  # the best first; none if the part is something else


def replace_patterns(
    graph: Graph, patterns: Sequence[Pattern], context: Context, keep: Set[Tensor] = frozenset()
) -> list[Approximation]:
    """Each part gets its first spelling that the target takes. Returns those that are not exact."""
    readers, visible = graph.consumers(), {*keep, *graph.outputs}
    replacements: dict[Operator, list[Operator]] = {}
    approximations = []
    sources = [tensor for tensor in (*graph.inputs, *graph.producers()) if tensor.dtype == "float32"]
    for pattern in patterns:
        for source in sources:
            if not any(op not in replacements and pattern.starts_with(op) for op in readers[source]):
                continue
            for part in _parts(source, pattern, readers, visible):
                spellings = pattern.spellings(part, context) if replacements.keys().isdisjoint(part.operators) else ()
                if chosen := next((each for each in spellings if all(map(context.takes, each.operators))), None):
                    replacements |= {op: [] for op in part.operators} | {part.operators[-1]: chosen.operators}
                    approximations += [chosen.approximation] if chosen.approximation else []
    replace_operators(graph, replacements)
    return approximations


def _parts(
    source: Tensor, pattern: Pattern, readers: Mapping[Tensor, list[Operator]], visible: Set[Tensor]
) -> Iterator[Part]:
    """Each ahead of those that lie within it."""
    writers: dict[Tensor, Operator] = {}
    reached = [source]
    for tensor in reached:
        for op in readers[tensor]:
            is_ready = all(each is source or each.is_constant or each in writers for each in op.operands)
            if is_ready and len(op.outputs) == 1 and op.outputs[0] not in writers and pattern.holds(op):
                writers[op.outputs[0]] = op
                reached += op.outputs
    for result in reversed(writers):
        needed, operators = {result}, set[Operator]()
        for tensor in (tensor for tensor in reversed(writers) if tensor in needed):
            if tensor is not result and (tensor in visible or not operators.issuperset(readers[tensor])):
                break
            needed.update(writers[tensor].operands)
            operators.add(writers[tensor])
        else:
            if result.dtype == "float32":
                owns_source = source not in visible and operators.issuperset(readers[source])
                yield Part(source, [op for op in writers.values() if op in operators], owns_source)
