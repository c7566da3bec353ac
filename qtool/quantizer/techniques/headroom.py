"""Leaves room in a range for what calibration saw seldom or never."""

from __future__ import annotations

from qtool.operators import EVERYTHING
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.techniques.technique import (
    Context,
    Technique,
    has_integer_activations,
)
from qtool.transforms.useful_ranges import clamp, possible_outputs


def add_headroom(prepared: Prepared, _: Context) -> bool:
    producers, stats = {tensor: op for op in prepared.model.operators() for tensor in op.outputs}, prepared.stats
    tensors = [tensor for tensor in stats.margins if tensor in stats.ranges and tensor not in prepared.chosen_ranges]
    for tensor in tensors:
        (low, high), (below, above) = stats.ranges[tensor], stats.margins[tensor]
        limits = possible_outputs(producers[tensor]) if tensor in producers else EVERYTHING
        prepared.chosen_ranges[tensor] = clamp((min(low, low * below), max(high, high * above)), limits)
    return bool(tensors)


HEADROOM = Technique("headroom", has_integer_activations, edit=add_headroom, judged=False)
