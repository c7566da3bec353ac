"""Evens out the channels where an integer layer meets wider operators, as a transformer's outlier channels need.

The wide side has the precision to spare, so a MUL there applies the factors that the layer's weights undo.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Container, Sequence

import numpy as np

from qtool.model import Array, Model, Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.channels.groups import rescale, storable
from qtool.transforms.last_stage import ahead_of_a_global_average
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import WeightGroup, weight_groups

_UNEVEN = 3.0  # the largest channel over the median one; below this, a MUL wins back under two bits
_MAX_FACTOR = 256.0
_MIN_ROWS = 1000  # with fewer, which channels peak is mostly chance


def smooth(
    model: Model, stats: Statistics, is_wide: Callable[[Operator], bool], on_grid: Container[Operator] = ()
) -> dict[Operator, Operator]:
    """Returns each new MUL, with the wide neighbour whose precision it should have.

    The inputs of layers `on_grid` stay, since a factor for each column would take the weights off it.
    """
    producers = {tensor: op for op in model.operators() for tensor in op.outputs}
    readers = {tensor: ops for graph in model.graphs for tensor, ops in graph.consumers().items()}
    outputs = {tensor for graph in model.graphs for tensor in graph.outputs}
    # An average cancels their rounding errors, and a channel that looks small would clip for a class that was not seen.
    averaged = {tensor for graph in model.graphs for tensor in ahead_of_a_global_average(graph)}
    groups = [group for group in weight_groups(model) if group.is_editable and not any(map(is_wide, group.layers))]

    def has_wide_input(op: Operator) -> bool:
        producer = producers.get(layers.input_of(op))
        if op in on_grid or layers.input_of(op) in averaged:
            return False
        # After a softmax, any entry of a row can be its peak.
        return producer is not None and is_wide(producer) and producer.kind != "SOFTMAX" and layers.reads_channels(op)

    def has_wide_output(op: Operator) -> bool:
        users = readers.get(op.outputs[0], [])
        commutes = op.activation in ("NONE", "RELU") and op.outputs[0] not in outputs and op.outputs[0] not in averaged
        return commutes and bool(users) and all(map(is_wide, users))

    neighbours: dict[Operator, Operator] = {}
    before: dict[Operator, Operator] = {}
    after: dict[Operator, Operator] = {}
    for users in _with_common_inputs([group for group in groups if all(map(has_wide_input, group.layers))]):
        for user, step in _smooth_inputs(users, stats).items():
            before[user], neighbours[step] = step, producers[step.operand(0)]
    for group in groups:
        for op, step in _smooth_outputs(group.layers, stats).items() if all(map(has_wide_output, group.layers)) else ():
            after[op], neighbours[step] = step, readers[step.outputs[0]][0]
    for graph in model.graphs:
        steps = (step for op in graph.operators for step in (before.get(op), op, after.get(op)) if step)
        graph.operators = list(dict.fromkeys(steps))  # layers that read one tensor share the MUL before them
        graph.tidy()
    return neighbours


def _with_common_inputs(groups: Sequence[WeightGroup]) -> list[list[Operator]]:
    """The layers that must get the same factors, because they share weights or an input."""
    merged: list[tuple[set[Tensor], list[Operator]]] = []
    for group in groups:
        sources, users = set(map(layers.input_of, group.layers)), group.layers
        for other in [each for each in merged if each[0] & sources]:
            merged.remove(other)
            sources, users = sources | other[0], other[1] + users
        merged.append((sources, users))
    return [users for _, users in merged]


def _uneven_peaks(tensors: Collection[Tensor], stats: Statistics) -> Array | None:
    """Each channel's peak in any of the tensors, over the median channel's."""
    if not all(tensor in stats.channels and np.isfinite(stats.ranges[tensor]).all() for tensor in tensors):
        return None
    if stats.samples * sum(tensor.size // tensor.shape[-1] for tensor in tensors) < _MIN_ROWS:
        return None
    peaks = np.abs([stats.channels[tensor] for tensor in tensors]).max(axis=(0, 1))
    typical = np.median(peaks)
    return np.minimum(peaks / typical, _MAX_FACTOR) if peaks.max() > _UNEVEN * typical > 0 else None


def _smooth_inputs(users: list[Operator], stats: Statistics) -> dict[Operator, Operator]:
    """Returns the MUL ahead of each user. The square root shares the difficulty between activations and weights."""
    sources = dict.fromkeys(map(layers.input_of, users))
    if (peaks := _uneven_peaks(sources, stats)) is None:
        return {}
    factors = storable(1 / np.sqrt(np.maximum(peaks, 0.25)))
    steps = {
        source: Operator(
            "MUL", [source, constant(f"{source.name}/smoothing", factors)], [_scaled_twin(source, factors, stats)]
        )
        for source in sources
    }
    ahead = {user: steps[layers.input_of(user)] for user in users}
    for user, step in ahead.items():
        layers.scale_inputs(user, 1 / factors)
        user.inputs[layers.input_position(user)] = step.outputs[0]
    return ahead


def _smooth_outputs(ops: list[Operator], stats: Statistics) -> dict[Operator, Operator]:
    """Each row has a scale of its own, so this costs the weights nothing. Small channels are left some headroom."""
    if (peaks := _uneven_peaks([op.outputs[0] for op in ops], stats)) is None:
        return {}
    factors, steps = storable(1 / np.maximum(peaks, 1.25)), {}
    for op in ops:
        result = op.outputs[0]
        op.outputs = [_scaled_twin(result, factors, stats)]
        layers.scale_outputs(op, factors)
        steps[op] = Operator("MUL", [op.outputs[0], constant(f"{result.name}/restoring", 1 / factors)], [result])
    return steps


def _scaled_twin(tensor: Tensor, factors: Array, stats: Statistics) -> Tensor:
    twin = tensor.replace(name=f"{tensor.name}/smoothed")
    stats.set_channels(twin, *stats.channels[tensor])
    rescale(twin, factors, stats)
    if tensor in stats.margins:
        stats.margins[twin] = stats.margins[tensor]
    return twin
