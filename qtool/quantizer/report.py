"""What `quantize` says about its result."""

from __future__ import annotations

import os
from collections import Counter
from typing import Any

from qtool.errors import GateError
from qtool.model import Model
from qtool.quantizer.options.settings import Settings
from qtool.quantizer.plan.planner import Plan
from qtool.quantizer.plan.precision import UNSEEN
from qtool.quantizer.verify import Proof
from qtool.targets.finding import Finding
from qtool.targets.rules import findings

POOR_DB = 20.0

_SHOWN_SETTINGS = ("mode", "weights", "block_size", "granularity", "input_type", "output_type", "effort", "min_sqnr")


def wide_operators(plan: Plan) -> list[dict[str, Any]]:
    """Every operator that did not get what was asked for."""
    return [
        {"name": op.name, "type": op.label, "precision": decision.precision, "reason": decision.reason}
        for op, decision in plan.decisions.items()
        if decision.reason
    ]


def build_report(
    original: Model, model: Model, size: int, settings: Settings, plan: Plan, proof: Proof
) -> dict[str, Any]:
    score = proof.score
    warnings = [
        *plan.notes,
        *_unseen(model, plan),
        *_lesser_findings(original, model, settings),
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
        "output": {"path": None, "bytes": size, "format": model.format},
        "settings": {"target": settings.target.name, **{name: getattr(settings, name) for name in _SHOWN_SETTINGS}},
        "operators": dict(Counter(decision.precision for decision in plan.decisions.values()).most_common()),
        "wide_operators": wide_operators(plan),
        "proof": proof.method,
        "sqnr_db": round(score.sqnr, 2) if score else None,
        "outputs": [{"name": name, "sqnr_db": round(figure, 2)} for name, figure in score.parts] if score else [],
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


def _grouped(found: list[Finding]) -> list[str]:
    """One line for each kind of finding."""
    counts = Counter((finding.message, finding.remedy) for finding in found)
    first = {(finding.message, finding.remedy): finding.tensor for finding in reversed(found)}
    return [f"{first[key]}{f' and {n - 1} more' if n > 1 else ''}: {' '.join(key)}" for key, n in counts.items()]


def _require_runnable(original: Model, model: Model, settings: Settings) -> list[Finding]:
    """Returns the lesser findings. A custom operator is one, since applications register their own."""
    custom = {op.name for op in model.operators() if op.kind == "CUSTOM"}
    found = findings(model, settings.target)
    if errors := [finding for finding in found if finding.severity == "error" and finding.tensor not in custom]:
        listed = "".join(f"\n  {line}" for line in _grouped(errors))
        dynamic = any(-1 in tensor.declared_shape for tensor in model.graphs[0].inputs)
        hint = "An export with fixed input shapes needs fewer kinds of operator. " if dynamic else ""
        raise GateError(
            f"{settings.target.title} would not run {original.path} correctly, so nothing was written.{listed}\n"
            f"{hint}You can also end the model before such an operator with --cut-at, or choose another --target."
        )
    return found


def _lesser_findings(original: Model, model: Model, settings: Settings) -> list[str]:
    warnings = _grouped(_require_runnable(original, model, settings))
    ports = [[tensor.dtype for tensor in m.graphs[0].inputs + m.graphs[0].outputs] for m in (original, model)]
    if "TFLITE_METADATA" in model.metadata and ports[0] != ports[1]:
        warnings.append("The model's metadata still describes the original inputs and outputs, which have changed.")
    return warnings


def _poor_result(model: Model, settings: Settings, proof: Proof) -> list[str]:
    if proof.score is None or proof.score.sqnr >= POOR_DB:
        return []
    outputs = {tensor.name for graph in model.entry_graphs() for tensor in graph.outputs}
    name, figure = min(proof.score.parts, key=lambda part: part[1])
    remedies = []
    if settings.effort != "best":
        remedies.append("--effort normal" if settings.effort == "fast" else "--effort best")
    if settings.output_type in ("int8", "uint8") and name not in outputs:  # one part of a concatenation
        remedies.append("--output-type int16 or float32")
    if settings.weights == "int4":
        remedies.append("--weights int8")
    remedies.append("leaving out --strict" if settings.strict else f"--min-sqnr {POOR_DB:g}")
    return [
        f"The result is poor: {name} has an SQNR of {figure:.1f} dB. Try {' or '.join(remedies)}; "
        "`qtool compare` shows which tensor is to blame."
    ]
