"""The steps of `quantize` for a language model, in order."""

from __future__ import annotations

import glob
import math
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from qtool.api.broken import broken
from qtool.api.language.allocation import FormChooser
from qtool.api.language.proof import Written, prove_bundle, prove_on_gpu, write_and_run
from qtool.api.language.report import build_report
from qtool.api.passages import Passages, gather_passages
from qtool.api.recipe import recipe_of
from qtool.api.request import Request
from qtool.errors import GateError
from qtool.evaluation.goals import Goal
from qtool.model import Model
from qtool.plan.precision import require_all_quantized
from qtool.plan.sections import ModelPlans, Weights
from qtool.progress import Progress
from qtool.reports.advice import finding_of_task
from qtool.reports.results.quantize import QuantizeReport
from qtool.techniques.gptq.decoder import DecoderFit
from qtool.workloads.language.language_model import LanguageModel
from qtool.workloads.language.scoring import Reference, Scores

# Of the error that a goal allows, for each further fit. The probes leave out the activations' own rounding, and a miss
# costs another fit, so they aim low. At last every layer gets its widest form.
_AIMS = (0.85, 0.85, 0)


def quantize_language(
    request: Request, lm: LanguageModel, path: Path, progress: Progress
) -> tuple[Model, QuantizeReport, dict[str, Any]]:
    """Writes to `path`, and returns the decoder, the report and the recipe."""
    settings = request.settings
    with threadpool_limits(1, "blas"):  # its own threads would change how sums are rounded
        passages = gather_passages(request, lm, progress)
        progress("Planning", 0, 1)
        will_fit = passages is not None and settings.effort.refines and settings.mode != "float16"
        plans = ModelPlans(lm, settings, will_fit)
        for owner in plans.by_section.values() if settings.strict else ():
            require_all_quantized(owner.prepared, owner.plan.decisions)
        asked = {weights: weights.form for weights in plans.weights}
        written = _on_text(plans, passages, path, progress) if passages else write_and_run(plans, path, None, progress)
        if written.scores and not (settings.allow_broken or settings.goals) and written.scores.task.is_broken():
            raise broken(
                lm.path, finding_of_task(written.scores.task), "--weights int8, a smaller --block-size, or more text"
            )
        written = prove_on_gpu(prove_bundle(lm, written, path), path, settings.target)
        report = build_report(request, plans, passages, written)
    recipe = recipe_of(request.options, settings, plans.main.plan)
    if settings.max_bytes is None:  # which the recipe keeps, unlike a goal
        recipe["rules"] += _rules_for(each for each in plans.weights if each.form != asked[each])
    return written.lm.model, report, recipe


def _rules_for(widened: Iterable[Weights]) -> list[dict[str, str]]:
    """Each signature has a name of its own for the same weights."""
    types = {op.operand(position).name: each.form.dtype for each in widened for op, position in each.users}
    return [{"tensor": glob.escape(name), "weights": dtype} for name, dtype in types.items()]


def _on_text(plans: ModelPlans, passages: Passages, path: Path, progress: Progress) -> Written:
    """Fits and measures. While a goal is missed, it does so again with wider weights where they gain most."""
    settings, chooser = plans.settings, FormChooser(plans, passages.fitting, progress)
    if (max_bytes := settings.max_bytes) is not None:
        chooser.fill(max_bytes)
    progress("Running the float model", 0, 1)
    reference = Reference(plans.lm, passages.judging, settings.threads)
    aims = list(_AIMS)
    while True:
        if plans.is_fitted:
            DecoderFit(plans, passages.fitting).run(progress)
        written = write_and_run(plans, path, reference, progress)
        scores = written.scores
        assert scores is not None
        if max_bytes is not None and written.proof.size > max_bytes:
            raise GateError(f"--max-bytes {max_bytes} cannot be met: the result takes {written.proof.size:,} bytes.")
        if not (missed := [goal for goal in settings.goals if goal.margin(scores.figures) < 0]):
            return written
        if max_bytes is not None or chooser.is_widest:
            limit = "with the widest weights" if max_bytes is None else f"within --max-bytes {max_bytes}"
            figure = scores.figures[missed[0].name]
            raise GateError(f"{missed[0]} cannot be met: {limit}, the figure is {figure:g}. Nothing was written.")
        chooser.widen(aims.pop(0) * min(_share_allowed(goal, scores) for goal in missed))


def _share_allowed(goal: Goal, scores: Scores) -> float:
    """Of the present noise. Each figure has a measure that grows about in step with it."""
    exact = (scores.task.float_result() or {}).get("perplexity", 1.0)
    measures: dict[str, Callable[[float], float]] = {
        "kl": lambda value: value,
        "perplexity": lambda value: math.log(max(value / exact, 1)),
        "agreement": lambda value: max(100 - value, 0) ** 2,
        "sqnr_db": lambda value: 10 ** (-value / 10),
    }
    allowed, present = (measures[goal.name](value) for value in (goal.value, scores.figures[goal.name]))
    return allowed / present if present else 0.0
