"""Lets every channel of a tensor use more of the one range that they all share."""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.transforms import layers
from qtool.transforms.channels.groups import ChannelGroups, apply_factors, channel_groups, storable
from qtool.transforms.channels.tracer import ceiling, is_excitation
from qtool.transforms.last_stage import ahead_of_a_global_average
from qtool.transforms.statistics import Statistics
from qtool.transforms.tails import cautious_reach, channel_reach

MAX_FACTOR = 1024.0
# Growing a channel shrinks the weights that read it. An exponent of 0.5 would make the sum of both errors least, but
# compensated rounding removes most of the weights' share.
_BALANCE = 0.3
_DWARFING = 4.0  # from this ratio on, channels shrink for the sake of those that cannot grow
_ENOUGH_SAMPLES = 64
# Of the positive end. More lets small channels grow further, and takes codes from all: this costs a third of a bit.
_NEGATIVE_SHARE = 0.25


def equalize(
    model: Model, stats: Statistics, keep: Set[Tensor] = frozenset(), per_tensor: bool = False
) -> list[Tensor]:
    """The tensors in `keep` stay as they are. `per_tensor` says that each layer's weights will share one scale.

    Returns the tensors whose ranges are now only loose bounds, because their channels were not measured.
    """
    ceilings = {op.outputs[0]: limit for op in model.operators() if (limit := ceiling(op)) < np.inf}
    loose = [] if per_tensor else _open_gates(model, stats, keep, ceilings)
    channels = channel_groups(model, stats, keep)
    loose += apply_factors(model, stats, channels, _shrinks(stats, channels, ceilings.keys()))
    grown = apply_factors(model, stats, channels, _growths(model, stats, channels, ceilings, per_tensor))
    return list(dict.fromkeys(loose + grown))


def _open_gates(model: Model, stats: Statistics, keep: Set[Tensor], ceilings: dict[Tensor, float]) -> list[Tensor]:
    """Squeeze-and-excitation damps the large channels, so that the small ones fill its product and cannot grow.

    Once every gate opens as wide as the others, the product is as uneven as the features, and one factor suits both.
    """
    if not (products := {op.outputs[0] for op in model.operators() if is_excitation(op)}):
        return []
    channels = channel_groups(model, stats, keep, through_gates=True)
    written = {op.outputs[0] for op in model.operators() if layers.is_layer(op)}
    factors = np.ones(channels.total)
    for family in channels.families():
        if own := products.intersection(family):
            gates = [tensor for tensor in family if tensor.size < min(product.size for product in own)]
            if gates and written.intersection(family) <= set(gates):  # else a residual sum would become uneven
                room = np.full(channels.total, np.inf)
                for gate in gates:
                    own_room = _tensor_room(gate, channel_reach(gate, stats), stats, ceilings.get(gate, np.inf))
                    np.minimum.at(room, channels.numbers[gate], own_room)
                factors = np.where(np.isfinite(room), room, factors)
    factors[0] = 1
    return apply_factors(model, stats, channels, _with_doubt(factors, stats))


def _shrinks(stats: Statistics, channels: ChannelGroups, capped: Set[Tensor]) -> Array:
    """Small channels that cannot grow, such as an input's, may be concatenated with large ones. Those shrink instead.

    A whole family shrinks by one power of two, which leaves its other tensors as even as they were.
    """
    factors = np.ones(channels.total, np.float32)
    for family in channels.families():
        ratios = []
        for tensor in (tensor for tensor in family if not channels.numbers[tensor].all()):
            reach, free = channel_reach(tensor, stats).max(axis=0), channels.numbers[tensor] > 0
            ratios += [reach[free].max() / reach[~free].max()] if reach[~free].any() else []
        if min(ratios, default=0) >= _DWARFING and capped.isdisjoint(family):
            for tensor in family:
                factors[channels.numbers[tensor]] = 2.0 ** -np.floor(np.log2(min(*ratios, MAX_FACTOR)))
    factors[0] = 1
    return factors


