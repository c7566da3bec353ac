"""Computes what an exporter left as arithmetic on constants: indices, masks, and tables that become smaller."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Container, Sequence, Set

from qtool.model import Buffer, Graph, Model, Operator, Tensor, constant
from qtool.model.dtypes import stored_bytes
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.infer_shapes import Probe
from qtool.transforms.cut import needed_for
from qtool.transforms.editing import prune, redirect_readers
from qtool.transforms.useful_ranges import keeps_values

_SPARE_SHARE = 0.05  # of all the constants' bytes
_SPARE_BYTES = 1 << 14  # for a small model's positions, of 64 tokens by 64
_NOT_CONSTANT = Trait.RANDOM | Trait.STATEFUL | Trait.OPAQUE | Trait.CONVERTS


def fold_indices(graph: Graph, probe: Probe, runs: Callable[[Operator], bool], most: int, may_grow: bool) -> None:
    """Also what follows from them, up to `most` values each, and any work on constants but what the target `runs`.

    Unless the file `may_grow`, indices add little to it in all. A bicubic resize has one for each pixel and tap.
    """
    constants = {tensor.data for tensor in graph.tensors if tensor.data}
    spare = math.inf if may_grow else _SPARE_BYTES + _SPARE_SHARE * sum(data.nbytes for data in constants)
    folded: dict[Tensor, Tensor] = {}
    kept = []
    for op in graph.operators:
        follows = not folded.keys().isdisjoint(op.operands)
        op.inputs = [tensor and folded.get(tensor, tensor) for tensor in op.inputs]
        if not _is_constant(op, graph):
            kept.append(op)
            continue
        is_index = follows or op.kind == "CAST" or any(map(_is_whole, op.outputs))
        added = max(_index_bytes(op.outputs) - _index_bytes(op.operands), 0)
        is_small = sum(tensor.size for tensor in op.outputs) <= most and added <= max(spare, 0)
        facts = probe(op) if (is_index and is_small) or not runs(op) else ()
        if facts and len(facts) == len(op.outputs):
            folded |= {t: constant(t.name, fact.values, t.dtype) for t, fact in zip(op.outputs, facts, strict=True)}
            spare -= added
        else:
            kept.append(op)
    graph.operators = kept
    graph.tidy()


def _index_bytes(tensors: Sequence[Tensor]) -> int:
    return sum(stored_bytes(tensor.dtype, tensor.size) for tensor in tensors if tensor.dtype in ("int32", "int64"))


def fold_tables(model: Model, probe: Probe, keep: Set[Tensor], may_grow: bool = False) -> None:
    """Each result that is no larger than the constants that only it needs, such as resized position embeddings.

    Integers would round every step of a table of sines, and devices refuse some. For them the file `may_grow` a little.
    """
    users: defaultdict[Buffer | None, set[Operator]] = defaultdict(set)
    for op in model.operators():
        for tensor in op.operands:
            users[tensor.data].add(op)
    spare = may_grow * int(_SPARE_SHARE * sum(data.nbytes for data in users if data))
    for graph in model.graphs:
        computed: dict[Tensor, Operator] = {}
        for op in graph.operators:
            if _is_constant(op, graph, computed) and keep.isdisjoint(op.outputs):
                computed |= dict.fromkeys(op.outputs, op)
        if not computed:
            continue
        others = (op for op in graph.operators if computed.keys().isdisjoint(op.outputs))
        folded = {}
        for result in dict.fromkeys(tensor for op in others for tensor in op.operands if tensor in computed):
            steps = [op for op in needed_for(graph, [result]) if op.outputs]
            own = {t.data for op in steps for t in op.operands if t.data and users[t.data] <= set(steps)}
            freed = sum(data.nbytes for data in own)
            is_simple = all(keeps_values(op) or has_trait(op, Trait.LINEAR) for op in steps)
            if (table := _result_of(steps, result, probe, freed if is_simple else freed + spare)) is not None:
                folded[result] = table
                spare -= max(stored_bytes(table.dtype, table.size) - freed, 0)
        if folded:
            redirect_readers(graph, folded)
            prune(graph)


def _result_of(steps: Sequence[Operator], result: Tensor, probe: Probe, most_bytes: int) -> Tensor | None:
    if stored_bytes(result.dtype, result.size) > most_bytes:
        return None
    known: dict[Tensor, Tensor] = {}
    for op in steps:
        facts = probe(op.replace(inputs=[tensor and known.get(tensor, tensor) for tensor in op.inputs]))
        if len(facts) != len(op.outputs):
            return None
        known |= {t: constant(t.name, fact.values, t.dtype) for t, fact in zip(op.outputs, facts, strict=True)}
    return known[result] if known[result].shape == result.shape else None


def _is_constant(op: Operator, graph: Graph, computed: Container[Tensor] = ()) -> bool:
    if not (op.operands and op.outputs and all(tensor.is_constant or tensor in computed for tensor in op.operands)):
        return False
    is_plain = all((t.dtype == "float32" or _is_whole(t)) and t not in graph.outputs for t in op.outputs)
    return is_plain and not (op.subgraphs or has_trait(op, _NOT_CONSTANT))


def _is_whole(tensor: Tensor) -> bool:
    return tensor.dtype in ("bool", "int32", "int64")
