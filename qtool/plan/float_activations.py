"""The forms in which an operator leaves integer activations and keeps its weights small."""

from __future__ import annotations

from collections.abc import Mapping

from qtool.model import Operator
from qtool.operators import EVERYTHING, Trait, has_trait
from qtool.options.rules import Choice
from qtool.plan import speed
from qtool.plan.decision import Decision
from qtool.plan.precision import weight_positions
from qtool.plan.prepared import Overrides, Prepared
from qtool.targets.modes import STATIC


def fastest_and_most_accurate(prepared: Prepared, op: Operator) -> list[str | None]:
    """None where the target has no such form."""
    target = prepared.settings.target
    if prepared.settings.mode == "float16" or speed.reads_table(op):
        return [None, None]
    if not weight_positions(op):
        return ["float32", "float32"]
    if op.kind == "EMBEDDING_LOOKUP":  # as weight-only, the whole table would be unpacked
        return ["dynamic", "dynamic"]
    exact = "weight-only" if "weight-only" in target.modes else None
    if not target.costs:
        return [exact, exact]
    # Unpacked int4 weights take a dense layer from the delegate. A little accuracy is not worth so much time.
    unpacked, plain = (target.costs.nanoseconds(speed.kernel_for(prepared, op, p)) for p in ("weight-only", "float32"))
    fastest = speed.with_float_activations(prepared, op)
    return [fastest, fastest if unpacked > plain or op in prepared.layers_too_small_to_unpack else exact]


def runs_in(prepared: Prepared, op: Operator, precision: str) -> bool:
    if has_trait(op, Trait.CONTROL_FLOW):
        return precision == "float32"
    computes_in, stats = "float32" if precision == "weight-only" else precision, prepared.stats
    return not prepared.settings.target.refusal(op, computes_in, lambda tensor: stats.range_of(tensor) or EVERYTHING)


def pinned(decision: Decision) -> Choice:
    """What the planner decided, which might otherwise change with its neighbours."""
    is_wide = decision.precision not in STATIC
    return Choice(decision.precision, decision.reason, measured=is_wide, for_speed=decision.for_speed)


def float_throughout(prepared: Prepared, decisions: Mapping[Operator, Decision], reason: str) -> Overrides:
    """In the fastest such form, for every operator that is free to take it."""

    def choice(op: Operator) -> Choice:
        precision = decisions[op].precision in STATIC and fastest_and_most_accurate(prepared, op)[0]
        if precision and runs_in(prepared, op, precision):
            return Choice(precision, reason, measured=True, for_speed=True)
        return pinned(decisions[op])

    return {
        position: choice(op)
        for position, op in enumerate(prepared.model.operators())
        if op in decisions and op.outputs and not decisions[op].forced and speed.may_leave_integers(prepared, op)
    }
