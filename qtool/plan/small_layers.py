"""Keeps the smallest layers in float, or in int8 beside int4, where that costs no time and next to no space.

Without data, each layer is as likely as any other to do the most harm. So the bytes go furthest in the smallest, such
as the first depthwise filters of a MobileNet. Only the first and the last layers are known to be at more risk.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate

import numpy as np

from qtool.evaluation.postprocessing import tail
from qtool.model import Graph, Model, Operator
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan.decision import Decision
from qtool.plan.prepared import Prepared
from qtool.plan.speed import kernel_for, with_float_activations
from qtool.targets.costs import is_noticeable
from qtool.transforms import layers
from qtool.transforms.legalize.channel_scales import pointwise_as_dense
from qtool.transforms.weight_groups import WeightGroup, weight_groups

# Of the int8 weights' bytes. A third percent gained 0.3 dB on average, and a layer that reads features 5 dB.
_SHARE, _SHARE_FOR_FEATURES = 0.02, 0.1
_CHANNEL_BYTES, _UNPACKING_BYTES = 12, 200  # a scale and a zero point; a DEQUANTIZE and its result
_SMALL = Decision("float32", "its weights are so few that int8 would save next to nothing")
_READS_FEATURES = Decision("float32", "it is small, and one scale may not suit all the features of the input")


def small_layers(prepared: Prepared) -> dict[Operator, Decision]:
    """Only where qtool chose the mode."""
    settings = prepared.settings
    is_free = settings.costs and settings.effort.refines and not (settings.keeps_layers or settings.max_bytes)
    if not is_free or settings.is_static or settings.weights != "int8":
        return {}
    groups, on_grid = weight_groups(prepared.model), prepared.layers_on_grid()
    total = sum(layers.weights_of(group.layers[0]).size for group in groups)

    def among(wanted: set[Operator]) -> list[WeightGroup]:
        free = {op for op in wanted if op not in on_grid and prepared.choice_for(op) == Choice()}
        return [group for group in groups if group.is_editable and free.issuperset(group.layers)]

    as_fast = {op for group in groups for op in group.layers if with_float_activations(prepared, op) == "weight-only"}
    graphs = prepared.model.entry_graphs()
    first = {op for graph in graphs for op in _if_no_slower(prepared, graph, _readers_of_features(graph))}
    last = {op for graph in graphs for op in _if_no_slower(prepared, graph, _last_layers(graph))}
    return (
        dict.fromkeys(_smallest(among(first), _SHARE_FOR_FEATURES * total), _READS_FEATURES)
        | dict.fromkeys(_smallest(among(last), _SHARE * total), _SMALL)
        | dict.fromkeys(_smallest(among(as_fast), _SHARE * total), _SMALL)
    )


def too_slow_for_int4(model: Model, settings: Settings) -> list[Operator]:
    """In dynamic range: the depthwise filters, and the smallest others that cannot be written as dense layers.

    XNNPACK takes none of them in int4. That would save 2% of a MobileNet's bytes, and double its time.
    """
    if not settings.costs or settings.max_bytes or (settings.mode, settings.weights) != ("dynamic", "int4"):
        return []
    sizes = {tuple(group.layers): layers.weights_of(group.layers[0]).size for group in weight_groups(model)}
    filters = sorted(
        (ops for ops in sizes if ops[0].kind == "CONV_2D" and not pointwise_as_dense(ops[0])), key=sizes.__getitem__
    )
    totals, room = accumulate(sizes[ops] for ops in filters), _SHARE * sum(sizes.values())
    small = [op for ops, total in zip(filters, totals, strict=True) if total <= room for op in ops]
    return small + [op for ops in sizes for op in ops if op.kind == "DEPTHWISE_CONV_2D"]


def _readers_of_features(graph: Graph) -> list[Operator]:
    """The first dense layers behind the float inputs.

    Features come in the user's units. Large ones leave small ones few codes, and so do the large weights of small ones.
    """
    features, first = {tensor for tensor in graph.inputs if tensor.dtype == "float32"}, []
    for op in graph.operators:
        if not features.isdisjoint(op.operands):
            if not layers.is_layer(op):
                features.update(op.outputs)
            elif op.kind == "FULLY_CONNECTED":
                first.append(op)
    return first


def _last_layers(graph: Graph) -> list[Operator]:
    """Nothing averages their errors, which shift all of a detector's scores alike."""
    return [op for output in graph.outputs for op in tail(graph, output) if layers.is_layer(op)]


def _if_no_slower(prepared: Prepared, graph: Graph, ops: list[Operator]) -> list[Operator]:
    """None of them, if the model would be noticeably slower with all of them in float."""
    costs = prepared.settings.costs
    assert costs is not None

    def time(op: Operator, precision: str | None = None) -> float:
        return costs.nanoseconds(kernel_for(prepared, op, precision or with_float_activations(prepared, op)))

    added = sum(time(op, "float32") - time(op) for op in dict.fromkeys(ops))
    return [] if added > 0 and is_noticeable(added, sum(map(time, graph.operators)), graph) else ops


def _smallest(groups: Iterable[WeightGroup], room: float) -> Iterator[Operator]:
    for group in sorted(groups, key=_added):
        if (room := room - max(_added(group), 0)) < 0:
            return
        if np.isfinite(layers.weights_of(group.layers[0]).real()).all():  # or quantizing them tells the user
            yield from group.layers


def _added(group: WeightGroup) -> int:
    op = group.layers[0]
    return 3 * layers.weights_of(op).size - _CHANNEL_BYTES * layers.output_channels(op) - _UNPACKING_BYTES
