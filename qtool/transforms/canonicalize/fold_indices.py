"""Computes the indices and masks that an exporter left as arithmetic on constants."""

from __future__ import annotations

from collections.abc import Callable

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.infer_shapes import MAX_FOLDED, Probe

_NOT_CONSTANT = Trait.RANDOM | Trait.STATEFUL | Trait.OPAQUE | Trait.CONVERTS


def fold_indices(graph: Graph, probe: Probe, runs: Callable[[Operator], bool]) -> None:
    """Also what follows from them, unless it is large, and any work on constants but what the target `runs`."""
    folded: dict[Tensor, Tensor] = {}
    kept = []
    for op in graph.operators:
        follows = not folded.keys().isdisjoint(op.operands)
        op.inputs = [tensor and folded.get(tensor, tensor) for tensor in op.inputs]
        is_index = follows or op.kind == "CAST" or any(map(_is_whole, op.outputs))
        is_small = sum(tensor.size for tensor in op.outputs) <= MAX_FOLDED
        facts = probe(op) if _is_constant(op, graph) and ((is_index and is_small) or not runs(op)) else ()
        if facts and len(facts) == len(op.outputs):
            folded |= {t: constant(t.name, fact.values, t.dtype) for t, fact in zip(op.outputs, facts, strict=True)}
        else:
            kept.append(op)
    graph.operators = kept
    graph.tidy()


def _is_constant(op: Operator, graph: Graph) -> bool:
    if not (op.operands and op.outputs and all(tensor.is_constant for tensor in op.operands)):
        return False
    is_plain = all((t.dtype == "float32" or _is_whole(t)) and t not in graph.outputs for t in op.outputs)
    return is_plain and not (op.subgraphs or has_trait(op, _NOT_CONSTANT))


def _is_whole(tensor: Tensor) -> bool:
    return tensor.dtype in ("bool", "int32", "int64")
