"""Dynamic range in place of int8, where integer activations cost much accuracy and gain no speed.

A transformer's activations have outliers that no fixed scale suits, and its time goes into products that are as fast
with a scale for each row.
"""

from __future__ import annotations

from qtool.quantizer.options.choices import STATIC
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan import speed
from qtool.quantizer.plan.precision import decide
from qtool.quantizer.prepared import Prepared, Widening
from qtool.quantizer.techniques.candidates import CandidateBuilder
from qtool.quantizer.techniques.technique import Technique

_AS_FAST = 1.1  # the target's costs tell no finer
_SOUND_DB = 30.0  # above it, no user would notice the gain
_MIN_GAIN_DB = 3.0  # half a bit


def _applies(prepared: Prepared) -> bool:
    settings = prepared.settings
    return prepared.has_integer_activations and settings.costs is not None and not settings.keeps_layers


def use_dynamic_range(builder: CandidateBuilder, earlier: Widening) -> Widening:
    prepared = builder.prepared.variant(earlier)
    costs, decisions, operators = prepared.settings.costs, decide(prepared), list(prepared.model.operators())
    assert costs is not None
    now = {op: decision.precision for op, decision in decisions.items()}
    free = (op for op in now if now[op] in STATIC and speed.may_leave_integers(prepared, op))
    changed = {op: speed.with_float_activations(prepared, op) for op in free}
    before, after = (
        sum(costs.nanoseconds(speed.kernel_for(prepared, op, precision)) for op, precision in precisions.items())
        for precisions in (now, now | changed)
    )
    if not changed or after > _AS_FAST * before:
        return {}

    def widening(reason: str) -> Widening:
        return {
            at: Choice(changed[op], reason, measured=True, for_speed=True)
            for at, op in enumerate(operators)
            if op in changed
        }

    narrow = builder.trial(earlier)
    if narrow >= _SOUND_DB or (wide := builder.trial({**earlier, **widening("")})) < narrow + _MIN_GAIN_DB:
        return {}
    return widening(f"float activations are as fast, and give {wide:.1f} dB against {narrow:.1f}")


DYNAMIC_LAYERS = Technique("dynamic-layers", _applies, widen=use_dynamic_range)
