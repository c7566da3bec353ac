"""What `quantize` says about its result."""

from __future__ import annotations

import os
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path

from qtool.api.interface import interface_warnings
from qtool.api.onnx import conversion_diagnostics
from qtool.api.output_limits import output_ranges, tied_scores
from qtool.api.request import Request
from qtool.api.verify import Verification
from qtool.api.workload import Quantized
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.evaluation.evidence import unmeasured_outputs, unmeasured_signatures
from qtool.evaluation.intervals import sqnr_interval, task_interval
from qtool.evaluation.latency import Latency
from qtool.evaluation.tasks.task import Task, TaskReport
from qtool.model import Model
from qtool.model.names import ShortNames
from qtool.operators import record_of
from qtool.options.settings import Settings
from qtool.plan.planner import Plan
from qtool.plan.precision import UNSEEN
from qtool.reports.advice import on_verdict, slow_result
from qtool.reports.diagnostics import coded, diagnosed
from qtool.reports.results.quantize import Approximation, QuantizeReport, SampleCounts, WideOperator
from qtool.reports.verdict import Evidence, Verdict, judge, picks_rows
from qtool.runtime.subsets import sample_ids
from qtool.targets.float16_arithmetic import arithmetic_of
from qtool.targets.modes import STATIC
from qtool.transforms.channels.rotate import is_rotation
from qtool.transforms.cut import has_opaque_operators
from qtool.workloads.samples import Observed, Samples

_FOREIGN_EXTENSIONS = (".onnx", ".ort", ".pt", ".pth", ".pte", ".pb", ".h5", ".keras", ".gguf", ".safetensors")
_HARDLY_SMALLER, _NOTICEABLE_BYTES = 0.8, 2048
_PARTLY_TIMED = "The latency is that of the part ahead of the custom operators, which qtool cannot run."


def _wide_operators(plans: Sequence[Plan], names: ShortNames) -> list[WideOperator]:
    """Every operator that did not get what was asked for."""
    return [
        {
            "name": op.name,
            "short_name": names.of(op.outputs[0]) if op.outputs else op.name,
            "type": op.label,
            "precision": decision.precision,
            "reason": decision.reason,
            "for_speed": decision.for_speed,
        }
        for plan in plans
        for op, decision in plan.decisions.items()
        if decision.reason
    ]


def _approximations(plans: Sequence[Plan]) -> list[Approximation]:
    errors = defaultdict(list)
    for function, formula, error in (each for plan in plans for each in plan.approximations):
        errors[function, formula].append(error)
    return [
        {"function": function, "formula": formula, "count": len(each), "max_error": float(f"{max(each):.2g}")}
        for (function, formula), each in errors.items()
    ]


def common_report(
    request: Request,
    quantized: Quantized,
    verification: Verification,
    verdict: Verdict,
    latency: Latency,
    samples: SampleCounts,
) -> QuantizeReport:
    """Whatever drove the model. Each workload adds its diagnostics, and what only it can tell."""
    settings, costs, score = request.settings, request.settings.target.costs, verification.score
    model, plans, runtimes = quantized.model, quantized.plans, settings.target.runtimes_report(quantized.model)
    forms = [(op, form) for plan in plans for (op, _), form in plan.weight_schemes.items()]
    return {
        "schema": "quantize",
        "version": 1,
        "ok": True,
        "input": {"path": request.model.path, "bytes": _size(request.model)},
        "output": {
            "path": str(request.output) if request.output else None,
            "bytes": verification.size,
            "format": request.extension,
        },
        "settings": {
            "target": settings.target.name,
            "effort": settings.effort.name,
            "mode": settings.mode,
            "weights": settings.weights,
            "block_size": settings.block_size,
            "granularity": settings.granularity,
            "input_type": settings.input_type,
            "output_type": settings.output_type,
            "min_sqnr": settings.min_sqnr,
            "prefer": settings.prefer,
            "cpu": costs.cpu if costs else None,
            "arithmetic": arithmetic_of(model),  # the search may have chosen it
        },
        "form": _form(plans, settings.mode),
        "operators": dict(Counter(each.precision for plan in plans for each in plan.decisions.values()).most_common()),
        "int4_operators": [op.name for op, form in forms if form.dtype == "int4"],
        "wide_operators": _wide_operators(plans, ShortNames(request.model)),
        "approximations": _approximations(plans),
        "proof": verification.method,
        "proved_on": verification.runtime,
        "oldest_runtime": runtimes["oldest_runtime"],
        "faulty_runtimes": runtimes["faulty_runtimes"],
        "verdict": verdict,
        "sqnr_db": round(score.sqnr, 2) if score else None,
        "sqnr_interval": None,
        "task": _task(score.task) if score and score.task else None,
        "outputs": [{"name": e.part.name, "sqnr_db": round(e.sqnr, 2)} for e in score.errors] if score else [],
        "output_ranges": [],
        "latency": latency,
        "steps": list(quantized.steps),
        "samples": samples,
        "warnings": [],
        "diagnostics": [],
    }


