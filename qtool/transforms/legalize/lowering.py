"""Replaces what a target lacks or gets wrong by what it has."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from qtool.model import Graph, Operator
from qtool.transforms.editing import splice
from qtool.transforms.legalize.steps import RewritePattern, Steps
from qtool.transforms.statistics import Statistics

_MOST_ROUNDS = 8  # one mend may need another, as a slice of five axes does


class Lowering(NamedTuple):
    stats: Statistics
    precision: str
    accelerates: Callable[[Operator, str], bool]  # at a precision
    equivalents: Mapping[str, RewritePattern]  # by kind, for what it takes neither so nor in float
    rewrite_patterns: Callable[[Operator], Sequence[RewritePattern]]  # the target's own, for what it gets wrong

    def apply(self, graph: Graph) -> None:
        original = set(graph.operators)
        splice(graph, self._lowered)
        _skip_reshapes(graph, original)
        graph.tidy()

    def takes(self, op: Operator) -> bool:
        """Whether the accelerator will run all that the operator is lowered to."""
        return self._takes_all([op]) or self._takes_all(self._lowered(op))

    def _takes_all(self, operators: Sequence[Operator]) -> bool:
        return all(self.accelerates(op, self.precision) for op in operators)

    def _lowered(self, op: Operator, rounds: int = _MOST_ROUNDS) -> list[Operator]:
        def by(rewrite_pattern: RewritePattern) -> list[Operator]:
            return [
                final
                for step in rewrite_pattern(Steps(op, self.stats), op) or ()
                for final in self._lowered(step, rounds - 1)
            ]

        if not (rounds and _has_fixed_shapes(op)):
            return [op]
        mended = next(filter(None, map(by, self.rewrite_patterns(op))), [op])
        if op.kind not in self.equivalents or self._takes_all(mended):
            return mended
        steps = [] if self.accelerates(op, "float32") else by(self.equivalents[op.kind])
        return steps if steps and self._takes_all(steps) else mended


def _has_fixed_shapes(op: Operator) -> bool:
    """A device runs an open batch at its stored size."""
    return all(-1 not in tensor.declared_shape[1:] and tensor.size for tensor in op.outputs)


def _skip_reshapes(graph: Graph, original: set[Operator]) -> None:
    """Two in a row are one, where a mend has made either."""
    producers, skipped = graph.producers(), set()
    for op in graph.operators:
        source = producers.get(op.operand(0)) if op.kind == "RESHAPE" else None
        if source and source.kind == "RESHAPE" and not {op, source} <= original:
            op.inputs[0] = source.inputs[0]
            skipped.add(source)
    read = {tensor for op in graph.operators for tensor in op.operands}.union(graph.outputs)
    graph.operators = [op for op in graph.operators if op not in skipped or op.outputs[0] in read]
