"""Factors for the channels between the dense layers of a model that is too large to hold twice."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Set

import numpy as np

from qtool.model import Array, Buffer, Graph, LazyBuffer, Model, Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import real_slabs
from qtool.transforms.channels.groups import ChannelGroups, scale_constant
from qtool.transforms.channels.tracer import Tracer
from qtool.transforms.editing import redirect_readers
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import WeightGroup, weight_groups


def dense_groups(model: Model, keep: Set[Tensor]) -> ChannelGroups:
    """The groups that a dense layer reads, and no other kind of layer touches. The tensors in `keep` stay."""
    tracer, read = Tracer(model, Statistics()), list[Tensor]()
    for op in model.operators():
        tracer.follow(op)
    for group in weight_groups(model):
        if not group.is_editable and _is_tied(group, model):
            tracer.freeze(*(op.outputs[0] for op in group.layers))  # a lookup could not undo a factor for each row
            group = group._replace(is_editable=True)
        tracer.tie(group._replace(is_editable=group.is_editable and group.layers[0].kind == "FULLY_CONNECTED"))
        read += map(layers.input_of, group.layers)
    tracer.freeze(*(tensor for graph in model.graphs for tensor in graph.outputs), *keep)
    roots = tracer.roots()
    known = np.unique(np.concatenate([[0], *(roots[tracer.layouts[t]].flat for t in read if t in tracer.layouts)]))
    groups = np.where(np.isin(roots, known), np.searchsorted(known, roots), 0)
    layouts = {tensor: groups[numbers] for tensor, numbers in tracer.layouts.items() if groups[numbers].any()}
    return ChannelGroups(layouts, {}, tracer.terms, len(known))


def _is_tied(group: WeightGroup, model: Model) -> bool:
    """Whether these layers share their weights with lookups alone, as a head does with the embedding."""
    table = layers.weights_of(group.layers[0])
    return all(
        tensor.shape == table.shape
        and (op in group.layers or (op.kind == "EMBEDDING_LOOKUP" and op.outputs[0] not in graph.outputs))
        for graph in model.graphs
        for op in graph.operators
        for tensor in op.operands
        if tensor.data is table.data
    )


def fold_factors(model: Model, channels: ChannelGroups, factors: Array) -> None:
    """As `apply_factors`, but weights are multiplied only while they are read."""
    changed = {tensor: factors[layout] for tensor, layout in channels.layouts.items() if (factors[layout] != 1).any()}
    one, tables = np.ones(1, np.float32), {}
    for op in model.operators():
        if op in channels.terms:
            scale_constant(op, channels.terms[op], changed)
        elif layers.is_layer(op) and not changed.keys().isdisjoint((layers.input_of(op), op.outputs[0])):
            weights = layers.weights_of(op)
            rows = np.broadcast_to(changed.get(op.outputs[0], one).reshape(-1), weights.shape[0])
            divisors = factors[channels.read_by(op)] if layers.input_of(op) in changed else one
            layers.set_weights(op, _scaled(weights, rows, 1 / divisors))
            tables[weights.data] = layers.weights_of(op), divisors
            if (bias := layers.bias_of(op)) and op.outputs[0] in changed:
                layers.set_bias(op, layers.multiplied(bias, rows))
    for tensor in changed:
        tensor.origin = None  # recording its factors would take 4 bytes for each channel in each signature
    for graph in model.graphs:
        _restore_lookups(graph, tables)
        graph.tidy()


def _restore_lookups(graph: Graph, tables: Mapping[Buffer | None, tuple[Tensor, Array]]) -> None:
    """A tied table is still stored once, and a MUL undoes the factors on the rows that are looked up."""
    for op in [op for op in graph.operators if op.kind == "EMBEDDING_LOOKUP" and op.operand(1).data in tables]:
        (table, divisors), rows = tables[op.operand(1).data], op.outputs[0]
        restored = rows.replace(name=f"{rows.name}/restored")
        op.inputs[1], rows.origin = op.operand(1).replace(data=table.data, origin=None), None
        redirect_readers(graph, {rows: restored})
        step = Operator("MUL", [rows, constant(f"{rows.name}/restoring", divisors)], [restored])
        graph.operators.insert(graph.operators.index(op) + 1, step)


def _scaled(matrix: Tensor, rows: Array, columns: Array) -> Tensor:
    def slabs() -> Iterator[Array]:
        for start, slab in real_slabs(matrix):
            yield slab * columns * rows[start : start + len(slab), None]

    assert matrix.data is not None
    edit = (matrix.shape, "scaled", rows.tobytes(), columns.tobytes())
    return matrix.replace(data=matrix.data.edited(edit, lambda: LazyBuffer(4 * matrix.size, slabs)), origin=None)
