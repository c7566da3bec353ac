"""Follows each channel from the layer that writes it to those that read it, to find which must share a factor."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms import layers
from qtool.transforms.channels import layouts
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import WeightGroup

_ENDLESS = 1e9  # a padding this far below zero stands for minus infinity, which no factor changes


class Term(NamedTuple):
    """Arithmetic between a tensor and a constant that has values of its own for each index of an axis."""

    variable: Tensor
    position: int  # of the constant
    axis: int


def ceiling(op: Operator) -> float:
    """Where its result stops growing with its input, as RELU6 does at 6."""
    clamps = (record_of(kind) for kind in (op.kind, op.activation) if has_trait(kind, Trait.SCALE_COMMUTES))
    return min((record.flat_outside[1] for record in clamps if record.flat_outside), default=math.inf)


def is_excitation(op: Operator) -> bool:
    """The product of a feature map with one computed gate for each channel, as in squeeze-and-excitation."""
    if op.kind != "MUL" or any(tensor.is_constant for tensor in op.operands):
        return False
    gate, features = sorted(op.operands, key=lambda tensor: tensor.size)
    return gate.size < features.size and gate.size == math.prod(features.shape[:1] + features.shape[-1:])


def _channel_constant(op: Operator) -> Term | None:
    if has_trait(op, Trait.ARITHMETIC) and layers.activation_commutes(op):
        for position, (fixed, other) in enumerate((op.operands, op.operands[::-1])):
            axes = [axis for axis in range(-len(fixed.shape), 0) if fixed.shape[axis] > 1]
            if layers.is_float_constant(fixed) and not other.is_constant and axes:
                matches = -axes[-1] <= len(other.shape) and other.shape[axes[-1]] == fixed.shape[axes[-1]]
                # A product with a larger constant, such as a mask, carries its factors through unchanged.
                return Term(other, position, axes[-1]) if matches and (op.kind != "MUL" or len(axes) == 1) else None
    return None


def _final_gain(op: Operator) -> Term | None:
    """Of a composite such as a norm, whose last step is all that reads its constant for each channel."""
    if op.kind != "STABLEHLO_COMPOSITE" or len(op.operands) != 2 or len(op.outputs) != 1:
        return None
    (body,), gain = op.subgraphs.values(), op.operand(1)
    if not layers.is_float_constant(gain) or gain.shape != op.outputs[0].shape[-1:]:
        return None
    steps = [(step.kind, step.activation, step.outputs) for step in body.consumers()[body.inputs[1]]]
    return Term(op.operand(0), 1, -1) if steps == [("MUL", "NONE", body.outputs)] else None


class Tracer:
    """Numbers each layer's output channels, and unites the numbers that meet. A tensor without a layout is all 0."""

    def __init__(self, model: Model, stats: Statistics, through_gates: bool = False) -> None:
        """`through_gates` lets an excitation take its factors from the gate, and not from the feature map."""
        self._stats, self._through_gates = stats, through_gates
        self._readers = {tensor: ops for graph in model.graphs for tensor, ops in graph.consumers().items()}
        self._sides: dict[Operator, tuple[Array, Array]] = {}  # the numbers that each layer reads and writes
        self.layouts: dict[Tensor, Array] = {}
        self.terms: dict[Operator, Term] = {}
        self._parent = [0]

    def follow(self, op: Operator) -> None:
        results = self._results(op)
        if results is None:
            self.freeze(*op.operands)
        elif layers.activation_commutes(op):
            self.layouts.update(zip(op.outputs, results, strict=False))
        else:
            self._unite(results[0], np.zeros(1, int))
        if ceiling(op) < math.inf and not self.is_measured(op.outputs[0]):
            self.freeze(*op.outputs)  # nothing tells how far its channels are from the limit

    def tie(self, group: WeightGroup) -> None:
        """Layers that share weights get the same factors on each side, or none if those weights may not change."""
        frozen = (np.zeros(1, int),) * 2
        sides = [self._sides.get(op, frozen) for op in group.layers]
        for numbers in sides:
            for side, first in zip(numbers, sides[0] if group.is_editable else frozen, strict=True):
                self._unite(side, first)

    def freeze(self, *tensors: Tensor) -> None:
        for tensor in tensors:
            self._unite(self._layout(tensor), np.zeros(1, int))

    def roots(self) -> Array:
        """For each number, the lowest of those that it is united with. That is 0 if it may not be scaled."""
        roots = np.array(self._parent)
        while ((higher := roots[roots]) != roots).any():
            roots = higher
        return roots

    def is_measured(self, tensor: Tensor) -> bool:
        """Whether calibration saw the extremes of each channel, which it takes along the last axis."""
        if tensor not in self._stats.channels or not all(abs(end) < _ENDLESS for end in self._stats.ranges[tensor]):
            return False
        layout = self._layout(tensor)
        return layout.size == layout.shape[-1] and layouts.fits(layout, tensor)

    def _results(self, op: Operator) -> list[Array] | None:
        """The layouts of the outputs, or None if the operator does not commute with a factor."""
        if op.kind == "SHAPE":
            return []
        if not op.outputs or op.outputs[0].dtype != "float32" or not op.outputs[0].shape or not op.outputs[0].size:
            return None
        if layers.is_layer(op):
            return [self._through_layer(op)]
        if gain := _final_gain(op):
            self.terms[op] = gain
            self.freeze(gain.variable)
            return [layouts.along(self._new_numbers(op.outputs[0].shape[-1]), -1, len(op.outputs[0].shape))]
        if (term := _channel_constant(op)) and (term.axis == -1 or self._layout(term.variable).shape[term.axis] > 1):
            return [self._through_term(op, term)]
        if not any(tensor in self.layouts for tensor in op.operands):
            return None
        if layouts.moves_values(op):
            layout = self._layout(layouts.source_of(op))
            return layouts.moved(op, layout) or self._as_rows(op, layout)
        result = self._computed(op)
        return [result] if result is not None and layouts.fits(result, op.outputs[0]) else None

    def _through_layer(self, op: Operator) -> Array:
        source = layers.input_of(op)
        if source in self.layouts and layers.input_channels(op) in (source.shape[-1], self._layout(source).shape[-1]):
            read = self._confined_to(source, -1)
        else:
            self.freeze(source)
            read = np.zeros(1, int)
        written = self._new_numbers(layers.output_channels(op))
        self._sides[op] = read, written
        return layouts.along(written, -1, len(op.outputs[0].shape))

    def _through_term(self, op: Operator, term: Term) -> Array:
        self.terms[op] = term
        numbers = self._confined_to(term.variable, term.axis)
        if op.kind == "MUL":  # its constant can make up for any factors on either side
            numbers = self._new_numbers(term.variable.shape[term.axis])
        return layouts.along(numbers, term.axis, len(op.outputs[0].shape))

    def _as_rows(self, op: Operator, layout: Array) -> list[Array] | None:
        """With a dynamic batch, Keras reshapes a dense layer's input to two sizes that the file does not state."""
        if op.kind != "RESHAPE" or op.outputs[0].declared_shape != (-1, -1) or layout.size != layout.shape[-1]:
            return None
        readers = self._readers.get(op.outputs[0], [])
        whole_rows = all(r.kind == "FULLY_CONNECTED" and layers.input_channels(r) == layout.size for r in readers)
        return [layout.reshape(1, -1)] if whole_rows else None

    def _computed(self, op: Operator) -> Array | None:
        """The layout of the result, for an operator that does more than move the values of one input."""
        source, rank = op.operand(0), len(op.outputs[0].shape)
        if has_trait(op, Trait.SCALE_COMMUTES):
            self.freeze(*op.operands[1:])
            return self._layout(source)
        if has_trait(op, Trait.PER_CHANNEL):
            return layouts.along(self._confined_to(source, -1), -1, rank)
        if op.kind in ("ADD", "SUB", "MAXIMUM", "MINIMUM"):
            scaled = (tensor for tensor in op.operands if not tensor.is_constant or tensor.real().any())
            return self._shared(*(self._layout(tensor, rank) for tensor in scaled))
        if op.kind == "MUL":
            # One side carries the factors: the one that can, or else the larger.
            gated, gate = sorted(op.operands, key=lambda tensor: (self._is_frozen(tensor), -tensor.size))
            if self._through_gates and is_excitation(op):
                gate, gated = sorted(op.operands, key=lambda tensor: -tensor.size)
            self.freeze(gate)
            return self._layout(gated, rank)
        if op.kind == "BATCH_MATMUL" and not op.options.get("adj_y") and len(op.operand(1).shape) > 1:
            self.freeze(source)  # as in attention, each row of the result is a mix of the second operand's rows
            return self._shared_along(self._layout(op.operand(1), rank), (-2,))
        if op.kind == "CONCATENATION" and all(len(part.shape) == rank for part in op.operands):
            return self._concatenated(op.operands, op.options.get("axis", 0) % rank)
        if has_trait(op, Trait.SUMMARIZES) and op.operand(1).is_constant:
            axes = tuple({int(axis) % len(source.shape) for axis in op.operand(1).array().flat})
            layout = self._shared_along(self._layout(source), axes)
            return layout if rank == layout.ndim else layout.squeeze(axes)
        if has_trait(op, Trait.PADS) and all(tensor.is_constant for tensor in op.operands[1:]):
            fill = op.operand(2).real().item() if op.input(2) else 0
            return self._padded(source, op.operand(1).array()) if fill == 0 or fill <= -_ENDLESS else None
        return None

    def _concatenated(self, parts: list[Tensor], axis: int) -> Array:
        own = [self._layout(part) for part in parts]
        if axis < own[0].ndim - 1 and all(layout.shape[axis] == 1 for layout in own):
            return self._shared(*own)
        across = np.broadcast_shapes(*(layout.take([0], axis).shape for layout in own))
        shapes = [(*across[:axis], part.shape[axis], *across[axis + 1 :]) for part in parts]
        return np.concatenate(list(map(np.broadcast_to, own, shapes)), axis)

    def _padded(self, source: Tensor, amounts: Array) -> Array:
        """Added channels are free to follow whatever they meet later."""
        layout = self._layout(source)
        widths = [amount if length > 1 else (0, 0) for amount, length in zip(amounts, layout.shape, strict=True)]
        padded = np.pad(layout, np.array(widths), constant_values=-1)
        padded[padded < 0] = self._new_numbers(padded.size - layout.size)
        return padded

    def _layout(self, tensor: Tensor, rank: int = 0) -> Array:
        """With leading axes added up to `rank`, as broadcasting does."""
        layout = self.layouts.get(tensor, np.zeros((1,) * len(tensor.shape), int))
        return layout.reshape((1,) * (rank - layout.ndim) + layout.shape)

    def _is_frozen(self, tensor: Tensor) -> bool:
        return not any(map(self._root, self._layout(tensor).reshape(-1).tolist()))

    def _new_numbers(self, count: int) -> Array:
        first = len(self._parent)
        self._parent += range(first, first + count)
        return np.arange(first, first + count)

    def _confined_to(self, tensor: Tensor, axis: int) -> Array:
        """Lets a tensor's factors differ along this axis only, and returns its numbers there."""
        layout = np.moveaxis(self._layout(tensor), axis, -1)
        return self._shared_along(layout, tuple(range(layout.ndim - 1))).reshape(-1)

    def _shared_along(self, layout: Array, axes: tuple[int, ...]) -> Array:
        lowest: Array = layout.min(axis=axes, keepdims=True)
        self._unite(layout, lowest)
        return lowest

    def _shared(self, *all_layouts: Array) -> Array:
        first, *others = np.broadcast_arrays(*all_layouts)
        for other in others:
            self._unite(first, other)
        return first

    def _root(self, number: int) -> int:
        while self._parent[number] != number:
            self._parent[number] = self._parent[self._parent[number]]
            number = self._parent[number]
        return number

    def _unite(self, some: Array, others: Array) -> None:
        some, others = np.broadcast_arrays(some, others)
        differ, parent = some != others, self._parent
        for one, other in set(zip(some[differ].tolist(), others[differ].tolist(), strict=True)):
            first = one if parent[one] == one else self._root(one)
            second = other if parent[other] == other else self._root(other)
            if first < second:
                parent[second] = first
            else:
                parent[first] = second
