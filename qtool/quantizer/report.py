"""What `quantize` says about its result."""

from __future__ import annotations

import os
from collections import Counter
from pathlib import Path
from typing import Any

from qtool.evaluation.latency import is_slower
from qtool.model import Model
from qtool.quantizer.observe import Observed, Samples
from qtool.quantizer.options.efforts import EFFORTS
from qtool.quantizer.options.request import Request
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.planner import Plan
from qtool.quantizer.plan.precision import UNSEEN
from qtool.quantizer.verify import Proof
from qtool.runtime.subsets import sample_ids

POOR_DB = 20.0

_FOREIGN_EXTENSIONS = (".onnx", ".ort", ".pt", ".pth", ".pte", ".pb", ".h5", ".keras", ".gguf", ".safetensors")
# Where nothing was timed. The target's costs can be off by a third.
_LIKELY_SLOWER, _NOTICEABLE_NANOSECONDS = 1.3, 20_000
_SHOWN_SETTINGS = ("mode", "weights", "block_size", "granularity", "input_type", "output_type", "min_sqnr", "prefer")


def wide_operators(plan: Plan) -> list[dict[str, Any]]:
    """Every operator that did not get what was asked for."""
    return [
        {
            "name": op.name,
            "type": op.label,
            "precision": decision.precision,
            "reason": decision.reason,
            "for_speed": decision.for_speed,
        }
        for op, decision in plan.decisions.items()
        if decision.reason
    ]


def build_report(
    request: Request,
    observed: Observed,
    plan: Plan,
    steps: list[dict[str, Any]],
    model: Model,
    proof: Proof,
    latency: dict[str, Any],
) -> dict[str, Any]:
    original, settings, score = request.model, request.settings, proof.score
    sets = dict.fromkeys(subset.samples for subset in observed.samples.all)
    warnings = [
        *_misleading_name(request.output, model),
        *(warning for samples in sets for warning in samples.warnings),
        *observed.warnings,
        *plan.notes,
        *_unseen(model, plan),
        *proof.warnings,
        *_stale_metadata(original, model),
        *_slow_result(original, model, settings, latency),
        *_poor_result(model, settings, proof),
    ]
    return {
        "schema": "quantize",
        "version": 1,
        "ok": True,
        "input": {
            "path": original.path,
            "bytes": os.path.getsize(original.path) if os.path.isfile(original.path) else None,
        },
        "output": {"path": request.output and str(request.output), "bytes": proof.size, "format": model.format},
        "settings": {
            "target": settings.target.name,
            "effort": settings.effort.name,
            **{name: getattr(settings, name) for name in _SHOWN_SETTINGS},
        },
        "operators": dict(Counter(decision.precision for decision in plan.decisions.values()).most_common()),
        "wide_operators": wide_operators(plan),
        "proof": proof.method,
        "sqnr_db": round(score.sqnr, 2) if score else None,
        "task": score.task.report() if score and score.task else None,
        "outputs": [{"name": e.part.name, "sqnr_db": round(e.sqnr, 2)} for e in score.errors] if score else [],
        "latency": latency,
        "steps": steps,
        "samples": _sample_counts(observed.samples),
        "warnings": warnings,
    }


def _unseen(model: Model, plan: Plan) -> list[str]:
    if not (count := sum(decision.reason == UNSEEN for decision in plan.decisions.values())):
        return []
    several = len(model.entry_graphs()) > 1
    hint = "Give each signature data with --calibration SIGNATURE=DATA. " if several else ""
    return [
        f"Calibration never reached {count} of the operators, so they stay float. {hint}"
        "It cannot see into a branch that no sample takes or a loop that uses variables, nor past a custom operator. "
        "--set-range can stand in for it."
    ]


def _stale_metadata(original: Model, model: Model) -> list[str]:
    ports = [[tensor.dtype for tensor in m.graphs[0].inputs + m.graphs[0].outputs] for m in (original, model)]
    if "TFLITE_METADATA" in model.metadata and ports[0] != ports[1]:
        return ["The model's metadata still describes the original inputs and outputs, which have changed."]
    return []


def _misleading_name(output: Path | None, model: Model) -> list[str]:
    if output and output.suffix.lower() in _FOREIGN_EXTENSIONS:
        return [f"{output} is a .{model.format} model despite its name. Give it that extension."]
    return []


def _sample_counts(samples: Samples) -> dict[str, Any]:
    used, fitted, validated = (len(sample_ids(subsets)) for subsets in samples)
    return {"used": used, "judged": validated, "held_back": fitted < used}


def _slow_result(original: Model, model: Model, settings: Settings, latency: dict[str, Any]) -> list[str]:
    costs = settings.target.costs
    if costs is None:
        return []
    if latency["ratio"] is None:
        before, after = (costs.total(each.graphs[0]) for each in (original, model))
        if after < _LIKELY_SLOWER * before or after - before < _NOTICEABLE_NANOSECONDS:
            return []
        finding = "The result is likely to be slower than the float model on a CPU"
    elif is_slower(latency):
        finding = (
            f"The result is slower than the float model: it takes {latency['ratio']:.1f} times as long on this CPU"
        )
    else:
        return []
    left = ", ".join(f"{count} {kind}" for kind, count in list(latency["undelegated"].items())[:3])
    cause = f" {costs.delegate} does not take {left}." if left else ""
    return [f"{finding}.{cause} {_faster_flags(settings)}"]


def _faster_flags(settings: Settings) -> str:
    if settings.mode == "int16":
        return "For a CPU, use --mode int8."
    if settings.weights == "int4":
        return "For speed, use --weights int8."
    if settings.prefer != "speed":
        return f"For a CPU, {'leave out --strict and ' if settings.strict else ''}use --prefer speed."
    if settings.keeps_layers and settings.is_static:
        return "Leave out --mode, so that layers too can be chosen for speed."
    return "--mode weight-only runs as fast as float, and is as small."


def _poor_result(model: Model, settings: Settings, proof: Proof) -> list[str]:
    if proof.score is None or proof.score.sqnr >= POOR_DB:
        return []
    outputs = {tensor.name for graph in model.entry_graphs() for tensor in graph.outputs}
    worst = min(proof.score.errors, key=lambda error: error.sqnr)
    name, figure = worst.part.name, worst.sqnr
    remedies = []
    if more := next((effort for effort in EFFORTS.values() if effort.level > settings.effort.level), None):
        remedies.append(f"--effort {more.name}")
    if settings.output_type in ("int8", "uint8") and name not in outputs:  # one part of a concatenation
        remedies.append("--output-type int16 or float32")
    if settings.weights == "int4":
        remedies.append("--weights int8")
    remedies.append("leaving out --strict" if settings.strict else f"--min-sqnr {POOR_DB:g}")
    return [
        f"The result is poor: {name} has an SQNR of {figure:.1f} dB. Try {' or '.join(remedies)}; "
        "`qtool compare` shows which tensor is to blame."
    ]
