"""Finds the cheapest form on a ladder that meets a constraint. Drafts suggest a form, and a full fit has the last word.

All errors here are mean squares, and 1 is the most that the constraint allows.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from qtool.plan.prepared import Overrides
from qtool.search.constraints import Constraint, Goals
from qtool.search.ladders import Ladder
from qtool.search.sensitivity import Form, Sensitivity
from qtool.search.space import Fitted, Space

SAME = 0.1  # any change to the scales moves an error by this share, which is 0.4 dB
NO_COST = 0.03  # of the float model's time
_AS_FAST = 1.07  # the target's costs tell no finer
_AIM = 0.75  # a result at the very limit would miss it on other data about as often as not
_ROOMY = 0.5  # a result this far within the limit may have been widened more than it needs
# What a fit leaves of a draft's error until that has been measured, and at least. They only suggest a form to fit.
_LEFT_BY_A_FIT, _LEAST_LEFT = 0.3, 0.05
_DOUBT = 2.0  # until then it may leave so many times less: from a ninth to the whole was measured
_FLOAT_ACTIVATIONS = ("dynamic", "weight-only", "float32")
_LOWEST = Form({}, 0, math.nan)  # whose draft need not run if it passes


class _Attempt(NamedTuple):
    form: Form
    candidate: Fitted
    error: float


class Climb:
    def __init__(self, space: Space, start: Overrides, ladder: Ladder, constraint: Constraint) -> None:
        self._space, self._settings, self._fit = space, space.settings, space.fit
        self._start, self._ladder, self._constraint = start, ladder, constraint
        self._attempts: list[_Attempt] = []

    def approach(self, from_lowest: bool) -> None:
        """The plain forms come first, since they show what the weights alone lose. Their drafts may show enough."""
        is_likely = from_lowest or self._sensitivity.plain(0).error * _LEFT_BY_A_FIT <= _AIM
        if is_likely and self._attempt(_LOWEST).error <= 1:
            return
        first, floor = next(self._sensitivity.plain_forms(), None), self._sensitivity.floor
        # If its mere draft passes, its fit can wait until no mix has beaten it.
        hopeful = first if first and floor + first.error <= _AIM else None
        if hopeful:
            self._try_mixes(hopeful, _LEFT_BY_A_FIT * floor)
        if self.cheapest(1):
            return
        if (plain := self._first_plain_form_to_pass()) and plain.form != hopeful:
            if first and first != plain.form and not self._is_worth_mixing(first):
                self._drop_lowest_rung()
            self._try_mixes(plain.form, max(plain.error - plain.form.error, 0))  # no fit foresees dynamic rounding
        elif not plain and self._sensitivity.stores_more:
            self._try_mixes(None, 0)

    def cheapest(self, limit: float) -> Fitted | None:
        passing = [attempt for attempt in self._attempts if attempt.error <= limit]
        return min(passing, key=lambda attempt: attempt.form.cost).candidate if passing else None

    def as_good_as_any(self) -> Fitted:
        return self.cheapest((1 + SAME) * min(attempt.error for attempt in self._attempts)) or self._fit(self._start)

    def highest(self) -> Fitted | None:
        """The widest form that still has small weights somewhere, if that meets the constraint."""
        self._attempt(self._sensitivity.widest())
        return self.cheapest(1)

    @cached_property
    def _sensitivity(self) -> Sensitivity:
        return self._space.sensitivity(self._start, self._ladder, self._constraint.loss)

    def _first_plain_form_to_pass(self) -> _Attempt | None:
        forms = list(self._sensitivity.plain_forms())
        for form in forms:
            is_hopeless = form is not forms[-1] and self._is_hopeless(form)
            if not (is_hopeless or self._gains_little(form)) and (attempt := self._attempt(form)).error <= 1:
                return attempt
        return None

    def _gains_little(self, form: Form) -> bool:
        """Over the last attempt. Never where this form's mere draft is already better."""
        if not self._attempts:
            return False
        last = self._attempts[-1]
        if self._sensitivity.floor + form.error < (1 - SAME) * last.error:
            return False
        return self._draft_error(last) - form.error < SAME * last.error  # the most that its activations lose

    def _is_hopeless(self, form: Form) -> bool:
        """Where the weights are those of the highest rungs, a dynamic form errs by rounding that no fit can foresee."""
        is_dynamic = all(each.precision in _FLOAT_ACTIVATIONS and not each.weights for each in form.overrides.values())
        if is_dynamic and not self._sensitivity.stores_more and form.error > 1:
            return True
        return form.error * _LEFT_BY_A_FIT > _AIM

    def _try_mixes(self, plain: Form | None, floor: float) -> None:
        """A fit's error is taken to be the `floor` that the weights leave, and a multiple of its draft's own error."""
        if plain and (floor >= _AIM or not self._is_worth_mixing(plain)):
            return
        self._sensitivity.divide(self._settings.effort.trials // 3)
        latest = next((each for each in reversed(self._attempts) if 1 < each.error < math.inf), None)
        # Without a plain form to fall back on, giving up costs the most bytes.
        for _ in range(self._settings.effort.fits * (1 if plain else 2)):
            slope = self._left_by_a_fit(latest, floor)
            if latest and latest.error <= 1 and (lowest := self._attempts[0]).form is _LOWEST:
                slope = max(slope, self._left_by_a_fit(lowest, floor))  # or its room would lead back to that miss
            # Where a mix with room to spare would gain too little, one that may just pass is worth a fit.
            aims = (_AIM,) if latest and latest.error <= 1 else (_AIM, 1 if latest else _DOUBT)
            mixes = (self._cheapest_mix((aim - floor) / slope, plain) for aim in aims)
            if not (form := next((mix for mix in mixes if self._is_worth_fitting(mix, plain)), None)):
                return
            latest = self._attempt(form)
            if _ROOMY <= latest.error <= 1 or latest.error == math.inf:
                return

    def _left_by_a_fit(self, attempt: _Attempt | None, floor: float) -> float:
        """Of its draft's error, as a share."""
        error = self._draft_error(attempt) if attempt else 0
        return max((attempt.error - floor) / error, _LEAST_LEFT) if attempt and error else _LEFT_BY_A_FIT

    def _is_worth_mixing(self, plain: Form) -> bool:
        """With the lowest rung. A mix tends to save a third of the gap, and that must be clearly faster."""
        return not self._is_as_fast(plain, (self._time(self._sensitivity.plain(0)) + 2 * self._time(plain)) / 3)

    def _drop_lowest_rung(self) -> None:
        """Regions are measured on the lowest rung alone, which says little about where the next one errs."""
        self._ladder = [[rungs[1], *rungs[1:]] for rungs in self._ladder]
        del self._sensitivity

    def _cheapest_mix(self, error: float, plain: Form | None) -> Form:
        """Where only speed is at stake, splitting the regions further was seen to gain no more than 1% of the time."""
        is_for_speed = plain and self._time(plain) and not self._settings.goals
        form = self._sensitivity.cheapest_within(error, splits=not is_for_speed)
        return form if form.cost else _LOWEST

    def _is_worth_fitting(self, mix: Form, plain: Form | None) -> bool:
        if any(mix.overrides == each.form.overrides for each in self._attempts):
            return False
        passing = [each.form.cost for each in self._attempts if each.error <= 1]
        is_cheaper = mix.cost <= min([*passing, plain.cost if plain else math.inf]) - NO_COST
        return is_cheaper and not (plain and self._is_as_fast(plain, self._time(mix)))

    def _draft_error(self, attempt: _Attempt) -> float:
        return self._sensitivity.plain(0).error if attempt.form is _LOWEST else attempt.form.error

    def _is_as_fast(self, form: Form, time: float) -> bool:
        """No application notices a few microseconds. Then the default goes for accuracy, and a goal widens least."""
        if not self._space.is_worth_timing:
            return not self._settings.goals
        return 0 < self._time(form) <= _AS_FAST * time

    def _time(self, form: Form) -> float:
        return self._space.time(self._space.widened(self._start, form.overrides))

    def _attempt(self, form: Form) -> _Attempt:
        candidate = self._fit(self._space.widened(self._start, form.overrides))
        self._attempts.append(_Attempt(form, candidate, self._error_of(candidate)))
        return self._attempts[-1]

    def _error_of(self, candidate: Fitted) -> float:
        limit = self._settings.max_bytes
        return math.inf if limit and candidate.size > limit else self._constraint.error(candidate)


def for_goals(space: Space, start: Overrides) -> Fitted:
    """The cheapest form from `start` upwards that meets the user's goals."""
    goals = Goals(space, first := space.fit(start))
    if goals.error(first) <= 1:
        return first
    goals.require_float_to_pass()
    for lowest, ladder in space.goal_ladders(start, f"needed for {goals}"):
        climb = Climb(space, lowest, ladder, goals)
        climb.approach(from_lowest=True)
        if found := climb.cheapest(1) or climb.highest():
            return found
    raise goals.out_of_reach()
