"""Opens swish and hard-swish to equalization, at the cost of one or two light operators each."""

from __future__ import annotations

from qtool.plan.prepared import Prepared
from qtool.techniques.technique import Context, Technique, has_8_bit_activations
from qtool.transforms.legalize.gates import gate_hard_swishes, gate_swishes


def _applies(prepared: Prepared) -> bool:
    """Not where layers may have float activations instead, nor where a gate's weights would share one scale."""
    settings, has_curves = prepared.settings, any(op.kind in ("HARD_SWISH", "MUL") for op in prepared.model.operators())
    layers_stay = settings.keeps_layers or not settings.costs
    return has_curves and has_8_bit_activations(prepared) and layers_stay and settings.granularity == "per-channel"


def add_gates(prepared: Prepared, _: Context) -> bool:
    model, stats, keep = prepared.model, prepared.stats, {*prepared.given_ranges, *prepared.choices}
    hard = gate_hard_swishes(model, stats, keep, lambda op: op.outputs[0] not in keep)
    return gate_swishes(model, stats, keep) or hard


# An NPU computes these activations for nothing, so the gates must win a third of a bit.
GATES = Technique(
    "gates", _applies, edit=add_gates, needs=("equalization",), ignores_precisions=True, on_trial=True, min_gain_db=2.0
)