def build_report(
    request: Request, observed: Observed, quantized: Quantized, verification: Verification, latency: Latency
) -> QuantizeReport:
    model, (plan,) = quantized.model, quantized.plans
    original, settings, score, timed = request.model, request.settings, verification.score, observed.timed_graph
    sets = dict.fromkeys(subset.samples for subset in observed.samples.all)
    is_whole = not has_opaque_operators(model)  # else the figures are of what a custom operator is given
    verdict = verdict_on(score, observed.evaluator, original, settings)
    report = common_report(request, quantized, verification, verdict, latency, _sample_counts(observed.samples))
    if not is_whole:
        report["sqnr_db"] = None
    elif score and score.errors:
        report["sqnr_interval"] = list(sqnr_interval(score.errors))
    if score and score.task and report["task"] and (interval := task_interval(score.task)):
        report["task"]["interval"] = list(interval)
    if not (score and score.task and score.task.has_classes):
        report["output_ranges"] = list(output_ranges(model))
    diagnostics = [
        *coded("misleading-name", *_misleading_name(request.output, model)),
        *coded("data", *(warning for samples in sets for warning in samples.warnings), *observed.warnings),
        *coded("column-order", *(samples.column_order for samples in sets), severity="note"),
        *coded("plan", *plan.notes),
        *coded("not-calibrated", *_unseen(model, plan)),
        *coded("runtime", *verification.warnings),
        *conversion_diagnostics(original),
        *coded("interface", *interface_warnings(request, model)),
        *coded("weak-evidence", score.task.doubt() if score and score.task and score.task.float_records else None),
        *coded("weak-evidence", *_finer_than_the_samples(settings, score)),
        *coded("not-measured", *(unmeasured_outputs(score.errors, score.task) if score else ())),
        *coded("tied-scores", *tied_scores(model, score, settings), severity="note"),
        *coded("hardly-smaller", *_saves_nothing(original, verification.size, report["input"]["bytes"])),
        *coded("not-measured", None if is_whole or latency["ratio"] is None else _PARTLY_TIMED),
        *coded("slower", slow_result(model.graphs[timed], settings, latency)),
        *coded("task-flags", *observed.assumptions),
        *coded("task-flags", *(observed.evaluator.suggestions() if score and observed.evaluator else ())),
        *on_verdict(verdict, model, settings, score, observed.evaluator),
    ]
    return {**report, **diagnosed(diagnostics)}


def verdict_on(score: Score | None, evaluator: Evaluator | None, original: Model, settings: Settings) -> Verdict:
    if score is None or evaluator is None:
        return judge(None)
    measured = {samples.graph_index for samples, _ in evaluator.samples}
    lacks_signatures = any(unmeasured_signatures(original, measured, settings.task))
    has_raw_logits, is_picking = bool(evaluator.suggestions()), picks_rows(evaluator.reference, score.errors)
    return judge(Evidence(score.task, score.errors, has_raw_logits, is_picking, lacks_signatures))


def _form(plans: Sequence[Plan], mode: str) -> str:
    """What the layers got, which may be far from the mode that was asked for."""
    decisions = {op: decision.precision for plan in plans for op, decision in plan.decisions.items()}
    decisions = {op: precision for op, precision in decisions.items() if not is_rotation(op)}
    layers = Counter(decisions[op] for op in decisions if record_of(op).is_layer or record_of(op).matrices)
    if not (counts := layers or Counter(decisions.values())):
        return mode
    precision, count = counts.most_common(1)[0]
    if precision in STATIC and 2 * sum(each == precision for each in decisions.values()) <= len(decisions):
        return "mixed"
    if len(counts) == 1:
        return precision
    if 3 * count >= 2 * counts.total():
        return f"mostly {precision}"
    return " and ".join(name for name, _ in counts.most_common()) if len(counts) == 2 else "mixed"


def _finer_than_the_samples(settings: Settings, score: Score | None) -> list[str]:
    """The search takes a loss of under half a sample for none."""
    if not (score and (task := score.task)) or task.is_against_labels:
        return []
    shares = (goal for goal in settings.goals if goal.name == task.headline and goal.figure.unit == "%")
    expected = 100 * (1 - task.loss())
    return [
        f"{goal} holds on these samples, but they are too few to show it: on more, expect about {expected:.4g}. "
        "Confirm it with `qtool compare`."
        for goal in shares
        if round(expected, 2) < goal.value
    ]


def _size(model: Model) -> int | None:
    if model.conversion:
        return model.conversion.size
    return os.path.getsize(model.path) if os.path.isfile(model.path) else None


def _unseen(model: Model, plan: Plan) -> list[str]:
    if not (count := sum(decision.reason == UNSEEN for decision in plan.decisions.values())):
        return []
    several = len(model.entry_graphs()) > 1
    hint = "Give each signature data with --calibration SIGNATURE=DATA. " if several else ""
    shrunk = any(each.reason == UNSEEN and each.precision != "float32" for each in plan.decisions.values())
    weights = " Their weights are quantized as without data, and what that costs was not measured." if shrunk else ""
    return [
        f"Calibration never reached {count} of the operators, so their activations stay float.{weights} {hint}"
        "It cannot see into a branch that no sample takes or a loop that uses variables, nor past a custom operator. "
        "--set-range can stand in for it."
    ]


def _saves_nothing(original: Model, size: int, before: int | None) -> list[str]:
    if before and size > _HARDLY_SMALLER * before and any(tensor.sparsity for tensor in original.tensors()):
        return ["The result saves little or no space, because the original's weights are sparse and its own are dense."]
    if before and size > before + _NOTICEABLE_BYTES:
        return [
            "The result is larger than the original, whose weights leave too little to save. Scales and conversions "
            "take space too, most of all in an unrolled loop."
        ]
    return []


def _misleading_name(output: Path | None, model: Model) -> list[str]:
    if output and output.suffix.lower() in _FOREIGN_EXTENSIONS:
        return [f"{output} is a .{model.format} model despite its name. Give it that extension."]
    return []


def _task(task: Task) -> TaskReport:
    return task.report() | {"unit": task.figures[task.headline].unit, "interval": None}


def _sample_counts(samples: Samples) -> SampleCounts:
    used, fitted, validated = (len(sample_ids(subsets)) for subsets in samples)
    return {"used": used, "judged": validated, "held_back": fitted < used}
