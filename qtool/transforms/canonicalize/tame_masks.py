"""Shrinks the constants in computed masks, such as the -1e9 of (1 - mask) * -1e9, to what the softmax needs.

Stored masks and padding values need no edit: they saturate at the end of their useful range. A product cannot, since
integer kernels refuse so large a ratio between their scales. Nor can a mask that a converter folded into a layer's
bias, since the weights' scale would have to grow to make room for it.
"""

from __future__ import annotations

import math
from collections.abc import Set

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import Range
from qtool.transforms import layers
from qtool.transforms.canonicalize.fuse import scalar_step
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import useful_ranges

_MASKING_BIAS = -1e3


def tame_masks(graph: Graph, stats: Statistics, keep: Set[Tensor] = frozenset()) -> None:
    masking = list(filter(_has_masking_bias, graph.operators))
    if masking or any(op.kind == "MUL" for op in graph.operators):
        useful = useful_ranges(graph, stats, lambda _: "float32")
        for op in masking:
            _tame_bias(op, stats, useful)
        _tame_products(graph, stats, useful, keep)


def _has_masking_bias(op: Operator) -> bool:
    bias = layers.bias_of(op) if layers.is_layer(op) and layers.activation_commutes(op) else None
    return bias is not None and bool(bias.real().min(initial=0) < _MASKING_BIAS)


def _tame_bias(op: Operator, stats: Statistics, useful: dict[Tensor, Range]) -> None:
    """Keeps masked channels below the useful range, even for inputs twice as large as any that calibration saw."""
    bias, inputs = layers.bias_of(op), stats.ranges.get(layers.input_of(op))
    if bias and inputs and np.isfinite(inputs).all() and op.outputs[0] in useful:
        reach = 2 * max(map(abs, inputs)) * np.abs(layers.by_output_channel(op)).sum(axis=1, dtype=np.float64)
        layers.set_bias(op, layers.with_values(bias, np.fmax(bias.real(), useful[op.outputs[0]][0] - reach)))


def _tame_products(graph: Graph, stats: Statistics, useful: dict[Tensor, Range], keep: Set[Tensor]) -> None:
    producers, readers = graph.producers(), graph.consumers()
    replacements: dict[Operator, list[Operator]] = {}
    for op in reversed(graph.operators):
        if op in replacements or not op.outputs or op.outputs[0] not in useful:
            continue
        mask = op.outputs[0]
        (low, high), depth = stats.ranges[mask], max(map(abs, useful[mask]))
        if min(abs(low), abs(high)) > 1e-3 or high - low <= 2 * depth:
            continue  # a mask is zero wherever it lets values through
        chain, source, factor, offset = [], mask, 1.0, 0.0
        while (step := scalar_step(producers.get(source))) and (source is mask or len(readers[source]) == 1):
            if source in graph.outputs or source in keep:
                break
            chain.append(producers[source])
            source, factor, offset = step[0], factor * step[1], offset + factor * step[2]
        if chain and abs(factor) > depth > 1 and source in stats.ranges:
            replacements |= {link: [] for link in chain}
            replacements[op] = _scaled(source, -offset / factor, math.copysign(depth, factor), mask, stats)
    graph.operators = [new for op in graph.operators for new in replacements.get(op, [op])]
    graph.tidy()


def _scaled(source: Tensor, zero: float, factor: float, mask: Tensor, stats: Statistics) -> list[Operator]:
    """mask = (source - zero) * factor"""
    low, high = (end - zero for end in stats.ranges[source])
    steps = []
    if zero:
        shifted = mask.replace(name=f"{mask.name}/shifted", origin=None)
        steps.append(Operator("SUB", [source, constant(f"{mask.name}/zero", zero)], [shifted]))
        stats.set_range(shifted, (low, high))
        source = shifted
    stats.set_range(mask, (min(low * factor, high * factor), max(low * factor, high * factor)))
    return [*steps, Operator("MUL", [source, constant(f"{mask.name}/fill", factor)], [mask])]
