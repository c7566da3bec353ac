"""What `quantize` says about a language model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from qtool.api.passages import Passages, enough_tokens
from qtool.api.report import file_report
from qtool.api.request import Request
from qtool.api.verify import Verification
from qtool.api.workload import Quantized
from qtool.evaluation.evaluator import Score
from qtool.evaluation.latency import Timed, measure_latency
from qtool.formats.bundle import FORMAT
from qtool.plan.sections import ModelPlans, Weights
from qtool.reports.advice import on_verdict
from qtool.reports.diagnostics import Diagnostic, coded, diagnosed
from qtool.reports.results.quantize import QuantizeReport, Section
from qtool.reports.verdict import Evidence, judge
from qtool.targets.weight_schemes import WeightScheme, in_words
from qtool.workloads.language import litert_lm


def build_report(
    request: Request, plans: ModelPlans, passages: Passages | None, quantized: Quantized, verification: Verification
) -> QuantizeReport:
    settings, lm, score = request.settings, plans.lm.with_models(quantized.sections), verification.score
    task, sqnr = (score.task, round(score.sqnr, 2)) if score else (None, None)
    timed = Timed(lm.model, 0 if lm.fault else lm.decoder.decode_index)
    fitted = passages.fitting.size if passages and plans.is_fitted else 0
    judged = len(passages.judging) if passages else 0
    verdict = judge(Evidence(task, ()) if task else None)
    return {
        **file_report(request, quantized.plans, FORMAT if lm.bundle else lm.model.format, verification),
        **settings.target.runtimes_report(lm.model),
        "verdict": verdict,
        "sqnr_db": sqnr,
        "sqnr_interval": None,  # a passage's tokens are not independent, and the passages are too few
        "task": task.report() | {"unit": task.figures[task.headline].unit, "interval": None} if task else None,
        "outputs": [{"name": "logits", "sqnr_db": sqnr}] if sqnr is not None else [],
        "latency": measure_latency(timed, timed, settings.target, None) | {"quantized_ms": verification.step_ms},
        "steps": [],
        "samples": {
            "used": len(passages.fitting) + judged * passages.is_held_back if passages else 0,
            "judged": judged,
            "held_back": bool(passages and passages.is_held_back),
        },
        "language": {
            "text": ("own" if passages.is_own else "given") if passages else None,
            "fitted_tokens": fitted,
            "judged_tokens": len(task.records) if task else 0,
            "weights": _weights_by_form(plans.weights),
            "sections": _sections(plans, is_measured=score is not None),
            "continuation": None if verification.continuation is None else litert_lm.PROMPT + verification.continuation,
        },
        **diagnosed(
            [
                *coded("plan", *(note for plan in quantized.plans for note in plan.notes)),
                *coded("runtime", *verification.warnings),
                *_on_text(plans, fitted, score),
                *on_verdict(verdict, lm.model, settings, score, lm.model),
            ]
        ),
    }


def _sections(plans: ModelPlans, is_measured: bool) -> list[Section]:
    lm = plans.lm
    return [
        {
            "role": section.role or "model",
            "already_quantized": section not in plans.by_section,
            "weights": _weights_by_form(w for w in plans.weights if w.owner.prepared.model is model),
            "measured": is_measured and lm.runs_on_text(section),
        }
        for section, model in lm.models.items()
    ]


def _weights_by_form(buffers: Iterable[Weights]) -> dict[str, int]:
    def described(form: WeightScheme) -> str:
        return in_words(form.code) + (f" of {form.block_size}" if form.block_size else "")

    counts: Counter[str] = Counter()
    for weights in buffers:
        counts[described(weights.form)] += weights.tensor.size
    return dict(counts.most_common())


def _on_text(plans: ModelPlans, fitted: int, score: Score | None) -> list[Diagnostic]:
    """Whether the text was enough."""
    has_int4, found = any(weights.form.dtype == "int4" for weights in plans.weights), []
    if fault := plans.lm.fault:
        found += coded(
            "not-measured", f"Only the weights were rounded, since qtool cannot run this model on text: {fault}."
        )
    elif has_int4 and not score:
        found += coded(
            "not-calibrated",
            "Without text, int4 makes a small model much worse. "
            "Add --calibration TEXT, or --self-calibrate, which needs no data.",
        )
    if has_int4 and 0 < fitted < (enough := enough_tokens(plans.lm)):
        found += coded(
            "few-samples", f"The fit had only {fitted:,} tokens. This model needs {enough:,}: give it more text."
        )
    return found
