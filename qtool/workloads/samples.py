"""The user's samples, by what they serve for, and what the float model was seen to do on them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.goals import Goal
from qtool.runtime.subsets import Feedback, Subset, at_most
from qtool.transforms.statistics import Statistics

CONFIRMING_SAMPLES = 128  # that a goal must hold on


class Samples(NamedTuple):
    all: list[Subset]
    fitting: list[Subset]
    validation: list[Subset]


class Observed(NamedTuple):
    """Nothing changes this after calibration."""

    stats: Statistics
    feedback: list[Feedback]
    samples: Samples
    evaluator: Evaluator | None  # on the validation samples, if there is data
    warnings: list[str]
    reporting: Evaluator | None = None  # takes its place for the result, so that several forms are judged alike
    assumptions: Sequence[str] = ()  # warnings on task flags that qtool has added by itself

    @property
    def timed_graph(self) -> int:
        """The index of the graph that a latency is about: the first one that has data."""
        return self.evaluator.samples[0][0].graph_index if self.evaluator else 0

    def for_report(self, goals: Sequence[Goal]) -> Observed:
        """A goal that is a count is met on more samples than are held back, so the report counts on those too."""
        if not (self.evaluator and any(goal.figure.unit == "%" for goal in goals)):
            return self._replace(evaluator=self.reporting or self.evaluator)
        judged = at_most(self.samples.all, CONFIRMING_SAMPLES)
        return self._replace(
            samples=Samples(self.samples.all, self.samples.all, judged), evaluator=self.evaluator.on(judged)
        )
