"""What a result must reach: the default's margin, or the user's goals. Each turns a score into one smooth error.

That error is a mean square, so that those of regions add up, and it is 1 where the constraint is just met.
"""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Protocol

from qtool.errors import GateError
from qtool.evaluation.evaluator import Score
from qtool.evaluation.goals import SQNR, Goal

if TYPE_CHECKING:  # a report needs the margin, and none of the search
    from qtool.search.space import Fitted, Loss, Space

# The margin that the default may trade for speed on an output that no task reads: an error of 3%. A task has its own.
MARGIN_DB = 30.0
CLEARLY = 2.0  # between two mean squares; a task's loss on a few dozen samples is known to about a third
DESTROYED = 4.0  # a mean square, so twice the margin
_RUINOUS = 1e12  # the loss of a draft that does not run, or returns NaN
_MISSED_EXACTLY = 4.0  # the error of missing a goal that allows no loss at all


class Constraint(Protocol):
    def loss(self, score: Score) -> float:
        """By the held-back samples alone, so that it serves for drafts too."""

    def error(self, candidate: Fitted) -> float:
        """By all the evidence that the constraint asks for."""


def margin_loss(score: Score) -> float:
    task = score.task
    if task is None or task.silence():
        return _noise(score.objective - MARGIN_DB)
    unread = (error.sqnr for error in task.other_errors if any(error.signals))
    return max((task.loss() / task.margin) ** 2, _noise(min(unread, default=math.inf) - MARGIN_DB))


def total_loss(score: Score) -> float:
    """With the raw values judged too: integers may keep a classifier's decisions, and destroy its probabilities.

    Not a detector's, whose loss sees its scores and boxes, and whose raw values are background or sorted.
    """
    if score.task and score.task.has_background:
        return margin_loss(score)
    return max(margin_loss(score), _noise(score.objective - MARGIN_DB))


def finite_loss(loss: Loss, score: Score | None) -> float:
    return value if score and (value := loss(score)) < _RUINOUS else _RUINOUS


def _noise(decibels: float) -> float:
    return float(10 ** (-decibels / 10))


class Margin:
    def loss(self, score: Score) -> float:
        return margin_loss(score)

    def error(self, candidate: Fitted) -> float:
        return margin_loss(candidate.score)


class Goals:
    """The held-back samples are too few to count on, and the others were fitted.

    So a goal must hold as a smooth figure on the first, and as it is stated on both together.
    """

    def __init__(self, space: Space, first: Fitted) -> None:
        self._space, self._settings, self._goals = space, space.settings, space.settings.goals
        confirming = space.confirm(first.overrides)
        self._exact, self._count = space.float_figures(), len(confirming.noise)
        self._closest: dict[Goal, tuple[float, Score]] = {}  # the best margin, and the score that it is from
        self._errors = {first: self._measure(first.score, confirming)}
        # From the default's loss to the error of goals that have no smooth figure.
        self._scale = self._errors[first] / loss if 0 < (loss := margin_loss(first.score)) < math.inf else 1.0

    def __str__(self) -> str:
        return " ".join(map(str, self._goals))

    def loss(self, score: Score) -> float:
        smooth = [error for goal in self._goals if (error := self._smooth_error(goal, score)) is not None]
        return max(smooth, default=self._scale * margin_loss(score))

    def error(self, candidate: Fitted) -> float:
        if candidate.is_float:
            return math.inf  # a float model reaches any figure, but it is not what was asked for
        if candidate not in self._errors:
            self._errors[candidate] = self._measure(candidate.score, self._space.confirm(candidate.overrides))
        return self._errors[candidate]

    def _measure(self, held_back: Score, confirming: Score) -> float:
        errors = []
        for goal in self._goals:
            is_smooth = goal.figure.unit != "%" and goal.name in held_back.figures
            scores = (confirming, held_back) if is_smooth else (confirming,)
            margin, score = min(((goal.margin(each.figures), each) for each in scores), key=lambda pair: pair[0])
            if goal not in self._closest or margin > self._closest[goal][0]:
                self._closest[goal] = margin, score
            errors += [self._error_at(goal, margin), self._smooth_error(goal, held_back) or 0]
        return max(errors)

    def require_float_to_pass(self) -> None:
        """Against labels the float model errs too, and widening only comes closer to it."""
        for goal in (goal for goal in self._goals if goal.margin(self._exact) < 0):
            task = self._closest[goal][1].task
            has_labels = task and task.is_against_labels
            raise GateError(
                f"{goal} is out of reach: the float model itself has {self._exact[goal.name]:.4g}{goal.figure.unit} "
                f"on {self._count} of the samples that judge it. Ask for less"
                + (", or leave out --labels to set the goal against the float model." if has_labels else ".")
            )

    def out_of_reach(self) -> GateError:
        settings, goal = self._settings, min(self._goals, key=lambda each: self._closest[each][0])
        margin, score = self._closest[goal]
        if goal.name != SQNR and score.task and (check := score.task.failed_check()):
            return GateError(f"{goal} is out of reach. {check.message}")
        advice = "Leave out --strict" if settings.strict and not settings.target.integer_only else "Ask for less"
        has_narrow_ports = not settings.strict and {settings.input_type, settings.output_type} & {"int8", "uint8"}
        if settings.max_bytes:
            advice += ", or allow more --max-bytes"
        elif has_narrow_ports and "int16" in settings.target.wider_types:
            advice += ", or widen the ports too, with --input-type int16 and --output-type int16"
        elif not settings.strict and settings.mode != "float16" and settings.could_be_float16:
            advice += ", or try --mode float16"
        found = f"{score.figures[goal.name]:.4g} {goal.figure.unit}".strip()
        doubt = " on these samples, but its errors are too large for that to hold on others" * (margin >= 0)
        return GateError(f"{goal} is out of reach: the best found is {found}{doubt}. {advice}.")

    def _smooth_error(self, goal: Goal, score: Score) -> float | None:
        """None for a figure that has no smooth counterpart."""
        if goal.figure.unit != "%":
            return self._error_at(goal, goal.margin(score.figures)) if goal.name in score.figures else None
        if not score.task or goal.name != score.task.headline or score.task.is_against_labels:
            return None
        # Less than half a sample's worth cannot be told from none.
        return (score.task.loss() / max(1 - goal.value / 100, 0.5 / self._count)) ** 2

    def _error_at(self, goal: Goal, margin: float) -> float:
        """A figure's distance from the float model's is taken to grow as a power of the noise."""
        if goal.figure.unit == "dB":
            return _noise(margin)
        if (room := goal.margin(self._exact)) <= 0:
            return 0.0 if margin >= 0 else _MISSED_EXACTLY
        return float((max(room - margin, 0) / room) ** (2 / goal.figure.order))
