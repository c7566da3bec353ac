"""The steps of `quantize`, in order."""

from __future__ import annotations

import tempfile
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from qtool import formats, kernels
from qtool.api.broken import require_unbroken
from qtool.api.documents import PathLike
from qtool.api.interface import update_metadata
from qtool.api.observe import observe
from qtool.api.pixels import pixel_ranges
from qtool.api.recipe import checked_options, recipe_of
from qtool.api.report import build_report
from qtool.api.request import Request, make_request
from qtool.api.unmeasured import require_measurable_goals, without_partial_score
from qtool.api.verify import verify
from qtool.evaluation.evaluator import Score
from qtool.evaluation.latency import Latency, Timed, measure_latency
from qtool.formats.output import atomic_output
from qtool.model import Model
from qtool.options.rules import Matches, match_rules
from qtool.plan.planner import Plan, Planner
from qtool.plan.precision import decide, require_all_quantized
from qtool.plan.prepare import plain_float, prepare
from qtool.plan.prepared import Prepared
from qtool.plan.rewrite import rewrite
from qtool.progress import Progress, checked_progress
from qtool.reports.results.quantize import QuantizeReport
from qtool.transforms.cut import has_opaque_operators
from qtool.workloads.samples import Observed


class Result(NamedTuple):
    model: Model
    report: QuantizeReport  # what --json prints
    recipe: dict[str, Any]  # the options, with the precisions that were found by measuring as rules


class _Choices(NamedTuple):
    plan: Plan
    steps: list[Any]  # the techniques that were tried
    score: Score | None  # if candidates were measured


def quantize(
    model: Model | PathLike,
    calibration: Any = None,
    *,
    recipe: PathLike | Mapping[str, Any] | None = None,
    progress: Progress | None = None,
    **options: Any,
) -> Result:
    """Quantizes a float model, which is left as it is. The options are the flags, with underscores for hyphens.

    `calibration` is a path, arrays or an iterable of samples. With `output`, the result is also saved there.
    """
    request = make_request(model, recipe, checked_options(options) | {"calibration": calibration})
    return run_pipeline(request, checked_progress(progress))


def run_pipeline(
    request: Request, progress: Progress, observer: Callable[[Request, Model, Progress], Observed] = observe
) -> Result:
    settings = request.settings
    if request.output:
        request.require_writable(request.output)
    if request.package:
        from qtool.api.language.pipeline import quantize_language

        with kernels.limit_threads(settings.threads), _destination(request.output) as path:
            return Result(*quantize_language(request, request.package, path, progress))
    with kernels.limit_threads(settings.threads):
        model = plain_float(request.model, settings, request.data_options.input_shapes)
        require_measurable_goals(model, settings)
        matches = _matches(request, model)
        observed = observer(request, model, progress)
        prepared = prepare(model, settings, observed.stats, matches)
        quantized, (plan, steps, score) = _quantized(request.model, prepared, observed, progress)
        observed = observed.for_goals(settings.goals)
        progress("Writing", 0, 1)
        with _destination(request.output) as path:
            with path.open("wb") as stream:
                formats.write(quantized, stream, settings.format)
            proof = without_partial_score(verify(quantized, path, settings, observed.evaluator, score), quantized)
            require_unbroken(quantized, settings, proof.score, observed.evaluator)
            latency = _latency(request, observed, quantized, path)
            report = build_report(request, observed, plan, steps, quantized, proof, latency)
    return Result(quantized, report, recipe_of(request.options, settings, plan))


def _matches(request: Request, model: Model) -> Matches:
    """The user's rules, over the range that a uint8 image input must have."""
    matches = match_rules(model, [rule for rule in request.settings.rules if not rule.found])
    pixels = pixel_ranges(model, request.data_options, request.settings.input_type)
    return matches._replace(ranges=pixels | matches.ranges)


def _quantized(original: Model, prepared: Prepared, observed: Observed, progress: Progress) -> tuple[Model, _Choices]:
    settings, planner = prepared.settings, Planner(observed.feedback)
    if settings.strict:  # ahead of the long work
        require_all_quantized(prepared, decide(prepared))

    def finished(plan: Plan, model: Model) -> Plan:
        if settings.strict:  # again, since some kernels turn out not to suit the scales
            require_all_quantized(prepared, plan.decisions)
        update_metadata(original, model)
        return replace(plan, notes=[*plan.notes, *settings.target.finish(model)])

    if not (settings.max_bytes or settings.goals or (observed.evaluator and settings.effort.refines)):
        model = rewrite(prepared.model, plan := planner.plan(prepared), settings.target, settings.format).model
        return model, _Choices(finished(plan, model), [], None)

    from qtool.search.search import search

    candidate, steps = search(prepared, planner, observed, finished, progress)
    return candidate.model, _Choices(candidate.plan, steps, candidate.score if observed.evaluator else None)


def _latency(request: Request, observed: Observed, quantized: Model, path: Path) -> Latency:
    """Against the user's own file, unless the result ends earlier than that, or LiteRT cannot run it."""
    settings, evaluator, graph = request.settings, observed.evaluator, observed.timed_graph
    if not (evaluator and settings.effort.refines):
        return measure_latency(Timed(request.model, graph), Timed(quantized, graph), settings.target, None)
    samples, index = evaluator.samples[0]
    differs = settings.cut_at or has_opaque_operators(request.model)
    original, file = (evaluator.reference, None) if differs else (request.model, request.file)
    models = Timed(original, graph, file), Timed(quantized, graph, path)
    return measure_latency(*models, settings.target, samples[index])


@contextmanager
def _destination(output: Path | None) -> Iterator[Path]:
    if output:
        with atomic_output(output) as path:
            yield path
    else:
        with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as folder:
            yield Path(folder, "model")
