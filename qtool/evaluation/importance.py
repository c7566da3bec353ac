"""Carries the weights of an output's rows back to every tensor: how much each position matters to the result.

It follows the geometry alone, and no values. Each output has a total of 1, which an operator divides among its inputs
and a filter spreads over its window. A map has its tensor's shape, but length 1 where all indices matter alike.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from functools import reduce

import numpy as np

from qtool.evaluation.parts import cut_window
from qtool.evaluation.saliency import OutputSaliency, Rows
from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of


def importance(graph: Graph, saliency: OutputSaliency, rows: Rows) -> dict[Tensor, Array]:
    """For one sample. Each map's mean is the tensor's share of the total, averaged over many samples."""
    maps: dict[Tensor, Array] = {}

    def add(tensor: Tensor, weights: Array) -> None:
        maps[tensor] = maps[tensor] + weights if tensor in maps else weights

    for at, tensor in enumerate(graph.outputs):
        if at in rows and _fits(rows[at], tensor):
            add(tensor, (saliency.background + (1 - saliency.background) * rows[at]).astype(np.float32))
        elif at not in saliency.ignored:
            add(tensor, _flat(1.0, tensor))
    for op in reversed(graph.operators):
        for result in filter(maps.__contains__, op.outputs):
            for tensor, weights in _backwards(op, result, maps[result]):
                add(tensor, weights)
    return maps


def by_position(maps: dict[Tensor, Array], tensor: Tensor) -> Array | None:
    """One weight for each position, which is a row along the last axis. None where the tensor reaches no output."""
    if tensor not in maps or not tensor.shape:
        return None
    return np.broadcast_to(_by_row(maps[tensor])[..., 0], tensor.shape[:-1]).reshape(-1)


def _fits(weights: Array, tensor: Tensor) -> bool:
    """Not where the tensor was resized."""
    return weights.ndim == len(tensor.shape) and all(
        length in (1, declared) for length, declared in zip(weights.shape, tensor.shape, strict=True)
    )


def _flat(share: float, tensor: Tensor) -> Array:
    return np.full((1,) * len(tensor.shape), share, np.float32)


def _backwards(op: Operator, result: Tensor, weights: Array) -> Iterator[tuple[Tensor, Array]]:
    sources = [tensor for tensor in op.operands if tensor.dtype == "float32" and not tensor.is_constant and tensor.size]
    if weights.size > 1 and op.kind == "CONCATENATION" and all(len(t.shape) == weights.ndim for t in op.operands):
        axis = op.options.get("axis", 0) % weights.ndim
        ends = np.cumsum([tensor.shape[axis] for tensor in op.operands])[:-1]
        pieces = np.split(weights, ends, axis) if weights.shape[axis] > 1 else [weights] * len(op.operands)
        yield from (
            (t, piece * (t.size / result.size)) for t, piece in zip(op.operands, pieces, strict=True) if t in sources
        )
        return
    for source in sources:
        moved = _onto(op, source, result, weights) if weights.size > 1 else None
        yield source, (_flat(float(weights.mean()), source) if moved is None else moved) / len(sources)


def _onto(op: Operator, source: Tensor, result: Tensor, weights: Array) -> Array | None:
    """The map of one input, with the same mean. None if its positions all matter alike."""
    if has_trait(op, Trait.RESHAPES) and source.size == result.size and source.shape:
        return _by_row(np.broadcast_to(weights, result.shape).reshape(source.shape))
    if op.kind == "TRANSPOSE" and op.operand(1).is_constant:
        return weights.transpose((op.operand(1).array() % weights.ndim).argsort())
    if len(source.shape) != weights.ndim:
        return None
    if record_of(op).is_layer or has_trait(op, Trait.PER_CHANNEL | Trait.PADS) or "DEPTH" in op.kind:
        weights = _by_row(weights)
        if weights.ndim == 4 and op.kind != "FULLY_CONNECTED":
            return _spread(_resampled(weights, source.shape[1:3]), op)
    if source.shape[:-1] == result.shape[:-1]:
        return weights if source.shape == result.shape else _by_row(weights)
    if has_trait(op, Trait.CUTS) and (window := cut_window(op)):
        whole = np.zeros(source.shape, np.float32)
        whole[window] = np.broadcast_to(weights, result.shape).reshape(whole[window].shape) * (
            source.size / result.size
        )
        return _by_row(whole)
    return None


def _by_row(weights: Array) -> Array:
    return weights if weights.shape[-1] == 1 else np.asarray(weights.mean(axis=-1, keepdims=True))


def _resampled(weights: Array, size: tuple[int, ...]) -> Array:
    for axis, wanted in enumerate(size, 1):
        length = weights.shape[axis]
        if length in (1, wanted):
            continue
        starts = np.arange(wanted) * length // wanted
        if length > 2 * wanted:
            resampled = np.add.reduceat(weights, starts, axis)
        else:  # a stride or a padding, where this takes a fraction of that time
            resampled, pairs = weights.take(starts, axis), np.flatnonzero(np.diff(starts, append=length) == 2)
            resampled.swapaxes(0, axis)[pairs] += weights.swapaxes(0, axis)[starts[pairs] + 1]
        weights = resampled * np.float32(min(wanted / length, 1))
    return weights


def _spread(weights: Array, op: Operator) -> Array:
    """Over a convolution's window."""
    window = op.operand(1).shape[1:3] if record_of(op).is_layer else ()
    if math.prod(window) <= 1:
        return weights
    for axis, size in enumerate(window, 1):
        length = weights.shape[axis]
        padded = weights.take(np.arange(-(size // 2), length + (size - 1) // 2), axis, mode="clip").swapaxes(0, axis)
        weights = reduce(np.add, (padded[start : start + length] for start in range(size))).swapaxes(0, axis) / size
    return weights
