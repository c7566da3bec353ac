"""SmoothQuant: a MUL among wider operators evens out the channels of the integer layer beside them."""

from __future__ import annotations

from qtool.options.rules import Choice
from qtool.plan.precision import decide
from qtool.plan.prepared import Prepared
from qtool.targets.modes import STATIC
from qtool.techniques.technique import (
    Context,
    Technique,
    may_widen_activations,
)
from qtool.transforms.channels.smooth import smooth


def smooth_layers(prepared: Prepared, _: Context) -> bool:
    decisions = decide(prepared)
    wide = {op for op, decision in decisions.items() if decision.precision != prepared.settings.mode}
    added = smooth(prepared.model, prepared.stats, wide.__contains__, prepared.layers_on_grid()) if wide else {}
    for op, neighbour in added.items():
        precision = decisions[neighbour].precision
        reason = "it evens out the channels of an integer layer"
        prepared.choices[op.outputs[0]] = Choice(precision if precision in STATIC else "float32", reason)
    return bool(added)


SMOOTHING = Technique("smoothing", may_widen_activations, edit=smooth_layers, cheap=True)
