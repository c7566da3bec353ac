"""Spells swish and hard-swish as a product with a gate that a layer computes.

A factor on a channel does not pass through a curve. But it does pass through a product, and a depthwise layer with a
1x1 filter can undo it ahead of the gate. So equalization reaches across these activations too.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Set

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.operators import EVERYTHING
from qtool.transforms import layers
from qtool.transforms.channels.groups import rescale
from qtool.transforms.editing import sole_readers, splice
from qtool.transforms.legalize.windows import POINTWISE
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import clamp, depth_at
from qtool.transforms.weight_groups import weight_groups

# Neither activation goes lower. Saying so tells equalization that all channels reach this end, however small they are.
_LOWEST_RESULT = np.array([-0.375], np.float32)


def is_gate(op: Operator, stats: Statistics) -> bool:
    """Whether a layer only computes a gate, from an input that saturates on purpose."""
    return op.kind == "DEPTHWISE_CONV_2D" and op.operand(1).shape[1:3] == (1, 1) and op.operand(0) in stats.flat_below


def note_flat_swishes(model: Model, stats: Statistics, precision: str) -> None:
    """x * sigmoid(x) is zero far below zero, which neither of its two operators shows alone."""
    depth = depth_at(precision)
    for graph in model.graphs:
        for sigmoid in _swishes(graph):
            stats.flat_below[sigmoid.operand(0)] = np.array([-depth - math.log(depth)], np.float32)


def gate_swishes(model: Model, stats: Statistics, keep: Set[Tensor]) -> bool:
    """Whether there were any."""
    found = False
    for graph in model.graphs:
        producers, readers, gates = graph.producers(), graph.consumers(), {}
        for sigmoid in _swishes(graph):
            x = sigmoid.operand(0)
            if _can_gate(x, producers, stats, keep):
                gate = _gate(x, f"{sigmoid.name}/input", 1, 0, "NONE", stats)
                sigmoid.inputs, gates[sigmoid] = [*gate.outputs], [gate, sigmoid]
                stats.flat_below[readers[sigmoid.outputs[0]][0].outputs[0]] = _LOWEST_RESULT
        splice(graph, gates.get)
        found |= bool(gates)
    return found


def gate_hard_swishes(model: Model, stats: Statistics, keep: Set[Tensor], wanted: Callable[[Operator], bool]) -> bool:
    """hard_swish(x) = u * relu6(6u + 3) with u = x / 6, which the layer before computes. Whether there were any."""
    followers: dict[Operator, Operator] = {}
    for graph in model.graphs:
        producers = graph.producers()
        for x, op in sole_readers(graph, keep).items():
            if op.kind == "HARD_SWISH" and wanted(op) and _can_gate(x, producers, stats, keep):
                followers[producers[x]] = op
    if not followers:
        return False
    groups = (g for g in weight_groups(model) if g.is_editable and followers.keys() >= set(g.layers))
    spelled: dict[Operator, list[Operator]] = {}
    for layer in (layer for group in groups for layer in group.layers):
        op, u = followers[layer], layer.outputs[0]
        sixths, (low, high) = np.full(u.shape[-1], 1 / 6, np.float32), stats.ranges[u]
        layers.scale_outputs(layer, sixths)
        stats.ranges[u] = low / 6, high / 6
        rescale(u, sixths, stats)
        stats.flat_below[u], stats.flat_below[op.outputs[0]] = -3 * sixths, _LOWEST_RESULT
        gate = _gate(u, f"{op.name}/gate", 6, 3, "RELU6", stats)
        spelled[op] = [gate, Operator("MUL", [u, *gate.outputs], op.outputs)]
    for graph in model.graphs if spelled else ():
        splice(graph, spelled.get)
    return bool(spelled)


def _swishes(graph: Graph) -> list[Operator]:
    """Each LOGISTIC whose input and output go only into their product."""
    readers, found = graph.consumers(), []
    for op in graph.operators:
        if op.kind == "LOGISTIC" and len(products := readers[op.outputs[0]]) == 1 and products[0].kind == "MUL":
            x = op.operand(0)
            if readers[x] == [op, *products] and {x, *op.outputs}.isdisjoint(graph.outputs):
                found.append(op)
    return found


def _can_gate(x: Tensor, producers: dict[Tensor, Operator], stats: Statistics, keep: Set[Tensor]) -> bool:
    layer = producers.get(x)
    is_plain_layer = layer is not None and layers.is_layer(layer) and layer.activation == "NONE"
    return (
        is_plain_layer and len(x.shape) == 4 and x not in keep and bool(np.isfinite(stats.ranges.get(x, np.nan)).all())
    )


def _gate(x: Tensor, name: str, factor: float, offset: float, activation: str, stats: Statistics) -> Operator:
    result, channels = x.replace(name=name, origin=None), x.shape[-1]
    low, high = (factor * end + offset for end in stats.ranges[x])
    limits = (0, 6) if activation == "RELU6" else EVERYTHING
    stats.set_range(result, clamp((low, high), limits))
    if x in stats.channels:
        stats.set_channels(result, *(np.clip(factor * ends + offset, *limits) for ends in stats.channels[x]))
    weights = constant(f"{name}/weights", np.full((1, 1, 1, channels), factor))
    bias = constant(f"{name}/bias", np.full(channels, offset))
    options = POINTWISE | {"depth_multiplier": 1, "fused_activation_function": activation}
    return Operator("DEPTHWISE_CONV_2D", [x, weights, bias], [result], options)
