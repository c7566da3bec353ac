"""Ends a graph early."""

from __future__ import annotations

from collections.abc import Sequence

from qtool.errors import UsageError
from qtool.model import Graph, Model, Operator, Tensor
from qtool.model.names import place_of, places_named
from qtool.operators import Trait, has_trait


def cut_at(model: Model, names: Sequence[str], original: Model | None = None) -> None:
    """Makes the named tensors the outputs of their graphs. All inputs stay, so the same data still fits.

    Short names and indices are those of `original`, which the origins of `model` refer to.
    """
    missing = dict.fromkeys(names)
    words = {place: name for name in names for place in places_named(original, name)} if original else {}
    for graph in model.entry_graphs():
        written = {tensor.name: tensor for tensor in graph.producers()}
        named = [(words[place], t) for t in graph.producers() if (place := place_of(t)) and place in words]
        if len(dict(named)) < len(named):
            raise UsageError(f"--cut-at names several tensors of {model.path} at once. Give each by its own name.")
        written |= named
        if outputs := list(dict.fromkeys(written[name] for name in names if name in written)):
            graph.outputs, graph.operators = outputs, needed_for(graph, outputs)
            graph.tidy()
            for signature in model.signatures:
                if signature.graph is graph:
                    aliases = {tensor: alias for alias, tensor in signature.outputs.items()}
                    signature.outputs = {aliases.get(tensor, tensor.name): tensor for tensor in outputs}
        missing = {name: None for name in missing if name not in written}
    if missing:
        raise UsageError(
            f"--cut-at: no operator of {model.path} writes {next(iter(missing))!r}. `qtool inspect` lists the tensors."
        )


def needed_for(graph: Graph, outputs: list[Tensor]) -> list[Operator]:
    needed, kept = set(outputs), []
    for op in reversed(graph.operators):
        if not op.outputs or needed.intersection(op.outputs):  # one without outputs is there for its effect
            needed.update(op.operands)
            kept.append(op)
    return kept[::-1]


def is_opaque(op: Operator) -> bool:
    callees = (graph for callee in op.subgraphs.values() for graph in callee.with_callees())
    return has_trait(op, Trait.OPAQUE) or any(has_trait(inner, Trait.OPAQUE) for g in callees for inner in g.operators)


def has_opaque_operators(model: Model) -> bool:
    return any(map(is_opaque, model.operators()))


def before_opaque_operators(model: Model) -> Model:
    """The model up to its custom operators, whose inputs become outputs. It shares its tensors with `model`."""
    if not has_opaque_operators(model):
        return model
    return Model([_clear_part(graph) for graph in model.graphs], format=model.format, path=model.path)


def _clear_part(graph: Graph) -> Graph:
    unknown: set[Tensor] = set()
    kept, handed_over = [], []
    for op in graph.operators:
        if is_opaque(op) or unknown.intersection(op.operands):
            unknown.update(op.outputs)
            handed_over += op.operands
        else:
            kept.append(op)
    if len(kept) == len(graph.operators):
        return graph
    # Weights that are unpacked for the rest are no result, and XNNPACK fails on a graph that returns them.
    read = {tensor for op in kept for tensor in op.operands}
    unpacked = {op.outputs[0] for op in kept if op.operands and op.outputs and all(t.is_constant for t in op.operands)}
    kept = [op for op in kept if read.issuperset(unpacked.intersection(op.outputs))]
    left_out = unknown | unpacked
    outputs = [t for t in dict.fromkeys(graph.outputs + handed_over) if t not in left_out and not t.is_constant]
    return Graph(graph.name, graph.inputs, outputs, kept, graph.tensors)