def _growths(
    model: Model, stats: Statistics, channels: ChannelGroups, ceilings: dict[Tensor, float], per_tensor: bool
) -> Array:
    groups, room = channels.numbers, np.full(channels.total, MAX_FACTOR)
    all_layers = list(filter(layers.is_layer, model.operators()))
    last_stage = {tensor for graph in model.graphs for tensor in ahead_of_a_global_average(graph)}
    first = next((at for at, op in enumerate(all_layers) if op.outputs[0] in last_stage), 0)
    # The averages too, and the units of dense layers, of which each answers to few samples.
    late = (tensor for tensor in groups if tensor in last_stage or tensor.size == tensor.shape[-1])
    rectified = {tensor for tensor in late if tensor in stats.top_k_peaks and stats.ranges[tensor][0] >= 0}
    importance = _importance(all_layers[first:] if rectified else [], channels)
    for tensor, numbers in groups.items():
        is_cautious = tensor in rectified and importance[numbers].any()
        reach = cautious_reach(tensor, stats, importance[numbers]) if is_cautious else channel_reach(tensor, stats)
        np.minimum.at(room, numbers, _tensor_room(tensor, reach, stats, ceilings.get(tensor, np.inf)))
    for op in all_layers if per_tensor else ():
        if op.outputs[0] in groups:
            peaks = np.abs(layers.by_output_channel(op)).max(axis=1)
            np.minimum.at(room, groups[op.outputs[0]], _room(peaks[None], np.inf))
    room[0] = 1
    factors = room.copy()
    for op in all_layers:
        if (read := channels.read_by(op)) is not None and (per_tensor or op.kind != "DEPTHWISE_CONV_2D"):
            np.minimum.at(factors, read, _balanced(op, room[read]))
    return _with_doubt(factors, stats)


def _importance(last_layers: list[Operator], channels: ChannelGroups) -> Array:
    """What a squared error in each group costs, by the weights on the way to the outputs. Only proportions count."""
    importance = np.zeros(channels.total)
    for op in reversed(last_layers):
        if (read := channels.read_by(op)) is not None:
            weights, axis = layers.weights_of(op).real(), layers.role_of(op).axis(op)
            later = importance[channels.numbers[op.outputs[0]]] if op.outputs[0] in channels.numbers else np.zeros(1)
            later = (later if later.any() else later + 1).astype(np.float32)
            costs = np.square(weights) * later.reshape([-1 if at == axis else 1 for at in range(weights.ndim)])
            own = layers.by_input_channel(op, costs).sum(axis=(1, 3)).reshape(-1)
            np.add.at(importance, read, own / max(own.max(), 1e-30))
            importance[0] = 0
    return importance


def _with_doubt(factors: Array, stats: Statistics) -> Array:
    """In a few samples a channel may look small by chance, and would be clipped on other data."""
    doubt = np.clip(_ENOUGH_SAMPLES / stats.samples, 1, 4) ** 0.25
    return storable(np.maximum(factors / doubt, 1))


def _tensor_room(tensor: Tensor, reach: Array, stats: Statistics, ceiling: float) -> Array:
    if tensor in stats.flat_below:
        reach[0] = np.minimum(reach[0], -stats.flat_below[tensor])
    # After a swish all channels reach the same low end, so none could grow unless that end of the range moves out.
    return _room(reach, ceiling, np.array([[_NEGATIVE_SHARE * reach[1].max()], [0]]))


def _room(reach: Array, ceiling: float, least: Array | float = 0.0) -> Array:
    """How far each channel can grow within the range of them all. So a RELU6 clips nothing that is expected."""
    limits = np.minimum(np.maximum(reach.max(axis=1, keepdims=True), least), ceiling)
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        room = np.where(reach > 0, limits / reach, np.inf).min(axis=0)
    return np.asarray(np.clip(room, 1, MAX_FACTOR))


def _balanced(reader: Operator, room: Array) -> Array:
    """The factors that this reader would like: all the room where its weights are large, less where they are small."""
    weights = layers.weights_of(reader).real()
    axis = layers.role_of(reader).axis(reader)
    if reader.kind != "DEPTHWISE_CONV_2D":  # each row has a scale of its own, so only proportions within it count
        peaks = np.abs(weights).max(axis=tuple(range(axis + 1, weights.ndim)), keepdims=True)
        weights = weights / np.maximum(peaks, 1e-30)
    strength = np.sqrt(layers.by_input_channel(reader, np.square(weights)).mean(axis=(1, 3))).reshape(-1)
    return np.asarray(room * (strength / room / max((strength / room).max(), 1e-30)) ** _BALANCE)
