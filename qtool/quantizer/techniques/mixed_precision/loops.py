"""An integer loop has one scale for what it starts with and what it ends with. A float one has an integer body too."""

from __future__ import annotations

from qtool.quantizer.options.rules import Choice
from qtool.quantizer.prepared import Prepared, Widening
from qtool.quantizer.techniques.candidates import CandidateBuilder
from qtool.quantizer.techniques.mixed_precision.hazards import may_widen
from qtool.quantizer.techniques.technique import Technique, may_widen_activations

_MIN_GAIN_DB = 0.5  # it costs only a conversion on each side of each iteration, so any gain above the noise will do


def _applies(prepared: Prepared) -> bool:
    return may_widen_activations(prepared) and "float32" in prepared.settings.target.wider_types


def widen_loops(builder: CandidateBuilder, earlier: Widening) -> Widening:
    loops = [position for position, op in enumerate(builder.operators) if op.kind == "WHILE" and may_widen(builder, op)]
    if not loops:
        return {}
    narrow, wide = (
        builder.trial({**earlier, **widening}) for widening in ({}, dict.fromkeys(loops, Choice("float32")))
    )
    reason = f"a loop with one scale for all iterations gives {narrow:.1f} dB, and in float {wide:.1f} dB"
    return dict.fromkeys(loops, Choice("float32", reason, measured=True)) if wide >= narrow + _MIN_GAIN_DB else {}


FLOAT_LOOPS = Technique("float-loops", _applies, widen=widen_loops)
