"""Keeps the smallest layers in float, where that costs no time and next to no space.

Without data, each layer is as likely as any other to do the most harm. So the bytes go furthest in the smallest, such
as the first depthwise filters of a MobileNet.
"""

from __future__ import annotations

import numpy as np

from qtool.model import Operator
from qtool.options.rules import Choice
from qtool.plan.decision import Decision
from qtool.plan.prepared import Prepared
from qtool.plan.speed import with_float_activations
from qtool.transforms import layers
from qtool.transforms.weight_groups import WeightGroup, weight_groups

_SHARE = 0.02  # of the int8 weights' bytes; a third percent gained 0.3 dB on average
_CHANNEL_BYTES, _UNPACKING_BYTES = 12, 200  # a scale and a zero point; a DEQUANTIZE and its result


def small_layers(prepared: Prepared) -> dict[Operator, Decision]:
    """Only where qtool chose the mode, and only layers whose fastest kernel is the float one."""
    settings = prepared.settings
    is_free = settings.costs and settings.effort.refines and not (settings.keeps_layers or settings.max_bytes)
    if not is_free or settings.is_static or settings.weights != "int8":
        return {}
    groups, on_grid = weight_groups(prepared.model), prepared.layers_on_grid()

    def may_stay(op: Operator) -> bool:
        is_as_fast = with_float_activations(prepared, op) == "weight-only"
        return is_as_fast and op not in on_grid and prepared.choice_for(op) == Choice()

    room = _SHARE * sum(layers.weights_of(group.layers[0]).size for group in groups)
    kept: list[Operator] = []
    for group in sorted((each for each in groups if each.is_editable and all(map(may_stay, each.layers))), key=_added):
        if (room := room - max(_added(group), 0)) < 0:
            break
        if np.isfinite(layers.weights_of(group.layers[0]).real()).all():  # or quantizing them tells the user
            kept += group.layers
    return dict.fromkeys(kept, Decision("float32", "its weights are so few that int8 would save next to nothing"))


def _added(group: WeightGroup) -> int:
    op = group.layers[0]
    return 3 * layers.weights_of(op).size - _CHANNEL_BYTES * layers.output_channels(op) - _UNPACKING_BYTES
