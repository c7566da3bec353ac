"""What the search needs to know of a model: the forms that it can take, and how to measure one."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Protocol

from qtool.evaluation.evaluator import Score
from qtool.options.settings import Settings
from qtool.plan.prepared import Overrides
from qtool.search.ladders import Ladder
from qtool.search.sensitivity import Sensitivity

Loss = Callable[[Score], float]  # a mean square


class Fitted(Protocol):
    """A form with all its techniques applied."""

    @property
    def overrides(self) -> Overrides: ...

    @property
    def score(self) -> Score:
        """On the held-back data."""

    @property
    def size(self) -> int: ...

    @property
    def is_float(self) -> bool:
        """Whether the overrides left nothing quantized."""


class Space(Protocol):
    settings: Settings
    path: str
    is_worth_timing: bool

    def weight_ladder(self, start: Overrides) -> Ladder:
        """The forms of each matrix. The cost is in bytes."""

    def goal_ladders(self, start: Overrides, reason: str) -> Iterator[tuple[Overrides, Ladder]]:
        """What a goal may widen, one ladder after another, each with its start. The cost is a share of the model."""

    def weight_sensitivity(self, start: Overrides, ladder: Ladder) -> Sensitivity:
        """In any unit of error."""

    def sensitivity(self, start: Overrides, ladder: Ladder, loss: Loss) -> Sensitivity: ...

    def draft_size(self, overrides: Overrides) -> int:
        """Without the work of a fit."""

    def time(self, overrides: Overrides) -> float:
        """By the target's costs. It is 0 where speed is not what is asked for."""

    def widened(self, start: Overrides, overrides: Overrides) -> Overrides:
        """What to fit for these rungs of a ladder."""

    def fit(self, overrides: Overrides) -> Fitted:
        """Asking again costs nothing."""

    def confirm(self, overrides: Overrides) -> Score:
        """Of the fitted form, on all the data that a goal must hold on."""

    def float_figures(self) -> dict[str, float]:
        """The float model's own, on that data."""
