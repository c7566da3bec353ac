"""The steps of `quantize` for a language model, in order."""

from __future__ import annotations

import glob
import math
import tempfile
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from threadpoolctl import threadpool_limits

from qtool import kernels
from qtool.errors import GateError
from qtool.evaluation.goals import Goal
from qtool.formats.output import atomic_output
from qtool.language.package import Package
from qtool.language.scoring import Reference, Scores
from qtool.model import Model
from qtool.progress import Progress
from qtool.quantizer.language.allocation import Allocator
from qtool.quantizer.language.fit import DecoderFit
from qtool.quantizer.language.passages import Passages, gather_passages
from qtool.quantizer.language.plans import ModelPlans, Weights
from qtool.quantizer.language.proof import Written, prove_bundle, write_and_run
from qtool.quantizer.language.report import build_report
from qtool.quantizer.options.recipe import recipe_of
from qtool.quantizer.options.request import Request
from qtool.quantizer.plan.precision import require_all_quantized

# Each try is a whole fit. After so many, every layer gets its widest form.
_TRIES_FOR_GOALS = 2
# The survey leaves out the activations' own rounding, and a miss costs another fit, so it aims this much lower.
_AIM = 0.85


def quantize_language(
    request: Request, package: Package, progress: Progress
) -> tuple[Model, dict[str, Any], dict[str, Any]]:
    """The decoder, the report and the recipe."""
    settings = request.settings
    with ExitStack() as stack:
        stack.enter_context(kernels.limit_threads(settings.threads))
        stack.enter_context(threadpool_limits(1, "blas"))  # its own threads would change how sums are rounded
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True)))
        passages = gather_passages(request, package, progress)
        progress("Planning", 0, 1)
        will_fit = passages is not None and settings.effort.refines and settings.mode != "float16"
        plans = ModelPlans(package, settings, will_fit)
        for owner in plans.by_section.values() if settings.strict else ():
            require_all_quantized(owner.prepared, owner.plan.decisions)
        asked = {weights: weights.form for weights in plans.weights}
        path = stack.enter_context(atomic_output(request.output)) if request.output else scratch / "result"
        if passages:
            written = _on_text(request, plans, passages, path, progress)
        else:
            written = write_and_run(plans, path, None, progress)
        written = prove_bundle(package, written, path)
        report = build_report(request, plans, passages, written)
    recipe = recipe_of(request.options, settings, plans.main.plan)
    if settings.max_bytes is None:  # which the recipe keeps, unlike a goal
        recipe["rules"] += _rules_for(each for each in plans.weights if each.form != asked[each])
    return written.package.model, report, recipe


def _rules_for(widened: Iterable[Weights]) -> list[dict[str, str]]:
    """Each signature has a name of its own for the same weights."""
    types = {op.operand(position).name: each.form.dtype for each in widened for op, position in each.users}
    return [{"tensor": glob.escape(name), "weights": dtype} for name, dtype in types.items()]


def _on_text(request: Request, plans: ModelPlans, passages: Passages, path: Path, progress: Progress) -> Written:
    """Fits and measures. While a goal is missed, it does so again with wider weights where they gain most."""
    settings, max_bytes = request.settings, request.settings.max_bytes
    allocator = Allocator(plans, passages.fitting, max_bytes is not None, progress)
    allocation = allocator.asked if max_bytes is None else allocator.within(max_bytes)
    progress("Running the float model", 0, 1)
    reference, tries = Reference(plans.package, passages.judging, settings.threads), 0
    while True:
        if max_bytes is not None or tries:
            allocator.apply(allocation)
        if plans.is_fitted:
            DecoderFit(plans, passages.fitting).run(progress)
        written = write_and_run(plans, path, reference, progress)
        assert written.scores is not None
        if max_bytes is not None and written.size > max_bytes:
            raise GateError(f"--max-bytes {max_bytes} cannot be met: the result takes {written.size:,} bytes.")
        if not (missed := [goal for goal in settings.goals if goal.margin(written.scores.figures) < 0]):
            return written
        if max_bytes is not None or allocation == allocator.largest:
            limit = "with the widest weights" if max_bytes is None else f"within --max-bytes {max_bytes}"
            figure = written.scores.figures[missed[0].name]
            raise GateError(f"{missed[0]} cannot be met: {limit}, the figure is {figure:g}. Nothing was written.")
        share, tries = _AIM * min(_share_allowed(goal, written.scores) for goal in missed), tries + 1
        allocation = allocator.improving(allocation, share) if tries <= _TRIES_FOR_GOALS else allocator.largest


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
