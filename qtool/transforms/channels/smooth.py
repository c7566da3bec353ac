"""Evens out the channels where an integer layer meets wider operators, as a transformer's outlier channels need.

The wide side has the precision to spare, so a MUL there applies the factors that the layer's weights undo.
"""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.channels.groups import rescale, storable
from qtool.transforms.statistics import Statistics

_UNEVEN = 3.0  # the largest channel over the median one
_MAX_FACTOR = 256.0
_MIN_ROWS = 1000  # with fewer, which channels peak is mostly chance


def smooth(graph: Graph, stats: Statistics, is_wide: Callable[[Operator], bool]) -> dict[Operator, Operator]:
    """Returns each new MUL, with the wide neighbour whose precision it should have."""
    producers, readers = graph.producers(), graph.consumers()
    neighbours: dict[Operator, Operator] = {}
    operators = []
    settled = {op.outputs[0] for op in graph.operators if op.kind == "SOFTMAX"}  # any entry of a row can be its peak

    def is_narrow_layer(op: Operator) -> bool:
        return layers.is_layer(op) and not is_wide(op)

    for op in graph.operators:
        before, after = [], []
        if is_narrow_layer(op):
            source, result = layers.input_of(op), op.outputs[0]
            if source in producers and is_wide(producers[source]) and source not in settled:
                settled.add(source)
                users = [user for user in readers[source] if is_narrow_layer(user) and layers.reads_channels(user)]
                before = _smooth_input(source, users, stats)
                neighbours |= dict.fromkeys(before, producers[source])
            if op.activation in ("NONE", "RELU") and readers[result] and all(map(is_wide, readers[result])):
                after = _smooth_output(op, stats) if result not in graph.outputs else []
                neighbours |= dict.fromkeys(after, readers[result][0])
        operators += [*before, op, *after]
    graph.operators = operators
    graph.tidy()
    return neighbours


def _uneven_peaks(tensor: Tensor, stats: Statistics) -> Array | None:
    """Each channel's peak over the median one's."""
    if tensor not in stats.channels or not np.isfinite(stats.ranges[tensor]).all():
        return None
    if stats.samples * tensor.size < _MIN_ROWS * tensor.shape[-1]:
        return None
    peaks = np.maximum(-stats.channels[tensor][0], stats.channels[tensor][1])
    typical = np.median(peaks)
    return np.minimum(peaks / typical, _MAX_FACTOR) if peaks.max() > _UNEVEN * typical > 0 else None


def _smooth_input(source: Tensor, users: list[Operator], stats: Statistics) -> list[Operator]:
    """The square root shares the difficulty between the activations and the weights."""
    peaks = _uneven_peaks(source, stats)
    if peaks is None or not users:
        return []
    factors = storable(1 / np.sqrt(np.maximum(peaks, 0.25)))
    smoothed = _scaled_twin(source, factors, stats)
    for user in users:
        layers.scale_inputs(user, 1 / factors)
        user.inputs[layers.input_position(user)] = smoothed
    return [Operator("MUL", [source, constant(f"{source.name}/smoothing", factors)], [smoothed])]


def _smooth_output(op: Operator, stats: Statistics) -> list[Operator]:
    """Each row has a scale of its own, so this costs the weights nothing. Small channels are left some headroom."""
    result = op.outputs[0]
    peaks = _uneven_peaks(result, stats)
    if peaks is None:
        return []
    factors = storable(1 / np.maximum(peaks, 1.25))
    op.outputs = [_scaled_twin(result, factors, stats)]
    layers.scale_outputs(op, factors)
    return [Operator("MUL", [op.outputs[0], constant(f"{result.name}/restoring", 1 / factors)], [result])]


def _scaled_twin(tensor: Tensor, factors: Array, stats: Statistics) -> Tensor:
    twin = tensor.replace(name=f"{tensor.name}/smoothed")
    stats.set_channels(twin, *stats.channels[tensor])
    rescale(twin, factors, stats)
    if tensor in stats.margins:
        stats.margins[twin] = stats.margins[tensor]
    return twin
