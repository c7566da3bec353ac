"""A language model, which is driven by text and its caches."""

from __future__ import annotations

from pathlib import Path

from threadpoolctl import threadpool_limits

from qtool.api.passages import gather_passages
from qtool.api.request import Request
from qtool.api.text_report import build_report
from qtool.api.text_verification import prove_bundle, prove_on_gpu, write_sections
from qtool.api.verify import Verification
from qtool.api.workload import Quantized
from qtool.evaluation.evaluator import Evaluator
from qtool.plan.precision import require_all_quantized
from qtool.plan.sections import ModelPlans
from qtool.progress import Progress
from qtool.reports.results.quantize import QuantizeReport
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import time_a_step


class TextWorkload:
    evaluator: Evaluator | None = None

    def __init__(self, request: Request, lm: LanguageModel, progress: Progress) -> None:
        self._request, self._lm, self._progress, settings = request, lm, progress, request.settings
        with threadpool_limits(1, "blas"):  # its own threads would change how sums are rounded
            self._passages = gather_passages(request, lm, progress)
            progress("Planning", 0, 1)
            will_fit = self._passages is not None and settings.effort.refines and settings.mode != "float16"
            self._plans = ModelPlans(lm, settings, will_fit)
        for owner in self._plans.by_section.values() if settings.strict else ():
            require_all_quantized(owner.prepared, owner.plan.decisions)

    def quantize(self) -> Quantized:
        plans, score = self._plans, None
        if self._passages and plans.is_fitted:
            from qtool.techniques.decoder_balancing import balance_channels

            with threadpool_limits(1, "blas"):
                balance_channels(plans, self._passages.fitting, self._progress)
        asked = {weights: weights.form for weights in plans.weights}
        if self._passages:
            from qtool.search.search import search_text

            sections, score = search_text(plans, self._passages.fitting, self._passages.judging, self._progress)
        else:
            sections = plans.rewritten()
        # A recipe keeps a size, and not a goal.
        widened = [each for each in asked if each.form != asked[each] and not plans.settings.max_bytes]
        section_plans = [owner.plan for owner in plans.by_section.values()]
        return Quantized(next(iter(sections.values())), section_plans, score, (), sections, widened)

    def write(self, quantized: Quantized, path: Path) -> Verification:
        settings, lm = self._request.settings, self._plans.lm.with_models(quantized.sections)
        verification = write_sections(quantized.sections, lm.bundle, path, settings)._replace(score=quantized.score)
        if not lm.fault:
            verification = verification._replace(
                method="run", runtime=verification.runtime or "litert", step_ms=time_a_step(lm)
            )
        return prove_on_gpu(self._lm, prove_bundle(self._lm, verification, path), path, settings.target)

    def report(self, quantized: Quantized, verification: Verification, path: Path) -> QuantizeReport:
        return build_report(self._request, self._plans, self._passages, quantized, verification)
