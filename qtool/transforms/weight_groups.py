"""Weights belong to the model: a transform must change them alike for all their users, or they are stored twice."""

from __future__ import annotations

from collections import defaultdict
from typing import NamedTuple

from qtool.model import Buffer, Model, Operator
from qtool.transforms import layers


class WeightGroup(NamedTuple):
    """The operators that read one layer's buffer of weights, in any signature or subgraph."""

    layers: list[Operator]  # those that read it as their weights
    is_editable: bool  # they all read it alike, and nothing else does, such as a lookup in a tied table


def weight_groups(model: Model) -> list[WeightGroup]:
    """Each layer is in exactly one."""
    users: defaultdict[Buffer, list[tuple[Operator, int]]] = defaultdict(list)
    for op in model.operators():
        for position, tensor in enumerate(op.inputs):
            if tensor and tensor.data:
                users[tensor.data].append((op, position))
    groups = []
    for slots in users.values():
        if own := [op for op, position in slots if layers.is_layer(op) and position == layers.role_of(op).position]:
            ways = {(op.kind, layers.weights_of(op).shape, layers.input_channels(op)) for op in own}
            groups.append(WeightGroup(own, len(own) == len(slots) and len(ways) == 1))
    return groups
