"""Folds the rescaling of an input, such as (pixels - mean) / std, into the first layer.

Each tensor that disappears is one rounding less, and one pass less over the largest tensor of a small model.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor, constant
from qtool.operators import Range
from qtool.transforms import layers
from qtool.transforms.canonicalize.fuse import affine_step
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
    """An offset stays outside a layer that pads, whose border would otherwise get it too."""
    only_reader, scaled, chain = sole_readers(graph, keep - {source}), source, list[Operator]()
    factors, offsets = np.ones(1), np.zeros(1)
    while (op := only_reader.get(scaled)) and (step := affine_step(op)):
        factors, offsets = factors * step[1], offsets * step[1] + step[2]
        chain, scaled = [*chain, op], op.outputs[0]
    if not (op and chain and op in unshared and layers.input_of(op) is scaled and layers.reads_channels(op)):
        return
    if not _is_even(stats.ranges[source], factors):
        return
    ones, steps = np.ones(layers.input_channels(op)), []
    if offsets.any() and _pads(op):
        if len(chain) == 1:
            return
        (low, high), shifts = stats.ranges[source], offsets / factors
        shifted = scaled.replace(name=f"{source.name}/shifted", origin=None)
        steps.append(Operator("ADD", [source, constant(f"{source.name}/shift", shifts)], [shifted]))
        stats.set_range(shifted, (low + float(shifts.min()), high + float(shifts.max())))
        source = shifted
    elif offsets.any():
        layers.shift_inputs(op, ones * offsets)
    layers.scale_inputs(op, (ones * factors).astype(np.float32))
    op.inputs[layers.input_position(op)] = source
    graph.operators = [*steps, *(other for other in graph.operators if other not in chain)]
    graph.tidy()


def _is_even(extremes: Range, factors: Array) -> bool:
    (low, high), sizes = extremes, np.abs(factors)
    return sizes.max() < _MOST_UNEVEN * sizes.min() and max(high, 0) - min(low, 0) <= _MOST_UNEVEN * (high - low)


def _pads(layer: Operator) -> bool:
    has_window = max(layers.weights_of(layer).shape[1:-1], default=1) > 1
    return layer.kind == "TRANSPOSE_CONV" or (has_window and layer.options.get("padding") != "VALID")
