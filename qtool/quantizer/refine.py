"""Spends time on accuracy. Each technique is kept only if the held-back samples do not speak against it."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from threadpoolctl import threadpool_limits

from qtool.evaluation.latency import Timed, time_in_turns
from qtool.progress import Progress
from qtool.quantizer.observe import Observed
from qtool.quantizer.options.choices import STATIC
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan.planner import Planner
from qtool.quantizer.plan.precision import decide
from qtool.quantizer.prepared import Prepared, Widening
from qtool.quantizer.techniques import TECHNIQUES
from qtool.quantizer.techniques.candidates import Candidate, CandidateBuilder
from qtool.quantizer.techniques.mixed_precision.goals import reach_goals
from qtool.quantizer.techniques.technique import Context, Technique

Step = dict[str, Any]  # as the report lists it


def refine(
    prepared: Prepared, planner: Planner, observed: Observed, progress: Progress
) -> tuple[Candidate, list[Step]]:
    effort, precisions = prepared.settings.effort, {decision.precision for decision in decide(prepared).values()}
    prepared = replace(prepared, has_integer_activations=not precisions.isdisjoint(STATIC))
    techniques = [each for each in TECHNIQUES if each.effort.level <= effort.level and each.applies(prepared)]
    assert observed.evaluator is not None
    samples, focuses = observed.samples, observed.evaluator.focuses
    context = Context(samples.all, samples.fitting, focuses, planner, effort.fit, progress)
    builder = CandidateBuilder(prepared, techniques, context, observed.evaluator)
    # How BLAS splits a product over threads changes its rounding, so it gets one and the work is shared out here.
    with threadpool_limits(1, "blas"):
        best, steps = _with_what_helps(builder, _widening(builder))
        for technique in techniques:
            if technique.on_trial:
                best = _try_on_top(builder, best, technique, steps)
        if prepared.settings.goals:
            best = reach_goals(builder, best, {step["name"] for step in steps if not step["kept"]})
    return best, [step | {"kept": step["name"] in best.techniques} for step in steps]


def _widening(builder: CandidateBuilder) -> Widening:
    widening: dict[int, Choice] = {}
    for technique in builder.techniques:
        if technique.widen:
            widening |= technique.widen(builder, widening)
    return widening


def _with_what_helps(builder: CandidateBuilder, widening: Widening) -> tuple[Candidate, list[Step]]:
    """The techniques depend on each other, so each is judged by leaving it out of the whole."""
    best = builder.build(widening, builder.usual_techniques)
    used = sorted(best.techniques)
    if used and best.score.is_worse_than((plain := builder.build(widening, set())).score):
        for name in used if len(used) > 1 else ():
            without = builder.build(widening, best.techniques - {name})
            best = without if best.score.is_worse_than(without.score) else best
        best = plain if best.score.is_worse_than(plain.score) else best
    return best, [{"name": name, "kept": name in best.techniques} for name in used]


def _try_on_top(builder: CandidateBuilder, best: Candidate, technique: Technique, steps: list[Step]) -> Candidate:
    variant = builder.prepared.variant(best.widening)
    if not (best.techniques >= set(technique.needs) and technique.applies(variant)):
        return best
    if technique.ignores_precisions and technique.edit and not technique.edit(variant, builder.context):
        return best  # it comes first, so this shows that it has nothing to do
    tried = builder.build(best.widening, best.techniques | {technique.name})
    if technique.name not in tried.techniques:
        return best
    is_worse = tried.score.is_worse_than(best.score)
    step: Step = {"name": technique.name, "kept": not is_worse}
    if technique.min_gain_db is not None:
        step["kept"] = tried.score.objective >= best.score.objective + technique.min_gain_db
        if step["kept"] and builder.prepared.settings.target.costs:
            samples, index = builder.evaluator.samples[0]
            after, before = time_in_turns([Timed(c.model, samples.graph_index) for c in (tried, best)], samples[index])
            step["latency_ratio"] = round(after / before, 2)
    steps.append(step)
    return tried if step["kept"] else best
