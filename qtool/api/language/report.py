"""What `quantize` says about a language model."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

from qtool.api.language.proof import Written
from qtool.api.passages import Passages, enough_tokens
from qtool.api.report import file_report
from qtool.api.request import Request
from qtool.evaluation.latency import Timed, measure_latency
from qtool.formats.bundle import FORMAT
from qtool.plan.sections import ModelPlans, Weights
from qtool.reports.diagnostics import Diagnostic, coded, diagnosed
from qtool.reports.results.quantize import QuantizeReport, Section
from qtool.targets.weight_forms import WeightForm, in_words
from qtool.workloads.language import litert_lm


def build_report(request: Request, plans: ModelPlans, passages: Passages | None, written: Written) -> QuantizeReport:
    settings, lm, scores = request.settings, written.lm, written.scores
    section_plans = [owner.plan for owner in plans.by_section.values()]
    timed = Timed(lm.model, 0 if lm.fault else lm.decoder.decode_index)
    fitted = passages.fitting.size if passages and plans.is_fitted else 0
    judged = len(passages.judging) if passages else 0
    return {
        **file_report(request, section_plans, FORMAT if lm.bundle else lm.model.format, written.proof),
        **settings.target.runtimes_report(lm.model),
        "sqnr_db": scores.sqnr_db if scores else None,
        "sqnr_interval": None,  # a passage's tokens are not independent, and the passages are too few
        "task": scores.task.report() | {"unit": scores.task.figures["kl"].unit, "interval": None} if scores else None,
        "outputs": [{"name": "logits", "sqnr_db": scores.sqnr_db}] if scores else [],
        "latency": measure_latency(timed, timed, settings.target, None) | {"quantized_ms": written.step_ms},
        "steps": [],
        "samples": {
            "used": len(passages.fitting) + judged * passages.is_held_back if passages else 0,
            "judged": judged,
            "held_back": bool(passages and passages.is_held_back),
        },
        "language": {
            "text": ("own" if passages.is_own else "given") if passages else None,
            "fitted_tokens": fitted,
            "judged_tokens": scores.tokens if scores else 0,
            "weights": _weights_by_form(plans.weights),
            "sections": _sections(plans, is_measured=scores is not None),
            "continuation": None if written.continuation is None else litert_lm.PROMPT + written.continuation,
        },
        **diagnosed(
            [
                *coded("plan", *(note for plan in section_plans for note in plan.notes)),
                *coded("runtime", *written.proof.warnings),
                *_advice(plans, fitted, written),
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
    def described(form: WeightForm) -> str:
        return in_words(form.code) + (f" of {form.block_size}" if form.block_size else "")

    counts: Counter[str] = Counter()
    for weights in buffers:
        counts[described(weights.form)] += weights.tensor.size
    return dict(counts.most_common())


def _advice(plans: ModelPlans, fitted: int, written: Written) -> list[Diagnostic]:
    scores, advice = written.scores, []
    forms = {weights.form for weights in plans.weights}
    has_int4 = any(form.dtype == "int4" for form in forms)
    if fault := written.lm.fault:
        advice += coded(
            "not-measured", f"Only the weights were rounded, since qtool cannot run this model on text: {fault}."
        )
    elif has_int4 and not scores:
        advice += coded(
            "not-calibrated",
            "Without text, int4 makes a small model much worse. "
            "Add --calibration TEXT, or --self-calibrate, which needs no data.",
        )
    if has_int4 and 0 < fitted < (enough := enough_tokens(plans.lm)):
        advice += coded(
            "few-samples", f"The fit had only {fitted:,} tokens. This model needs {enough:,}: give it more text."
        )
    if scores and scores.task.is_poor():
        remedies = [] if plans.is_fitted else ["--effort normal"]
        remedies += ["--block-size 32"] if has_int4 and not any(form.block_size for form in forms) else []
        remedies.append(f"--goal kl={scores.task.figures['kl'].poor:g}")
        advice += coded(
            "poor", f"The result is poor: its KL divergence is {scores.figures['kl']:.2f}. Try {' or '.join(remedies)}."
        )
    return advice
