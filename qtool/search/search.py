"""Chooses every operator's precision. The default, a goal and a size are constraints on the same choice."""

from __future__ import annotations

import math

from threadpoolctl import threadpool_limits

from qtool.evaluation.evaluator import Score
from qtool.formats.bundle import Section
from qtool.model import Array, Model
from qtool.operators import record_of
from qtool.plan.float_activations import float_throughout
from qtool.plan.front_end import unpacked_filters
from qtool.plan.planner import Planner
from qtool.plan.prepared import Overrides, Prepared, merged
from qtool.plan.sections import ModelPlans
from qtool.progress import Progress
from qtool.search.arithmetic import Found, with_best_arithmetic
from qtool.search.candidates import Candidate, CandidateBuilder, Finish
from qtool.search.climb import NO_COST, SAME, Climb, for_goals
from qtool.search.constraints import CLEARLY, DESTROYED, Margin, margin_loss, total_loss
from qtool.search.fitting import Fitter, Step
from qtool.search.ladders import Ladder, Ladders
from qtool.search.sample_space import SampleSpace
from qtool.search.sensitivity import overrides_of
from qtool.search.size import TooLargeError, within_size
from qtool.search.space import Fitted
from qtool.targets.costs import is_noticeable
from qtool.techniques.technique import Context
from qtool.workloads.samples import Observed

# Where integers are wanted, operators are widened only if that divides the error by this, which is 4 dB.
_RESCUE = 2.5
_MOST_MENDED = 20.0  # 13 dB, the most that the techniques were seen to gain
_GROWTH, _MOST_GROWTH = 1.15, 3  # of a file with int8 weights by float layers: by default, and short of the float model
_MENDABLE = 6.0  # a fit leaves a tenth to a third of a draft's error, since it also mends the rounding of weights


def search_samples(
    prepared: Prepared, planner: Planner, observed: Observed, finish: Finish, progress: Progress
) -> tuple[Candidate, list[Step]]:
    """Returns the result, and the techniques that were tried on it."""
    samples, evaluator, settings = observed.samples, observed.evaluator, prepared.settings
    context = Context(samples.all, samples.fitting, {}, planner, settings.effort.fit, progress, {})
    if evaluator:
        context = context._replace(
            saliencies=evaluator.saliencies,
            row_weights=evaluator.row_weights,
            corrects_earlier_layers=not evaluator.has_rare_responses,
        )

    def best_of(model: Prepared) -> Found:
        builder = CandidateBuilder(model, context, evaluator, finish)
        fitter = Fitter(builder)
        builder.adopted = fitter.judge_early_edits()
        candidate = fitter.fit(_Search(builder, fitter).run().overrides)
        return candidate, fitter.steps_of(candidate)

    # How BLAS splits a product over threads changes its rounding, so it gets one and the work is shared out here.
    with threadpool_limits(1, "blas"):
        return with_best_arithmetic(prepared, best_of) if settings.chooses_arithmetic else best_of(prepared)


def search_text(
    plans: ModelPlans, fitting: Array, judging: Array, progress: Progress
) -> tuple[dict[Section, Model], Score]:
    """Returns the quantized models, and leaves their forms in the plans. The default has no activations to trade."""
    from qtool.search.text_space import TextSpace

    settings, space = plans.settings, TextSpace(plans, fitting, judging, progress)
    with threadpool_limits(1, "blas"):
        start = within_size(space, {}) if settings.max_bytes else {}
        found = space.fit(for_goals(space, start).overrides if settings.goals else start)
        return space.sections_of(found), found.score


