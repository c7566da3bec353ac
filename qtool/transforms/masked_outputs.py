"""Finds outputs in which a huge negative number rules some logits out, as a policy's illegal actions."""

from __future__ import annotations

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Operator
from qtool.operators import Trait, has_trait
from qtool.transforms.statistics import Statistics

SHALLOWEST_MASK = -9900.0
_LOWEST_OF_TYPES, _NEARLY_INFINITE = (-65504, -(2**31), -(2**32)), -1e30
_SURELY_A_MASK = -5e8
_NEAR = 0.01  # of a mask, which a logit may have been added to


def are_masks(values: Array) -> Array:
    """Models mask with a power of ten from -10,000 on, or with the lowest number of a type."""
    with np.errstate(all="ignore"):
        sizes = np.log10(-values.astype(np.float64))
        is_round = np.abs(sizes - sizes.round()) < _NEAR / np.log(10)
        is_round |= (np.abs(values[..., None] / _LOWEST_OF_TYPES - 1) < _NEAR).any(axis=-1)
    return np.asarray((values < SHALLOWEST_MASK) & (is_round | (values < _NEARLY_INFINITE)))


def has_masks(values: Array) -> bool:
    """Whether all its very low values are masks. Without a logit beside them, only far deeper ones are sure to be."""
    if values.dtype.kind != "f" or not values.min(initial=0) < SHALLOWEST_MASK:
        return False
    is_low = values < SHALLOWEST_MASK
    return bool(are_masks(values[is_low]).all() and (not is_low.all() or values.max() < _SURELY_A_MASK))


class MaskedOutput(NamedTuple):
    masking: Operator
    lowest_logit: float


def masked_outputs(graph: Graph, stats: Statistics) -> Iterator[MaskedOutput]:
    for output in graph.outputs:
        low, high = stats.ranges.get(output, (0.0, 0.0))
        if not (low < SHALLOWEST_MASK and are_masks(np.array(low))):
            continue
        op = (producers := graph.producers()).get(output)
        while op and (has_trait(op, Trait.REORDERS | Trait.CUTS) or op.kind == "LOG_SOFTMAX"):
            op = producers.get(op.operand(0))
        ranges = [stats.ranges[tensor] for tensor in op.operands if tensor in stats.ranges] if op else []
        logits = [ends for ends in ranges if max(map(abs, ends)) < _NEAR * -low]
        if op and logits and high < _NEAR * -low and len(op.operands) > 1:
            yield MaskedOutput(op, min(ends[0] for ends in logits))
