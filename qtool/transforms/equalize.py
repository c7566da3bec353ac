"""Lets every channel of a tensor use more of the one range that they all share.

A channel is multiplied by a factor in the layer that writes it, and divided again in the layers that read it.
Operators in between must commute with positive factors; channels that they join get the same one.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor
from qtool.transforms import layers
from qtool.transforms.observations import Observations

MAX_FACTOR = 128.0
# Other data will reach further than the calibration data did, above all in channels that are seldom active.
HEADROOM = 1.25

_COMMUTING_ACTIVATIONS = ("NONE", "RELU", "RELU6")
_CHANNELWISE = (
    "RELU",
    "LEAKY_RELU",
    "PRELU",
    "AVERAGE_POOL_2D",
    "MAX_POOL_2D",
    "RESIZE_BILINEAR",
    "RESIZE_NEAREST_NEIGHBOR",
    "SPACE_TO_BATCH_ND",
    "BATCH_TO_SPACE_ND",
)


class _Channels:
    """Numbers every channel of every tensor, and joins those that must share a factor. Group 0 may not be scaled."""

    def __init__(self, tensors: list[Tensor]) -> None:
        starts = np.cumsum([1, *(tensor.shape[-1] for tensor in tensors)]).tolist()
        self._numbers = {tensor: range(starts[i], starts[i + 1]) for i, tensor in enumerate(tensors)}
        self._parent = list(range(starts[-1]))

    def join(self, first: Tensor, second: Tensor, offset: int = 0) -> None:
        """Channel c of `first` is channel c + offset of `second`."""
        if first in self._numbers and second in self._numbers:
            for one, other in zip(self._numbers[first], self._numbers[second][offset:], strict=False):
                self._unite(one, other)
        else:
            self.freeze(first, second)

    def freeze(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            for number in self._numbers.get(tensor, ()):
                self._unite(number, 0)

    def groups(self) -> tuple[dict[Tensor, Array], int]:
        roots = np.array([self._root(number) for number in range(len(self._parent))])
        return {tensor: roots[numbers.start : numbers.stop] for tensor, numbers in self._numbers.items()}, len(roots)

    def _root(self, number: int) -> int:
        while self._parent[number] != number:
            self._parent[number] = number = self._parent[self._parent[number]]
        return number

    def _unite(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self._parent[high] = low


def equalize(graph: Graph, seen: Observations, keep: Set[Tensor] = frozenset(), per_tensor: bool = False) -> None:
    """The tensors in `keep` stay as they are. `per_tensor` says that each layer's weights will share one scale."""
    tensors = [t for t in graph.producers() if t in seen.channels and np.isfinite(seen.ranges[t]).all()]
    channels = _Channels(tensors)
    channels.freeze(*graph.outputs, *keep)
    for op in graph.operators:
        _connect(op, channels, seen)
    groups, count = channels.groups()
    groups = {tensor: numbers for tensor, numbers in groups.items() if numbers.any()}
    factors = _choose_factors(graph, seen, groups, count, per_tensor)
    for op in filter(layers.is_layer, graph.operators):
        if layers.input_of(op) in groups:
            layers.scale_inputs(op, 1 / factors[groups[layers.input_of(op)]])
        if op.outputs[0] in groups:
            layers.scale_outputs(op, factors[groups[op.outputs[0]]])
    for tensor, numbers in groups.items():
        rescale(tensor, factors[numbers], seen)
    graph.tidy()


def rescale(tensor: Tensor, factors: Array, seen: Observations) -> None:
    """Notes that a tensor's channels now hold their old values times these factors."""
    if tensor in seen.channels:
        lows, highs = seen.channels[tensor]
        seen.set_channels(tensor, lows * factors, highs * factors)
    if origin := tensor.origin:
        tensor.origin = origin._replace(factors=factors if origin.factors is None else origin.factors * factors)


def storable(factors: Array) -> Array:
    """The model's metadata holds factors as float16, so only those are used."""
    return factors.astype(np.float16).astype(np.float32)


def _connect(op: Operator, channels: _Channels, seen: Observations) -> None:
    if layers.is_layer(op):
        if not layers.reads_channels(op):
            channels.freeze(layers.input_of(op))
        if op.activation not in _COMMUTING_ACTIVATIONS:
            channels.freeze(*op.outputs)
    elif op.kind != "SHAPE":
        carriers = _carriers(op, seen) if op.activation in _COMMUTING_ACTIVATIONS else {}
        for position, tensor in enumerate(op.inputs):
            if position in carriers and tensor:
                channels.join(tensor, op.outputs[0], carriers[position])
            elif tensor:
                channels.freeze(tensor)
        if not carriers:
            channels.freeze(*op.outputs)


