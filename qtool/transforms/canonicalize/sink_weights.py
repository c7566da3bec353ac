"""Moves constants that are passed to an IF or a WHILE into its graphs, where their readers can see that they are."""

from __future__ import annotations

from qtool.model import Graph, Model, Operator
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.fold_constants import fold_reordered_constants
from qtool.transforms.editing import redirect_readers, separate_callees
from qtool.transforms.layers import is_float_constant


def sink_weights(model: Model) -> None:
    if not any(map(_constant_slots, model.operators())):
        return
    separate_callees(model)
    # Outer calls come first, so that a constant sinks through nested ones.
    for graph in dict.fromkeys(callee for entry in model.entry_graphs() for callee in entry.with_callees()):
        fold_reordered_constants(graph)
        for op in graph.operators:
            for slot in reversed(_constant_slots(op)):
                if op.kind == "IF" or op.outputs[slot] not in graph.outputs:
                    _sink(graph, op, slot)
        graph.tidy()


def _constant_slots(op: Operator) -> list[int]:
    """Positions among the callees' inputs. A loop's constant is one that its body hands back untouched."""
    if not has_trait(op, Trait.CONTROL_FLOW):
        return []
    slots = [slot for slot, tensor in enumerate(op.inputs[op.kind == "IF" :]) if is_float_constant(tensor)]
    if op.kind == "IF":
        return [slot for slot in slots if all(g.inputs[slot] not in g.outputs for g in op.subgraphs.values())]
    body = op.subgraphs["body_subgraph_index"]
    return [s for s in slots if body.outputs[s] is body.inputs[s] and body.outputs.count(body.inputs[s]) == 1]


def _sink(graph: Graph, op: Operator, slot: int) -> None:
    weights = op.inputs.pop(slot + (op.kind == "IF"))
    assert weights is not None
    for callee in op.subgraphs.values():
        redirect_readers(callee, {callee.inputs.pop(slot): weights.replace()})
    if op.kind == "WHILE":
        del op.subgraphs["body_subgraph_index"].outputs[slot]
        redirect_readers(graph, {op.outputs.pop(slot): weights})
