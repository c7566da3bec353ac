"""Which channels can be multiplied by a positive factor without changing the result, and which must share it.

A channel is multiplied in the layer that writes it, and divided again in the layers that read it. Operators in between
must commute with the factor.
"""

from __future__ import annotations

from collections.abc import Set
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.transforms import layers
from qtool.transforms.channels import layouts
from qtool.transforms.channels.tracer import Term, Tracer
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import clamp, hull, keeps_values, passed_on
from qtool.transforms.weight_groups import weight_groups


class ChannelGroups(NamedTuple):
    """Group 0 must keep a factor of 1. Tensors that lie wholly in it are left out."""

    layouts: dict[Tensor, Array]  # the group of each value
    numbers: dict[Tensor, Array]  # the group of each channel, where those lie along the last axis and were measured
    terms: dict[Operator, Term]  # the constants that follow the factors
    total: int

    def families(self) -> list[list[Tensor]]:
        """The measured tensors, with those that have a group in common put together."""
        families: list[tuple[set[int], list[Tensor]]] = []
        for tensor, numbers in self.numbers.items():
            groups, tensors = set(numbers.tolist()) - {0}, [tensor]
            for other in [family for family in families if family[0] & groups]:
                families.remove(other)
                groups, tensors = groups | other[0], other[1] + tensors
            families.append((groups, tensors))
        return [tensors for _, tensors in families]

    def read_by(self, layer: Operator) -> Array | None:
        """The group of each of a layer's input channels."""
        layout = self.layouts.get(layers.input_of(layer))
        return None if layout is None else layouts.last_axis(layout, layers.input_channels(layer))


def channel_groups(model: Model, stats: Statistics, keep: Set[Tensor], through_gates: bool = False) -> ChannelGroups:
    """The tensors in `keep` may not be scaled, nor may a group that was nowhere measured."""
    tracer = Tracer(model, stats, through_gates)
    for op in model.operators():
        tracer.follow(op)
    for group in weight_groups(model):
        tracer.tie(group)
    tracer.freeze(*(tensor for graph in model.graphs for tensor in graph.outputs), *keep)
    measured = {t: layouts.last_axis(own, t.shape[-1]) for t, own in tracer.layouts.items() if tracer.is_measured(t)}
    roots = tracer.roots()
    is_known = np.zeros(len(roots), bool)
    for numbers in measured.values():
        is_known[roots[numbers]] = True
    groups = np.where(is_known[roots], roots, 0)

    def grouped(numbered: dict[Tensor, Array]) -> dict[Tensor, Array]:
        return {tensor: groups[numbers] for tensor, numbers in numbered.items() if groups[numbers].any()}

    return ChannelGroups(grouped(tracer.layouts), grouped(measured), tracer.terms, len(groups))


def apply_factors(model: Model, stats: Statistics, channels: ChannelGroups, factors: Array) -> list[Tensor]:
    """`factors` has an entry for each group. Returns the tensors whose ranges are now only loose bounds."""
    changed = {tensor: factors[layout] for tensor, layout in channels.layouts.items() if (factors[layout] != 1).any()}
    for op in model.operators():
        if layers.is_layer(op):
            if layers.input_of(op) in changed:
                layers.scale_inputs(op, 1 / factors[channels.read_by(op)])
            if op.outputs[0] in changed:
                layers.scale_outputs(op, changed[op.outputs[0]].reshape(-1))
        elif op in channels.terms:
            scale_constant(op, channels.terms[op], changed)
    for graph in model.graphs:
        graph.tidy()
    producers, loose = {tensor: op for op in model.operators() for tensor in op.outputs}, list[Tensor]()
    for tensor, own in changed.items():  # in the order of execution
        if tensor in channels.numbers:
            rescale(tensor, factors[channels.numbers[tensor]], stats)
            continue
        tensor.origin = None  # it can only record factors along the last axis
        _bound(tensor, float(own.max()), producers[tensor], stats)
        if not keeps_values(producers[tensor]) or any(source in loose for source in producers[tensor].operands):
            loose.append(tensor)
    return loose


def rescale(tensor: Tensor, factors: Array, stats: Statistics) -> None:
    """Notes that a tensor's channels now hold their old values times these factors."""
    if tensor in stats.channels:
        lows, highs = stats.channels[tensor]
        stats.set_channels(tensor, lows * factors, highs * factors)
    if tensor in stats.top_k_peaks:
        stats.top_k_peaks[tensor] = stats.top_k_peaks[tensor] * factors
    if tensor in stats.flat_below:
        stats.flat_below[tensor] = stats.flat_below[tensor] * factors
    if origin := tensor.origin:
        tensor.origin = origin._replace(factors=factors if origin.factors is None else origin.factors * factors)


def storable(factors: Array) -> Array:
    """The model's metadata holds factors as float16, so only those are used."""
    return factors.astype(np.float16).astype(np.float32)


def _bound(tensor: Tensor, largest_factor: float, producer: Operator, stats: Statistics) -> None:
    if tensor not in stats.ranges:
        return
    low, high = hull(stats.ranges[tensor], (0.0, 0.0))
    stats.set_range(tensor, clamp((low * largest_factor, high * largest_factor), passed_on(producer, stats)))


def scale_constant(op: Operator, term: Term, changed: dict[Tensor, Array]) -> None:
    def factors_of(tensor: Tensor) -> Array:
        if tensor not in changed:
            return np.ones(1, np.float32)
        own = layouts.last_axis(np.moveaxis(changed[tensor], term.axis, -1), fixed.shape[term.axis])
        return layouts.along(own, term.axis, len(fixed.shape))

    fixed = op.operand(term.position)
    if term.variable in changed or op.outputs[0] in changed:
        factors = factors_of(op.outputs[0]) / (factors_of(term.variable) if op.kind == "MUL" else 1)
        op.inputs[term.position] = layers.multiplied(fixed, factors)