def _carriers(op: Operator, seen: Observations) -> dict[int, int]:
    """The inputs whose factors carry over to the output, each with the output channel at which it starts."""
    if len(op.outputs) != 1 or not op.operands or not op.outputs[0].shape:
        return {}
    rank, width = len(op.outputs[0].shape), op.outputs[0].shape[-1]
    matching = [i for i, tensor in enumerate(op.inputs) if tensor and tensor.shape[-1:] == (width,)]
    settings = op.input(1)
    numbers = settings.array().reshape(-1) if settings and settings.is_constant and "int" in settings.dtype else None
    if op.kind in _CHANNELWISE or (op.kind in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS") and 0 in matching):
        return {0: 0}
    if op.kind in ("ADD", "SUB", "MAXIMUM", "MINIMUM") and len(matching) == 2:
        return {0: 0, 1: 0}
    if op.kind == "MUL" and op.inputs[0] is not op.inputs[1]:
        # Of a gate and what it gates, the larger carries the factors.
        variables = [i for i in matching if not op.operand(i).is_constant and op.operand(i) in seen.ranges]
        return {max(variables, key=lambda i: op.operand(i).size): 0} if variables else {}
    if op.kind in ("MEAN", "SUM", "REDUCE_MAX") and numbers is not None and (source_rank := len(op.operand(0).shape)):
        return {} if source_rank - 1 in numbers % source_rank else {0: 0}
    if op.kind == "PAD" and numbers is not None:
        return {0: int(numbers[-2])}
    if op.kind == "CONCATENATION":
        along_channels = op.options.get("axis", 0) % rank == rank - 1
        starts = np.cumsum([0, *(tensor.shape[-1] * along_channels for tensor in op.operands)])
        return dict(enumerate(starts[:-1].tolist()))
    return {}


def _choose_factors(
    graph: Graph, seen: Observations, groups: dict[Tensor, Array], count: int, per_tensor: bool
) -> Array:
    room = np.full(count, MAX_FACTOR)
    for tensor, numbers in groups.items():
        np.minimum.at(room, numbers, _room(*seen.channels[tensor]))
    all_layers = list(filter(layers.is_layer, graph.operators))
    for op in all_layers if per_tensor else ():
        if op.outputs[0] in groups:
            weights = np.moveaxis(layers.weights_of(op).real(), layers.role_of(op).axis(op), 0)
            peaks = np.abs(weights).reshape(len(weights), -1).max(axis=1)
            np.minimum.at(room, groups[op.outputs[0]], _room(-peaks, peaks))
    room[0] = 1
    factors = room.copy()
    for op in all_layers:
        if (source := layers.input_of(op)) in groups and (per_tensor or op.kind != "DEPTHWISE_CONV_2D"):
            np.minimum.at(factors, groups[source], _balanced(op, room[groups[source]]))
    return storable(np.maximum(factors, 1))


def _room(lows: Array, highs: Array) -> Array:
    """How far each channel can grow within the range of them all. So a RELU6 clips nothing that was seen."""
    with np.errstate(divide="ignore", invalid="ignore", over="ignore"):
        below = np.where(lows < 0, lows.min() / lows, np.inf)
        above = np.where(highs > 0, highs.max() / highs, np.inf)
    room = np.minimum(below, above)
    return np.where(np.isfinite(room), np.clip(room / HEADROOM, 1, MAX_FACTOR), np.where(highs == lows, 4, MAX_FACTOR))


def _balanced(reader: Operator, room: Array) -> Array:
    """Growing a channel shrinks the weights that read it. The geometric mean makes the sum of both errors least."""
    weights = layers.weights_of(reader).real()
    axis = layers.role_of(reader).axis(reader)
    if reader.kind != "DEPTHWISE_CONV_2D":  # each row has a scale of its own, so only proportions within it count
        peaks = np.abs(weights).max(axis=tuple(range(axis + 1, weights.ndim)), keepdims=True)
        weights = weights / np.maximum(peaks, 1e-30)
    by_channel = np.square(weights).reshape(-1, len(room), weights.shape[-1] // len(room))
    strength = np.sqrt(by_channel.mean(axis=(0, 2)))
    return np.asarray(np.sqrt(room * strength / max((strength / room).max(), 1e-30)))
