"""Replaces each composite by its decomposition, so that every call gets ranges of its own."""

from __future__ import annotations

from collections.abc import Callable

from qtool.model import Graph, Model, Operator, Tensor
from qtool.transforms.editing import drop_uncalled_graphs, splice


def inline_composites(model: Model, is_chosen: Callable[[Operator], object] = bool) -> None:
    if not any(op.kind == "STABLEHLO_COMPOSITE" and is_chosen(op) for op in model.operators()):
        return
    for graph in model.graphs:
        splice(graph, lambda op: _inlined(op) if is_chosen(op) else None)
    drop_uncalled_graphs(model)


def _inlined(op: Operator) -> list[Operator]:
    body = op.subgraphs.get("decomposition_subgraph_index") if op.kind == "STABLEHLO_COMPOSITE" else None
    if body is None or not _fits(op, body):
        return [op]
    outer = dict(zip(body.inputs + body.outputs, op.operands + op.outputs, strict=True))

    def mapped(tensors: list[Tensor]) -> list[Tensor]:
        return [outer.get(t) or outer.setdefault(t, t.replace(name=f"{op.name}/{t.name}")) for t in tensors]

    copies = [
        inner.replace(
            inputs=[tensor and mapped([tensor])[0] for tensor in inner.inputs],
            outputs=mapped(inner.outputs),
            intermediates=mapped(inner.intermediates),
        )
        for inner in body.operators
    ]
    return [inlined for copy in copies for inlined in _inlined(copy)]


def _fits(op: Operator, body: Graph) -> bool:
    """Whether each of the composite's outputs is written by an operator of the body."""
    same_ports = (len(body.inputs), len(body.outputs)) == (len(op.operands), len(op.outputs))
    return same_ports and len(set(body.outputs) & body.producers().keys()) == len(body.outputs)
