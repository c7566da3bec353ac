"""Finds the cheapest form on a ladder that meets a constraint. Drafts suggest a form, and a full fit has the last word.

All errors here are mean squares, and 1 is the most that the constraint allows.
"""

from __future__ import annotations

import math
from functools import cached_property
from typing import NamedTuple

from qtool.plan.prepared import Overrides, merged
from qtool.search.constraints import Constraint, Goals
from qtool.search.ladders import Ladder
from qtool.search.sensitivity import Form, Sensitivity
from qtool.search.space import Fitted, Space

SAME = 0.1  # any change to the scales moves an error by this share, which is 0.4 dB
NO_COST = 0.03  # of the float model's time
_AS_FAST = 1.1  # the target's costs tell no finer
_AIM = 0.75  # a result at the very limit would miss it on other data about as often as not
_ROOMY = 0.3  # a result this far within the limit may have been widened more than it needs
_LEFT_BY_A_FIT = 0.3  # of a draft's error, until that has been measured; it only decides which form is fitted first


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
        """Fits a few forms. Each corrects what the drafts suggest by what the one before was measured to lose."""
        if from_lowest and self._error_of(self._fit(self._start)) <= 1:
            self._attempt(Form({}, 0, 0))
            return
        latest = self._attempt(self._sensitivity.plain(0) if from_lowest else self._suggested(_AIM / _LEFT_BY_A_FIT))
        for left in reversed(range(self._settings.effort.fits - 1 + from_lowest)):
            if _ROOMY <= latest.error <= 1 or not 0 < latest.error < math.inf:
                return
            form = self._next(latest, is_last=not left)
            enough = max((1 + SAME) * min(each.error for each in self._attempts), 1) if self._has_tried_plain() else 1
            to_beat = min((each.form.cost for each in self._attempts if each.error <= enough), default=math.inf)
            if any(form.overrides == each.form.overrides for each in self._attempts) or form.cost > to_beat - NO_COST:
                return
            latest = self._attempt(form)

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

    def _next(self, latest: _Attempt, is_last: bool) -> Form:
        """A fit loses no more by its activations than its draft does. The rest is a floor that the weights leave."""
        slope = min(latest.error / latest.form.error, 1) if latest.form.error else 1
        floor = latest.error - slope * latest.form.error
        if floor < _AIM and not (is_last and not self.cheapest(1)):
            return self._suggested((_AIM - floor) / slope)
        # The techniques that serve integers can cost the weights accuracy, and a plain form does without them.
        least = SAME * min(latest.error, max(floor, 1))
        plain = next((form for form in self._sensitivity.plain_forms() if form.error <= least), None)
        if plain and not self._has_tried_plain():
            return plain
        if plain:
            return self._suggested(least / _LEFT_BY_A_FIT)
        return self._suggested(latest.form.error * _AIM / latest.error / 2)

    def _has_tried_plain(self) -> bool:
        return any(attempt.form.is_plain and attempt.form.cost for attempt in self._attempts)

    def _suggested(self, error: float) -> Form:
        """The cheapest within this error, unless one precision for all is as fast and more accurate."""
        if (lowest := self._sensitivity.plain(0)).error <= error:
            return lowest
        plain = next((form for form in self._sensitivity.plain_forms() if form.error <= error), None)
        # A mix tends to lie midway, so the regions are measured only if that would be clearly faster.
        if plain and self._is_as_fast(plain, (self._time(lowest) + self._time(plain)) / 2):
            return plain
        self._sensitivity.divide(self._settings.effort.trials // 3)
        mixed = self._sensitivity.cheapest_within(error)
        return plain if plain and self._is_as_fast(plain, self._time(mixed)) else mixed

    def _is_as_fast(self, form: Form, time: float) -> bool:
        """No application notices a few microseconds. Then the default goes for accuracy, and a goal widens least."""
        if not self._space.is_worth_timing:
            return not self._settings.goals
        return 0 < self._time(form) <= _AS_FAST * time

    def _time(self, form: Form) -> float:
        return self._space.time(merged(self._start, form.overrides))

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
    for ladder in filter(None, space.goal_ladders(start, f"needed for {goals}")):
        climb = Climb(space, start, ladder, goals)
        climb.approach(from_lowest=True)
        if found := climb.cheapest(1) or climb.highest():
            return found
    raise goals.out_of_reach()