class _Search:
    def __init__(self, builder: CandidateBuilder, fitter: Fitter) -> None:
        self._builder, self._settings, self._fit = builder, builder.settings, fitter.fit
        self._space = SampleSpace(builder, fitter)
        self._speed_ladders: dict[frozenset[object], Ladder] = {}

    def run(self) -> Fitted:
        settings = self._settings
        # A saved recipe holds what this search found.
        is_open = self._builder.evaluator and settings.effort.refines and not any(rule.found for rule in settings.rules)
        may_trade = bool(is_open and settings.may_widen_layers)
        if may_trade and settings.max_bytes:
            start = self._within_size_in_any_form()
        else:
            start = self._rescued(self._with_float_loops(), may_trade) if is_open and settings.is_static else {}
            if settings.max_bytes:
                start = self._within_size(start)
            elif may_trade:
                start = self._with_free_accuracy(self._with_float_head(self._with_small_spectrogram(start)))
        if settings.goals:
            return for_goals(self._space, start)
        return self._within_margin(start) if may_trade else self._fit(start)

    def _with_float_loops(self) -> Overrides:
        """They cost only a conversion on each side of each iteration, so any gain above the noise will do."""
        if not (loops := Ladders(self._builder, {}).float_loops()):
            return {}
        narrow, wide = (self._space.loss(overrides, total_loss) for overrides in ({}, loops))
        return loops if narrow > (1 + SAME) * wide else {}

    def _rescued(self, start: Overrides, may_trade: bool) -> Overrides:
        """Widens the few operators that integers destroy, such as a logarithm, whatever else is asked for."""
        ladders = Ladders(self._builder, start)
        # On a large model the margin sees to the rest, unless an operator spoils the values and not the task.
        ladder = ladders.of_hazards() if may_trade and self._builder.is_worth_timing else ladders.without_layers()
        bearable = 1 if self._builder.has_hazards else DESTROYED
        if not ladder or (narrow := self._space.loss(start, total_loss)) <= bearable:
            return start
        wide = self._space.loss(merged(start, overrides_of(ladder, [-1] * len(ladder))), total_loss)
        # Where speed is no matter and this would not do, the margin gives float activations to all.
        if narrow < _RESCUE * wide or (may_trade and not self._builder.is_worth_timing and wide > DESTROYED):
            return start
        # A fit of many layers can gain as much by itself. If it does, it is the result, and so no time is lost.
        may_mend = not may_trade and self._builder.is_worth_timing and narrow < _MOST_MENDED * wide
        if may_mend and total_loss(self._fit(start).score) < _RESCUE * wide:
            return start
        sensitivity = self._space.sensitivity(start, ladder, total_loss, rounds_at_top=True)
        widened = self._builder.without_pins(sensitivity.cheapest_within(SAME * wide).overrides)
        hazards = sorted({hazard for at in widened if (hazard := record_of(self._builder.operators[at]).hazard)})
        if not hazards and narrow < DESTROYED:
            return start  # the plain rounding of many operators, much of which a fit makes up for
        gain = 10 * math.log10(narrow / max(wide, 1e-9 * narrow))
        reason = (
            f"part of {' and '.join(hazards)}: " * bool(hazards) + f"{self._settings.mode} would lose {gain:.0f} dB"
        )
        widened = ladders.with_enclosed(widened, ladder)
        return merged(start, {position: choice._replace(reason=reason) for position, choice in widened.items()})

    def _with_small_spectrogram(self, start: Overrides) -> Overrides:
        """The more its float filters add to the file, the more of the margin their rounding may take."""
        if not (unpacked := unpacked_filters(self._builder.prepared, self._builder.decisions)):
            return start
        small, size = merged(start, unpacked), self._space.draft_size
        loss = self._space.loss(merged(Ladders(self._builder, {}).all_float(), unpacked), margin_loss)
        return small if loss < min(size(start) / size(small) - 1, DESTROYED) else start

    def _with_float_head(self, start: Overrides) -> Overrides:
        evaluator, time = self._builder.evaluator, self._space.time
        if not (evaluator and evaluator.has_rare_responses):
            return start
        wide = merged(start, Ladders(self._builder, start).float_head())
        added = time(wide) - time(start)
        return start if is_noticeable(added, time(start), self._builder.prepared.model.graphs[0]) else wide

    def _with_free_accuracy(self, start: Overrides) -> Overrides:
        """Float activations throughout, where they are as fast. A transformer's are, and lose far less."""
        if not self._builder.is_worth_timing:
            return start
        if sum(rungs[1].cost for rungs in self._speed_ladder(start)) > NO_COST:
            return start
        ladder = Ladders(self._builder, start).for_speed("float activations are as fast, and more accurate")
        floats = overrides_of(ladder, [1] * len(ladder))
        return merged(start, floats) if self._builder.differs(floats, start) else start

    def _speed_ladder(self, start: Overrides) -> Ladder:
        if (key := frozenset(start.items())) not in self._speed_ladders:
            reason = "a faster form would lose too much accuracy"
            self._speed_ladders[key] = Ladders(self._builder, start).for_speed(reason)
        return self._speed_ladders[key]

    def _within_size(self, start: Overrides) -> Overrides:
        """A spectrogram's float filters are the first bytes to go."""
        unpacked, limit = unpacked_filters(self._builder.prepared, self._builder.decisions), self._settings.max_bytes
        is_too_large = unpacked and limit and self._space.draft_size(start) > limit
        return within_size(self._space, merged(start, unpacked) if is_too_large else start)

    def _within_size_in_any_form(self) -> Overrides:
        """Float activations are the more accurate, but integers may take a few bytes less."""
        floats = float_throughout(
            self._builder.prepared, self._builder.decisions, "it is more accurate in the same size"
        )
        try:
            return self._within_size(floats)
        except TooLargeError as error:
            least = error.size
        try:
            return self._within_size(self._rescued(self._with_float_loops(), may_trade=True))
        except TooLargeError as error:
            raise TooLargeError(self._space, min(least, error.size)) from None

    def _within_margin(self, start: Overrides) -> Fitted:
        """The fastest form within the margin or, if there is none, the fastest that is as good as the best."""
        if not (ladder := self._speed_ladder(start)):
            return self._fit(start)
        climb = Climb(self._space, start, ladder, Margin())
        is_likely = self._space.loss(start, margin_loss) <= _MENDABLE
        climb.approach(from_lowest=is_likely or self._settings.max_bytes is not None)
        return climb.cheapest(1) or self._with_few_float_weights(climb.as_good_as_any())

    def _with_few_float_weights(self, best: Fitted) -> Fitted:
        """Where int8 weights alone miss the margin, one small layer may be to blame, such as a regression head.

        A size's spare bytes go to such layers. Without one, the file grows only if that mends a great loss.
        """
        given, loss = self._settings.max_bytes, margin_loss(best.score)
        has_int4 = self._settings.weights == "int4" or any(each.weights == "int4" for each in best.overrides.values())
        if has_int4 or loss <= (1 if given else DESTROYED):
            return best
        reason = "int8 weights would lose too much accuracy"
        if not (ladder := Ladders(self._builder, best.overrides).to_float_weights(reason)):
            return best
        sensitivity = self._space.sensitivity(best.overrides, ladder, margin_loss)
        limit = min(given, _MOST_GROWTH * best.size) if given else _GROWTH * best.size
        chosen, cost = sensitivity.most_accurate_within(limit / best.size - 1)
        # A cost is a share of the weights' bytes, but counts shared ones for each user. So the size has the last word.
        while cost and self._space.draft_size(self._space.widened(best.overrides, chosen)) > limit:
            chosen, cost = sensitivity.most_accurate_within(0.8 * cost)
        if not cost:
            return best
        wider = self._fit(self._space.widened(best.overrides, chosen))
        is_better = (1 + SAME if given else CLEARLY) * margin_loss(wider.score) < loss
        return wider if is_better and wider.size <= limit else best
