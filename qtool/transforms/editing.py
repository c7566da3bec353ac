"""Small edits that several passes make to a graph."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.operators import Trait, has_trait

Shape = tuple[int, ...]


def has_fixed_shape(tensor: Tensor) -> bool:
    return -1 not in tensor.declared_shape


def integers(name: str, values: Sequence[int] | Sequence[Sequence[int]]) -> Tensor:
    return constant(name, values, "int32")


def derived(tensor: Tensor, name: str, shape: Shape, dtype: str | None = None) -> Tensor:
    """A new activation of a fixed shape, which stands for nothing in the user's file."""
    return Tensor(f"{tensor.name}/{name}", shape, dtype or tensor.dtype, has_rank=True)


def reshape(source: Tensor, result: Tensor) -> Operator:
    return Operator("RESHAPE", [source, integers(f"{result.name}/shape", result.declared_shape)], [result])


def replace_operators(graph: Graph, replacements: Mapping[Operator, Sequence[Operator]]) -> None:
    """Also drops the operators whose results nothing needs. Tensors keep their places until `Graph.tidy`."""
    steps = [step for op in graph.operators for step in replacements.get(op, [op])]
    needed, kept = set(graph.outputs), []
    for op in reversed(steps):
        has_effects = not op.outputs or op.subgraphs or has_trait(op, Trait.STATEFUL | Trait.OPAQUE)
        if has_effects or needed.intersection(op.outputs):
            needed.update(op.operands)
            kept.append(op)
    graph.operators = kept[::-1]
    graph.list_new_tensors()


def redirect_readers(graph: Graph, substitutes: Mapping[Tensor, Tensor]) -> None:
    for op in graph.operators:
        op.inputs = [tensor and substitutes.get(tensor, tensor) for tensor in op.inputs]


def drop_uncalled_graphs(model: Model) -> None:
    called = {callee for graph in model.entry_graphs() for callee in graph.with_callees()}
    # Signatures' graphs keep their places, since calibration data refers to them by index.
    last_entry = max(map(model.graphs.index, model.entry_graphs()))
    model.graphs = [graph for index, graph in enumerate(model.graphs) if index <= last_entry or graph in called]


def separate_callees(model: Model) -> None:
    """Gives each IF and WHILE graphs of its own, so that they can be fitted to it."""
    taken: set[Graph] = set()
    for graph in model.graphs:  # the copies are visited too
        for op in graph.operators:
            for option, callee in op.subgraphs.items() if has_trait(op, Trait.CONTROL_FLOW) else ():
                if callee in taken and graph not in callee.with_callees():
                    op.subgraphs[option], *inner = Model(callee.with_callees()).copy().graphs
                    model.graphs += [op.subgraphs[option], *inner]
                taken.add(op.subgraphs[option])
