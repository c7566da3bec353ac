"""Which channels can be multiplied by a positive factor without changing the result, and which must share it.

A channel is multiplied in the layer that writes it, and divided again in the layers that read it. Operators in between
must commute with the factor.
"""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor
from qtool.transforms import layers
from qtool.transforms.observations import Observations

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


class ChannelGroups(NamedTuple):
    numbers: dict[Tensor, Array]  # each channel's group; group 0 must keep a factor of 1
    total: int

    def families(self) -> list[list[Tensor]]:
        """The tensors, with those that have a group in common put together."""
        families: list[tuple[set[int], list[Tensor]]] = []
        for tensor, numbers in self.numbers.items():
            groups, tensors = set(numbers.tolist()) - {0}, [tensor]
            for other in [family for family in families if family[0] & groups]:
                families.remove(other)
                groups, tensors = groups | other[0], other[1] + tensors
            families.append((groups, tensors))
        return [tensors for _, tensors in families]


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

    def join_flattened(self, image: Tensor, flat: Tensor) -> None:
        """The channels of `image` come round again and again in `flat`."""
        for offset in range(0, flat.shape[-1], image.shape[-1]):
            self.join(image, flat, offset)

    def freeze(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            for number in self._numbers.get(tensor, ()):
                self._unite(number, 0)

    def groups(self) -> ChannelGroups:
        roots = np.array([self._root(number) for number in range(len(self._parent))])
        by_tensor = {tensor: roots[numbers.start : numbers.stop] for tensor, numbers in self._numbers.items()}
        return ChannelGroups({tensor: numbers for tensor, numbers in by_tensor.items() if numbers.any()}, len(roots))

    def _root(self, number: int) -> int:
        while self._parent[number] != number:
            self._parent[number] = number = self._parent[self._parent[number]]
        return number

    def _unite(self, one: int, other: int) -> None:
        low, high = sorted((self._root(one), self._root(other)))
        self._parent[high] = low


def channel_groups(graph: Graph, seen: Observations, keep: Set[Tensor]) -> ChannelGroups:
    """The tensors in `keep` may not be scaled."""
    channels = _Channels([t for t in graph.producers() if t in seen.channels and np.isfinite(seen.ranges[t]).all()])
    channels.freeze(*graph.outputs, *keep)
    for op in graph.operators:
        _connect(op, channels, seen)
    return channels.groups()


def apply_factors(graph: Graph, seen: Observations, channels: ChannelGroups, factors: Array) -> None:
    """`factors` has an entry for each group."""
    changed = {
        tensor: factors[numbers] for tensor, numbers in channels.numbers.items() if (factors[numbers] != 1).any()
    }
    for op in filter(layers.is_layer, graph.operators):
        if layers.input_of(op) in changed:
            layers.scale_inputs(op, 1 / changed[layers.input_of(op)])
        if op.outputs[0] in changed:
            layers.scale_outputs(op, changed[op.outputs[0]])
    for op in graph.operators:
        if (pair := _with_channel_constant(op)) and (pair[0] in changed or op.outputs[0] in changed):
            fixed, undone = op.operand(pair[1]), changed.get(pair[0], 1) if op.kind == "MUL" else 1
            op.inputs[pair[1]] = layers.with_values(fixed, fixed.real() * changed.get(op.outputs[0], 1) / undone)
    for tensor, own in changed.items():
        rescale(tensor, own, seen)
    graph.tidy()


def rescale(tensor: Tensor, factors: Array, seen: Observations) -> None:
    """Notes that a tensor's channels now hold their old values times these factors."""
    if tensor in seen.channels:
        lows, highs = seen.channels[tensor]
        seen.set_channels(tensor, lows * factors, highs * factors)
    if tensor in seen.tails:
        seen.tails[tensor] = seen.tails[tensor] * factors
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
    elif _flattens(op):
        channels.join_flattened(op.operand(0), op.outputs[0])
    elif pair := _with_channel_constant(op):
        if op.kind != "MUL":  # a product's constant can make up for any factors on either side
            channels.join(pair[0], op.outputs[0])
    elif op.kind != "SHAPE":
        carriers = _carriers(op, seen) if op.activation in _COMMUTING_ACTIVATIONS else {}
        for position, tensor in enumerate(op.inputs):
            if position in carriers and tensor:
                channels.join(tensor, op.outputs[0], carriers[position])
            elif tensor:
                channels.freeze(tensor)
        if not carriers:
            channels.freeze(*op.outputs)


def _flattens(op: Operator) -> bool:
    if op.kind != "RESHAPE" or not (op.operand(0).shape and op.outputs[0].shape and op.outputs[0].size):
        return False
    return op.outputs[0].shape[-1] % op.operand(0).shape[-1] == 0


def _with_channel_constant(op: Operator) -> tuple[Tensor, int] | None:
    """For arithmetic with one constant for each channel: the other operand, and the constant's position."""
    if op.kind in ("ADD", "SUB", "MUL") and op.activation in _COMMUTING_ACTIVATIONS:
        for position, (fixed, other) in enumerate((op.operands, op.operands[::-1])):
            width = other.shape[-1:]
            if layers.is_float_constant(fixed) and not other.is_constant and fixed.shape[-1:] == width == (fixed.size,):
                return (other, position) if fixed.size > 1 else None
    return None


def _carriers(op: Operator, seen: Observations) -> dict[int, int]:
    """The inputs whose factors carry over to the output, each with the output channel at which it starts."""
    if len(op.outputs) != 1 or not op.operands or not op.outputs[0].shape:
        return {}
    rank, width = len(op.outputs[0].shape), op.outputs[0].shape[-1]
    matching = [i for i, tensor in enumerate(op.inputs) if tensor and tensor.shape[-1:] == (width,)]
    settings = op.input(1)
    numbers = settings.array().reshape(-1) if settings and settings.is_constant and "int" in settings.dtype else None
    if op.kind in _CHANNELWISE or (op.kind in ("SQUEEZE", "EXPAND_DIMS") and 0 in matching):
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
