"""Folds the rescaling of an input, such as (pixels - mean) / std, into the first layer.

Each tensor that disappears is one rounding less, and one pass less over the largest tensor of a small model.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.canonicalize.fuse import as_affine
from qtool.transforms.editing import sole_readers
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import weight_groups

# The layer will read the raw input, on one scale. That may cost it one bit, from unlike factors or from an offset.
_MOST_UNEVEN = 2.0


def fold_input_scaling(model: Model, stats: Statistics, keep: Set[Tensor]) -> None:
    unshared = {group.layers[0] for group in weight_groups(model) if group.is_editable and len(group.layers) == 1}
    for graph in model.entry_graphs():
        for source in graph.inputs:
            if source in stats.ranges:
                _fold(graph, source, unshared, stats, keep)


def _fold(graph: Graph, source: Tensor, unshared: set[Operator], stats: Statistics, keep: Set[Tensor]) -> None:
    only_reader, tensor, chain = sole_readers(graph, keep - {source}), source, list[Operator]()
    factors, offsets = np.ones(1), np.zeros(1)
    while op := only_reader.get(tensor):
        if op.activation != "NONE" or not (affine := as_affine(op, tensor, len(tensor.shape) - 1)):
            (low, high), sizes = stats.ranges[source], np.abs(factors)
            is_even = sizes.max() < _MOST_UNEVEN * sizes.min() and max(high, 0) - min(low, 0) <= _MOST_UNEVEN * (
                high - low
            )
            if chain and is_even and op in unshared and layers.input_of(op) is tensor and layers.reads_channels(op):
                _into_layer(graph, source, chain, op, factors, offsets, stats)
            return
        factors, offsets = factors * affine[0], offsets * affine[0] + affine[1]
        chain, tensor = [*chain, op], op.outputs[0]


def _into_layer(
    graph: Graph,
    source: Tensor,
    chain: list[Operator],
    layer: Operator,
    factors: Array,
    offsets: Array,
    stats: Statistics,
) -> None:
    """An offset stays outside a layer that pads, whose border would otherwise get it too."""
    ones, shifts, steps = np.ones(layers.input_channels(layer)), offsets / factors, []
    if offsets.any() and _pads(layer):
        if len(chain) == 1:
            return
        shifted = layers.input_of(layer).replace(name=f"{source.name}/shifted", origin=None)
        steps, (low, high) = (
            [Operator("ADD", [source, constant(f"{source.name}/shift", shifts)], [shifted])],
            stats.ranges[source],
        )
        stats.set_range(shifted, (low + float(shifts.min()), high + float(shifts.max())))
        source = shifted
    elif offsets.any():
        weights = layers.weights_of(layer).real()
        products = layers.by_input_channel(layer, weights) * (ones * offsets).reshape(
            layers.conv_groups(layer), 1, -1, 1
        )
        by_output = np.moveaxis(products.reshape(weights.shape), layers.role_of(layer).axis(layer), 0)
        layers.add_to_bias(layer, by_output.reshape(len(by_output), -1).sum(axis=1))
    layers.scale_inputs(layer, (ones * factors).astype(np.float32))
    layer.inputs[layers.input_position(layer)] = source
    graph.operators = [*steps, *(op for op in graph.operators if op not in chain)]
    graph.tidy()


def _pads(layer: Operator) -> bool:
    filter_shape = layers.weights_of(layer).shape[1:-1]
    return layer.kind == "TRANSPOSE_CONV" or (
        max(filter_shape, default=1) > 1 and layer.options.get("padding") != "VALID"
    )
