"""Where a figure that was measured on a few samples is likely to lie on many: 95% intervals."""

from __future__ import annotations

import math
from collections.abc import Sequence
from random import Random

import numpy as np

from qtool.evaluation.output_error import PartError
from qtool.evaluation.sqnr import BEST_DB, WORST_DB
from qtool.evaluation.tasks.task import Task

_Z = 1.96
# The samples also set the ranges, so they never clip as other data does. That lowers a figure by up to about this.
_UNSEEN_CLIPPING_DB = 1.0
_RESAMPLES = 100


def sqnr_interval(errors: Sequence[PartError]) -> tuple[float, float]:
    """Of the worst of these outputs."""
    lows, highs = zip(*map(_interval_of, errors), strict=True)
    return round(max(min(lows), WORST_DB), 1), round(min(*highs, BEST_DB), 1)


def _interval_of(error: PartError) -> tuple[float, float]:
    """By the delta method on the logarithm of a ratio, so it is wide where a few samples hold most of the error."""
    count = len(error.noises)
    if not WORST_DB < error.sqnr < BEST_DB:
        return error.sqnr, error.sqnr
    if count < 4:
        return WORST_DB, BEST_DB
    shares = np.divide(error.noises, sum(error.noises)) - np.divide(error.signals, sum(error.signals))
    standard_error = math.sqrt(float(shares @ shares) * count / (count - 1))
    # The error is itself estimated, which widens the spread as it does that of Student's t.
    half = _Z * math.sqrt((count - 1) / (count - 3)) * standard_error * 10 / math.log(10)
    return error.sqnr - half - _UNSEEN_CLIPPING_DB, error.sqnr + half


def task_interval(task: Task) -> tuple[float, float] | None:
    """Of the headline figure, by the bootstrap. None where the samples say nothing about it."""
    count, random = len(task.records), Random(0)
    resampled = (task.result(random.choices(range(count), k=count)).get(task.headline) for _ in range(_RESAMPLES))
    if not (values := [value for value in resampled if value is not None]):
        return None
    low, high = np.quantile(values, [0.025, 0.975], method="nearest")
    if task.figures[task.headline].unit == "%" and high == 100:  # resampling cannot show errors that were never seen
        low = min(low, 100 * count / (count + _Z**2))  # Wilson's bound
    return float(f"{low:.4g}"), float(f"{high:.4g}")
