"""Spends time on accuracy. Each technique is kept only if the held-back samples do not speak against it."""

from __future__ import annotations

import time
from typing import Any, NamedTuple

from threadpoolctl import threadpool_limits

from qtool.evaluation.evaluator import Evaluator
from qtool.quantizer.candidates import EQUALIZATION, RANGES, ROTATION, SWEEP, TUNING, Candidate, CandidateBuilder
from qtool.quantizer.techniques.mixed_precision.goals import reach
from qtool.quantizer.techniques.mixed_precision.hazards import widen_where_destroyed
from qtool.runtime.litert import Program
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.layers import is_layer

_MIN_ROTATION_GAIN_DB = 0.5  # it costs time on the device


class Refined(NamedTuple):
    candidate: Candidate
    steps: list[dict[str, Any]]  # for the report


def refine(builder: CandidateBuilder, second_evaluator: Evaluator | None) -> Refined:
    # How BLAS splits a product over threads changes its rounding, so it gets one and the work is shared out here.
    with threadpool_limits(1, "blas"):
        refined = _apply_techniques(builder)
        if second_evaluator and (figure := builder.prepared.settings.min_sqnr) is not None:
            refined = refined._replace(candidate=reach(builder, refined.candidate, figure, second_evaluator))
    return refined


def _apply_techniques(builder: CandidateBuilder) -> Refined:
    settings = builder.prepared.settings
    if settings.effort == "fast" or settings.mode == "float16":
        return Refined(builder.build({}, set()), [])
    techniques = {SWEEP} if any(map(is_layer, builder.operators)) else set()
    if settings.is_static:
        techniques |= {EQUALIZATION} if settings.mode == "int16" else {EQUALIZATION, RANGES}
    may_widen = settings.is_static and not settings.strict
    widening = widen_where_destroyed(builder, {EQUALIZATION}) if may_widen else {}
    best, plain = builder.build(widening, techniques), builder.build(widening, set())
    # The techniques depend on each other, so each is judged by leaving it out of the whole.
    if best.score.is_worse_than(plain.score):
        for technique in sorted(techniques) if len(techniques) > 1 else ():
            without = builder.build(widening, best.techniques - {technique})
            best = without if best.score.is_worse_than(without.score) else best
    best = plain if best.score.is_worse_than(plain.score) else best
    steps: list[dict[str, Any]] = [{"name": name, "kept": name in best.techniques} for name in sorted(techniques)]
    if settings.effort == "best" and settings.mode in ("dynamic", "weight-only") and SWEEP in techniques:
        best = _try_rotation(builder, best, steps)
    elif settings.effort == "best" and best.techniques >= {EQUALIZATION, RANGES, SWEEP} and settings.min_sqnr is None:
        best = _try_tuning(builder, best, steps)
    return Refined(best, steps)


def _try_tuning(builder: CandidateBuilder, best: Candidate, steps: list[dict[str, Any]]) -> Candidate:
    if builder.prepared.settings.granularity == "per-tensor" or best.widening:
        return best  # a channel's factor would cost the weights, or other operators hold the error
    tuned = builder.build(best.widening, best.techniques | {TUNING})
    if TUNING not in tuned.techniques:
        return best
    steps.append({"name": TUNING, "kept": not tuned.score.is_worse_than(best.score)})
    return tuned if steps[-1]["kept"] else best


def _try_rotation(builder: CandidateBuilder, best: Candidate, steps: list[dict[str, Any]]) -> Candidate:
    if builder.prepared.settings.strict or all(op.kind != "FULLY_CONNECTED" for op in builder.operators):
        return best
    rotated = builder.build(best.widening, best.techniques | {ROTATION})
    turned = len(rotated.plan.decisions) > len(best.plan.decisions)
    kept = turned and rotated.score.sqnr >= best.score.sqnr + _MIN_ROTATION_GAIN_DB
    steps.append({"name": ROTATION, "kept": kept})
    if kept:
        steps[-1]["latency_ratio"] = round(_latency(builder, rotated) / _latency(builder, best), 2)
    return rotated if kept else best


def _latency(builder: CandidateBuilder, candidate: Candidate) -> float:
    """The best of several runs on this machine, in seconds. It is reported, and never decides anything."""
    samples, index = builder.evaluator.samples[0]
    with Program(before_opaque_operators(candidate.model)) as program:
        session, sample, times = program.session(samples.graph_index), samples[index], []
        for _ in range(8):
            start = time.perf_counter()
            session.invoke(sample)
            times.append(time.perf_counter() - start)
    return min(times)
