"""The forms of a model that samples drive.

Drafts find the regions that lose most. One takes a fraction of the time of a fit, and shows what activations lose.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import cached_property, partial

from qtool.errors import RunError
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.formats.files import size_of
from qtool.model import Model
from qtool.model.origins import store_origins
from qtool.plan.prepared import Overrides, merged
from qtool.runtime.subsets import at_most
from qtool.search.candidates import CandidateBuilder
from qtool.search.constraints import finite_loss
from qtool.search.fitting import Fitter
from qtool.search.ladders import Ladder, Ladders
from qtool.search.sensitivity import KnownSensitivity, Sensitivity, overrides_of
from qtool.search.space import Loss
from qtool.search.weight_errors import weight_errors
from qtool.workers import map_in_order
from qtool.workloads.samples import CONFIRMING_SAMPLES

# Of running one draft, by the count of its operators. A sample that takes long has many values to judge by.
_SECONDS, _FEWEST_SAMPLES = 0.05, 6
_SECONDS_TO_MATCH_BOXES = 0.003  # of one photo, which takes a small detector longer than running it
_SMALL_MODEL_SECONDS, _MANY_SAMPLES = 1e-5, 256
_SHARES_OF_ERROR = (1.0, 0.5, 0.0)  # of a layer in int4, in blocks and in int8


class SampleSpace:
    def __init__(self, builder: CandidateBuilder, fitter: Fitter) -> None:
        self._builder, self.fit = builder, fitter.fit
        self.settings, self.path = builder.settings, builder.prepared.model.path
        self.is_worth_timing = builder.is_worth_timing
        self._scores: dict[tuple[frozenset[object], bool], Score | None] = {}
        self._times: dict[frozenset[object], float] = {}
        self._latest: dict[tuple[frozenset[object], bool], Model] = {}  # a draft is often timed, and then scored

    def weight_ladder(self, start: Overrides) -> Ladder:
        return Ladders(self._builder, start).of_weights()

    def goal_ladders(self, start: Overrides, reason: str) -> Iterator[tuple[Overrides, Ladder]]:
        """Float weights come last, after small weights with float activations. Each ladder widens one thing."""

        def on_rung(ladder: Ladder, rung: int = -1) -> Overrides:
            return self.widened(start, overrides_of(ladder, [rung] * len(ladder)))

        if self.settings.weights == "int4":
            if small := Ladders(self._builder, start).for_goal(reason, large_weights=False):
                yield start, small
                start = on_rung(small, -2) if self.settings.costs else start
            if eight_bits := Ladders(self._builder, start).to_int8_weights(reason):
                yield start, eight_bits
                start = on_rung(eight_bits)
        if small := Ladders(self._builder, start).for_goal(reason, large_weights=False):
            yield start, small
            # Only the weights are left to blame then. Beside integer activations, drafts would not show which.
            start = on_rung(small) if self.settings.costs else start
        if large := Ladders(self._builder, start).for_goal(reason, large_weights=True):
            yield start, large

    def weight_sensitivity(self, start: Overrides, ladder: Ladder) -> Sensitivity:
        """Without samples, each matrix is taken to lose as much as any other."""
        builder = self._builder
        errors = weight_errors(builder, self._evaluator, start, ladder) if builder.evaluator else [1.0] * len(ladder)
        shares = ([_SHARES_OF_ERROR[rungs.index(rung)] for rung in rungs] for rungs in ladder)
        return KnownSensitivity(
            ladder, [[error * share for share in own] for error, own in zip(errors, shares, strict=True)]
        )

    def sensitivity(self, start: Overrides, ladder: Ladder, loss: Loss, rounds_at_top: bool = False) -> Sensitivity:
        """Errors count from the highest rungs, so that those of the weights, which all drafts share, drop out.

        Drafts are compared with the top one itself, unless that `rounds_at_top` its activations too. Any change
        ahead of a rounding makes it fall out anew, so then only the two losses can be compared.
        All get the techniques of the lowest rungs, so that they differ in nothing but their forms.
        """
        bottom, top = (merged(start, overrides_of(ladder, [rung] * len(ladder))) for rung in (0, -1))
        score_of = partial(self._score, for_integers=self._builder.has_integer_activations(bottom))
        floor = finite_loss(loss, highest := score_of(top))
        against_top = self._evaluator.against(highest.outputs) if highest and highest.outputs else None

        def error(score: Score | None) -> float:
            if rounds_at_top or not (against_top and score and score.outputs):
                return max(finite_loss(loss, score) - floor, 0)
            return finite_loss(loss, against_top.score_outputs(score.outputs))

        def measure(overrides: Sequence[Overrides]) -> Iterator[float]:
            """Building and loading a draft take one thread as long as its few samples do, so each gets its own."""
            forms, threads = [merged(start, each) for each in overrides], self.settings.threads
            return map(error, map_in_order(partial(score_of, threads=max(threads // len(forms), 1)), forms, threads))

        return Sensitivity(ladder, measure, self.settings.effort.trials, floor)

    def loss(self, overrides: Overrides, loss: Loss) -> float:
        """Against the float model."""
        return finite_loss(loss, self._score(overrides, self._builder.has_integer_activations(overrides)))

    def draft_size(self, overrides: Overrides) -> int:
        store_origins(draft := self._builder.draft(overrides, self._builder.has_integer_activations(overrides)))
        return size_of(draft)

    def time(self, overrides: Overrides) -> float:
        """With the conversions."""
        if (key := self._key(overrides)) not in self._times:
            self._draft(overrides, self._builder.has_integer_activations(overrides))
        return self._times[key]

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

    @cached_property
    def _evaluator(self) -> Evaluator:
        """Nothing is fitted in a draft, so any sample may judge."""
        builder, held_back = self._builder, self._builder.evaluator
        assert held_back
        has_sizes = all(-1 not in tensor.declared_shape[1:-1] for op in builder.operators for tensor in op.outputs)
        if builder.has_hazards and has_sizes and builder.seconds < _SMALL_MODEL_SECONDS:
            # Near a pole, one sample in a hundred can hold all the error.
            return held_back.on(at_most(builder.context.calibration, _MANY_SAMPLES))
        each = builder.seconds + _SECONDS_TO_MATCH_BOXES * held_back.has_rare_responses + 1e-9
        return held_back.thinned(max(int(_SECONDS / each), _FEWEST_SAMPLES))

    def _key(self, overrides: Overrides) -> frozenset[object]:
        choices = overrides.items() if self._builder.differs(overrides) else ()
        return frozenset((at, each.precision, each.weights, each.block_size) for at, each in choices)

    def _draft(self, overrides: Overrides, for_integers: bool) -> Model:
        key, costs = self._key(overrides), self.settings.costs
        draft = self._latest.get((key, for_integers)) or self._builder.draft(overrides if key else {}, for_integers)
        self._latest = {(key, for_integers): draft}
        self._times[key] = sum(map(costs.with_callees, draft.entry_graphs())) if costs else 0.0
        return draft

    def _score(self, overrides: Overrides, for_integers: bool, threads: int | None = None) -> Score | None:
        if (key := (self._key(overrides), for_integers)) not in self._scores:
            trials = self.settings.effort.trials
            self._builder.context.progress("Testing precisions", len(self._scores) % trials, trials)
            draft = self._draft(overrides, for_integers)
            try:
                self._scores[key] = self._evaluator.score(draft, threads=threads)
            except RunError:
                self._scores[key] = None
        return self._scores[key]
