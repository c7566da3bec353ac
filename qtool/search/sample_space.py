"""The forms of a model that samples drive. Drafts are run to find the regions that lose most."""

from __future__ import annotations

from collections.abc import Iterator
from functools import cached_property

from qtool.evaluation.evaluator import Evaluator, Score
from qtool.formats.files import size_of
from qtool.plan.prepared import Overrides, merged
from qtool.runtime.subsets import at_most
from qtool.search.candidates import CandidateBuilder
from qtool.search.constraints import margin_loss
from qtool.search.fitting import Fitter
from qtool.search.ladders import Ladder, Ladders
from qtool.search.sensitivity import KnownSensitivity, Sensitivity
from qtool.search.space import Loss
from qtool.search.trials import Trials
from qtool.workloads.samples import CONFIRMING_SAMPLES

_ASSUMED_ERRORS = (1.0, 0.5, 0.0)  # of any layer in int4, in blocks and in int8, where no samples tell


class SampleSpace:
    def __init__(self, builder: CandidateBuilder, fitter: Fitter, trials: Trials | None) -> None:
        self._builder, self._trials, self.fit = builder, trials, fitter.fit
        self.settings, self.path = builder.settings, builder.prepared.model.path
        self.is_worth_timing = builder.is_worth_timing

    def weight_ladder(self, start: Overrides) -> Ladder:
        return Ladders(self._builder, start).of_weights()

    def goal_ladders(self, start: Overrides, reason: str) -> Iterator[Ladder]:
        """Float weights come last, after small weights with float activations."""
        return (Ladders(self._builder, start).for_goal(reason, large_weights) for large_weights in (False, True))

    def weight_sensitivity(self, start: Overrides, ladder: Ladder) -> Sensitivity:
        if self._trials:
            return self._trials.sensitivity(start, ladder, margin_loss, rounds_at_top=True)
        return KnownSensitivity(ladder, [[_ASSUMED_ERRORS[rungs.index(each)] for each in rungs] for rungs in ladder])

    def sensitivity(self, start: Overrides, ladder: Ladder, loss: Loss) -> Sensitivity:
        assert self._trials
        return self._trials.sensitivity(start, ladder, loss, rounds_at_top=False)

    def draft_size(self, overrides: Overrides) -> int:
        self.settings.target.finish(draft := self._builder.draft(overrides))
        return size_of(draft)

    def time(self, overrides: Overrides) -> float:
        assert self._trials
        return self._trials.time(overrides)

    def widened(self, start: Overrides, overrides: Overrides) -> Overrides:
        widened = self._builder.without_pins(merged(start, overrides))
        return widened if self._builder.differs(widened, start) else start

    def confirm(self, overrides: Overrides) -> Score:
        return self._confirming.score(self.fit(overrides).model)

    def float_figures(self) -> dict[str, float]:
        return self._confirming.exact().figures

    @cached_property
    def _confirming(self) -> Evaluator:
        """The held-back samples are too few to count on."""
        assert self._builder.evaluator
        return self._builder.evaluator.on(at_most(self._builder.context.calibration, CONFIRMING_SAMPLES))
