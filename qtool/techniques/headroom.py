"""Leaves room in a range for what calibration saw seldom or never."""

from __future__ import annotations

from qtool.model import Tensor
from qtool.operators import EVERYTHING, Range, record_of
from qtool.plan.prepared import Prepared
from qtool.techniques.technique import (
    Context,
    Technique,
    has_integer_activations,
)
from qtool.transforms.useful_ranges import clamp, possible_outputs

# One bit of sixteen. Rounding stays some 40 dB below the error of int8 weights, while one clipped value can exceed it.
_INT16_GROWTH = 2.0


def add_headroom(prepared: Prepared, _: Context) -> bool:
    producers, stats = {tensor: op for op in prepared.model.operators() for tensor in op.outputs}, prepared.stats
    margins = stats.margins | _int16_margins(prepared)
    tensors = [tensor for tensor in margins if tensor in stats.ranges and tensor not in prepared.chosen_ranges]
    for tensor in tensors:
        (low, high), (below, above) = stats.ranges[tensor], margins[tensor]
        limits = possible_outputs(producers[tensor]) if tensor in producers else EVERYTHING
        prepared.chosen_ranges[tensor] = clamp((min(low, low * below), max(high, high * above)), limits)
    return bool(tensors)


def _int16_margins(prepared: Prepared) -> dict[Tensor, Range]:
    """Not around a root, a logarithm or the like: its table spans the input's range, and it needs every bit."""
    if prepared.settings.mode != "int16":
        return {}
    delicate = {t for op in prepared.model.operators() if record_of(op).hazard for t in (*op.operands, *op.outputs)}
    # A tail that is worth room in 8 bits is worth more in 16. The square takes at most another 1.2 bits.
    stats = prepared.stats
    growths = {tensor: _INT16_GROWTH * max(stats.margins.get(tensor, (1, 1))) ** 2 for tensor in stats.ranges}
    return {tensor: (growth, growth) for tensor, growth in growths.items() if tensor not in delicate}


HEADROOM = Technique("headroom", has_integer_activations, edit=add_headroom, judged=False)
