"""Extremes that follow from those of an operator's inputs, so that its result need be neither kept nor scanned.

In a convolutional model that spares more than half of all values.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.evaluation.postprocessing import sigmoid
from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.operators.pointwise import applied

Ends = tuple[Array, Array]  # lows and highs, with the channels along the last axis

# A channel of so many values comes close to the lowest point of a curve, if its values lie on both sides of that.
_FEWEST_ROWS = 49
_FEWEST_VALUES = 1 << 13  # fewer are scanned in no time
_SWISH_TROUGH, _HARD_SWISH_TROUGH = -1.2784645, -1.5


class Derivation(NamedTuple):
    sources: Sequence[Tensor]
    ends: Callable[..., Ends]  # from those of each source

    def peaks(self, known: Mapping[Tensor, Array]) -> Array:
        """The same for [..., 2, channels], which holds minus the lows, and the highs."""
        lows, highs = self.ends(*((-known[source][..., 0, :], known[source][..., 1, :]) for source in self.sources))
        return np.stack([-lows, highs], axis=-2)


def derivations(graph: Graph, by_channel: bool) -> dict[Tensor, Derivation]:
    """In the order of execution. Unless `by_channel`, only the extremes of whole tensors need to follow."""
    if any(op.subgraphs for op in graph.operators):
        return {}  # replaying a call reads its operands
    producers, found = graph.producers(), {}
    read = {*graph.outputs, *(op.operand(0) for op in graph.operators if op.kind == "SOFTMAX")}
    for op in graph.operators:
        if (
            len(op.outputs) == 1
            and _is_large(result := op.outputs[0])
            and result not in read
            and op.activation == "NONE"
        ):
            rule = _rule(op, producers, by_channel)
            if rule and all(t.dtype == "float32" and not t.is_constant and t.size for t in rule.sources):
                found[result] = rule
    return found


def _is_large(tensor: Tensor) -> bool:
    if tensor.dtype != "float32" or not tensor.shape or -1 in tensor.declared_shape[1:]:
        return False
    return tensor.size >= max(_FEWEST_VALUES, _FEWEST_ROWS * tensor.shape[-1])


def _rule(op: Operator, producers: dict[Tensor, Operator], by_channel: bool) -> Derivation | None:
    result, first = op.outputs[0], op.operands[:1]
    keeps_channels = not by_channel or [tensor.shape[-1:] for tensor in first] == [result.shape[-1:]]
    if op.kind == "LOGISTIC":
        return Derivation(first, lambda ends: (sigmoid(ends[0]), sigmoid(ends[1])))
    if op.kind == "HARD_SWISH":
        return Derivation(first, partial(_through_curve, partial(applied, op.kind), _HARD_SWISH_TROUGH))
    if op.kind == "MUL":
        for x, gate in (op.operands, op.operands[::-1]):
            if gate in producers and producers[gate].kind == "LOGISTIC" and producers[gate].operands == [x]:
                return Derivation([x], partial(_through_curve, lambda x: x * sigmoid(x), _SWISH_TROUGH))
    if op.kind == "PAD" and keeps_channels and result.size > first[0].size:
        return Derivation(first, lambda ends: (np.minimum(ends[0], 0), np.maximum(ends[1], 0)))
    if op.kind == "CONCATENATION" and op.options.get("axis", 0) in (-1, len(result.shape) - 1):
        return Derivation(op.operands, _joined)
    if has_trait(op, Trait.RESHAPES if by_channel else Trait.REORDERS) and keeps_channels:
        return Derivation(first, lambda ends: ends)
    return None


def _through_curve(curve: Callable[[Array], Array], trough: float, ends: Ends) -> Ends:
    """It falls as far as `trough`, and rises from there."""
    return curve(np.minimum(np.maximum(ends[0], trough), ends[1])), np.maximum(*map(curve, ends))


def _joined(*parts: Ends) -> Ends:
    lows, highs = (np.concatenate(side, axis=-1) for side in zip(*parts, strict=True))
    return lows, highs
