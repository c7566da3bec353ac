"""A model that is driven by samples, by sequences with state, or by no data at all."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from qtool.api.interface import update_metadata
from qtool.api.pixels import pixel_ranges
from qtool.api.report import build_report, verdict_on
from qtool.api.request import Request
from qtool.api.score_logits import with_score_logits
from qtool.api.unmeasured import require_measurable_goals, without_partial_score
from qtool.api.verify import Verification, verify
from qtool.api.workload import Quantized
from qtool.evaluation.latency import Latency, Timed, measure_latency
from qtool.formats.files import write_scratch
from qtool.model import Model
from qtool.model.origins import store_origins
from qtool.options.efforts import NORMAL
from qtool.options.rules import Matches, match_rules
from qtool.plan.float_activations import float_throughout
from qtool.plan.planner import Plan, Planner
from qtool.plan.precision import decide, require_all_quantized
from qtool.plan.prepare import plain_float, prepare
from qtool.plan.prepared import Prepared
from qtool.plan.rewrite import rewrite
from qtool.plan.rotations import may_rotate_normalized, rotate_normalized
from qtool.plan.speed import is_worth_timing, seconds_on_litert
from qtool.progress import Progress
from qtool.reports.results.quantize import QuantizeReport
from qtool.runtime import RunError
from qtool.runtime.probe import probe, with_true_shapes
from qtool.runtime.subsets import Subset, at_most, sample_ids
from qtool.search.constraints import CLEARLY, margin_loss
from qtool.transforms.canonicalize.stored_shapes import note_sample_shapes
from qtool.transforms.cut import has_opaque_operators
from qtool.transforms.editing import has_open_length
from qtool.workloads.samples import Observed

Observer = Callable[[Request, Model, Progress], Observed]

_SAMPLES_FOR_A_SIZE = 9


class SampleWorkload:
    def __init__(self, request: Request, progress: Progress, observer: Observer) -> None:
        self._progress, self._observer = progress, observer
        self._observe_and_prepare(request)

    def _observe_and_prepare(self, request: Request) -> None:
        model = plain_float(request.model, request.settings, request.data_options.input_shapes)
        require_measurable_goals(model, request.settings)
        matches = _matches(request, model)
        observed = self._observer(request, model, self._progress)
        request, self._observed = with_score_logits(request, model, observed, matches.keep)
        self._request, self._settings = request, request.settings
        self._reported = self._observed.for_report(request.settings.goals)
        self.evaluator = self._reported.evaluator
        _note_usual_shapes(model, self._observed.samples.all)
        self._prepared = prepare(model, request.settings, self._observed.stats, matches)
        if request.settings.strict:  # ahead of the long work
            require_all_quantized(self._prepared, decide(self._prepared))

    def quantize(self) -> Quantized:
        settings, prepared = self._settings, self._prepared
        planner = Planner(self._observed.feedback, {each.samples.graph_index for each in self._observed.samples.all})
        if not (settings.max_bytes or settings.goals or (self.evaluator and settings.effort.refines)):
            return self._without_search(planner)

        from qtool.search.search import search_samples

        found, steps = search_samples(prepared, planner, self._observed, self._finished, self._progress)
        return Quantized(found.model, [found.plan], found.score if self.evaluator else None, steps)

    def write(self, quantized: Quantized, path: Path) -> Verification:
        if self._settings.strict:  # again, since some kernels turn out not to suit the scales
            require_all_quantized(self._prepared, quantized.plans[0].decisions)
        write_scratch(quantized.model, path, self._settings.format)
        verification = verify(quantized.model, path, self._settings, self.evaluator, quantized.score)
        return without_partial_score(verification, quantized.model)

    def report(self, quantized: Quantized, verification: Verification, path: Path) -> QuantizeReport:
        return build_report(
            self._request, self._reported, quantized, verification, self._latency(quantized.model, path)
        )

    def _without_search(self, planner: Planner) -> Quantized:
        """Even the quickest effort does not return a poor model, where it may take another form and that helps."""
        settings, prepared = self._settings, self._prepared
        if may_rotate_normalized(prepared):
            rotate_normalized(prepared)
        plain = self._plain(prepared, planner)
        if not plain.score or verdict_on(plain.score, self.evaluator, self._request.model, settings)["grade"] != "poor":
            return plain
        if not is_worth_timing(prepared, seconds_on_litert(plain.plans[0].decisions)):
            # So small a model is searched in no time, and may well keep its integers.
            opened = [subset.samples for subset in self._observed.samples.all], self._observed.warnings
            self._observe_and_prepare(self._request._replace(settings=settings._replace(effort=NORMAL), opened=opened))
            return self.quantize()
        reason = f"{settings.mode} would lose too much at --effort fast"
        wide = self._plain(prepared.variant(float_throughout(prepared, plain.plans[0].decisions, reason)), planner)
        return wide if wide.score and CLEARLY * margin_loss(wide.score) < margin_loss(plain.score) else plain

    def _plain(self, prepared: Prepared, planner: Planner) -> Quantized:
        """It is scored only where another form could take its place."""
        settings, plan = self._settings, planner.plan(prepared)
        model = rewrite(prepared.model, plan, settings.target, settings.format).model
        plain = Quantized(model, [self._finished(plan, model)])
        if self.evaluator and settings.may_widen_layers:
            with suppress(RunError):  # verifying the file tells the user more
                return plain._replace(score=self.evaluator.score(model))
        return plain

    def _finished(self, plan: Plan, model: Model) -> Plan:
        update_metadata(self._request.model, model)
        notes = self._settings.target.finish(model)
        store_origins(model)
        return replace(plan, notes=[*plan.notes, *notes])

    def _latency(self, quantized: Model, path: Path) -> Latency:
        """Against the user's own file, unless the result ends earlier than that, or LiteRT cannot run it."""
        request, settings, evaluator, graph = self._request, self._settings, self.evaluator, self._reported.timed_graph
        if not (evaluator and settings.effort.refines):
            own = Timed(with_true_shapes(request.model), graph)
            return measure_latency(own, Timed(quantized, graph), settings.target, None)
        samples, index = evaluator.samples[0]
        differs = settings.cut_at or has_opaque_operators(request.model)
        original, file = (evaluator.reference, None) if differs else (with_true_shapes(request.model), request.file)
        models = Timed(original, graph, file), Timed(quantized, graph, path)
        return measure_latency(*models, settings.target, samples[index])


def _note_usual_shapes(model: Model, subsets: Sequence[Subset]) -> None:
    """Those of the sample of median size, among a few."""
    for index, subset in {each.samples.graph_index: each for each in subsets}.items():
        if has_open_length(graph := model.graphs[index]):
            some = (samples[at] for samples, at in sample_ids(at_most([subset], _SAMPLES_FOR_A_SIZE)))
            by_size = sorted(some, key=lambda sample: sum(array.size for array in sample))
            note_sample_shapes(graph, [array.shape for array in by_size[len(by_size) // 2]], probe)


def _matches(request: Request, model: Model) -> Matches:
    """The user's rules, over the range that a uint8 image input must have."""
    matches = match_rules(model, [rule for rule in request.settings.rules if not rule.found])
    pixels = pixel_ranges(model, request.data_options, request.settings.input_type)
    return matches._replace(ranges=pixels | matches.ranges)
