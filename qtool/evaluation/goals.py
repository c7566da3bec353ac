"""Figures that a model must reach. `compare` gates on them, and `quantize` searches for them."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from qtool.errors import UsageError
from qtool.evaluation.tasks import TASKS
from qtool.evaluation.tasks.task import Figure, Task, TaskOptions

SQNR = "sqnr_db"  # the one figure that needs no task
_CHECKS = "checks"  # among the figures: by how much the worst of the task's checks is over its limit


def goal_figures(task: Task | None, sqnr: float) -> dict[str, float]:
    """All that `Goal.margin` needs."""
    slack = min((check.value - check.limit for check in task.checks()), default=0) if task else 0
    return {**with_sqnr(task.result() if task else {}, sqnr), _CHECKS: slack}


def with_sqnr(figures: Mapping[str, float], sqnr: float) -> dict[str, float]:
    """A task's figures and the SQNR that goals go by. A regressor's own, against its variation, counts as well."""
    return {**figures, SQNR: min(sqnr, figures.get("sqnr", sqnr))}


class Goal(NamedTuple):
    name: str
    value: float
    figure: Figure

    def __str__(self) -> str:
        return f"--min-sqnr {self.value:g}" if self.name == SQNR else f"--goal {self.name}={self.value:g}"

    def margin(self, figures: Mapping[str, float]) -> float:
        """By how much the figure is better than this; negative where it falls short, or a task's check fails."""
        if self.name not in figures:
            remedy = (
                "Add --labels" if self.figure.needs_labels else "Use samples in which the float model finds something"
            )
            raise UsageError(f"{self} cannot be measured on this data. {remedy}, or choose another figure.")
        difference = figures[self.name] - self.value
        margin, slack = difference if self.figure.higher_is_better else -difference, figures.get(_CHECKS, 0)
        return min(margin, slack) if slack < 0 and self.name != SQNR else margin


def goals_from(values: Mapping[str, float], min_sqnr: float | None, task: TaskOptions) -> tuple[Goal, ...]:
    known = {**(TASKS[task.name].figures if task.name else {}), SQNR: Figure("dB")}
    goals = []
    for name, value in [*([] if min_sqnr is None else [(SQNR, min_sqnr)]), *values.items()]:
        if name.lower() not in known:
            remedy = f"--task {task.name} has {', '.join(known)}" if task.name else "Add the --task that has it"
            raise UsageError(f"--goal: there is no figure {name!r}. {remedy}.")
        goals.append(Goal(name.lower(), value, known[name.lower()]))
        if not math.isfinite(value):
            raise UsageError(f"{goals[-1]} needs a finite figure.")
        if goals[-1].figure.unit == "%" and 0 < value <= 1:
            raise UsageError(f"{goals[-1]} would pass any model, as {name} is in percent. Use {name}={100 * value:g}.")
    return tuple(goals)
