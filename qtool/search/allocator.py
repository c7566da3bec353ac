"""Picks one option for each layer or region: the least error within a cost, or the least cost within an error.

This is a multiple-choice knapsack. It knows no graph, and takes both costs and errors to add up.
"""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from qtool.model import Array

Unit = TypeVar("Unit", bound=Hashable)

_MOST_POINTS = 4096  # of the frontier; more would differ in cost by too little to matter


class Option(NamedTuple):
    cost: float  # bytes or time
    error: float  # a mean square or a divergence, since those add up


class Allocation(NamedTuple, Generic[Unit]):
    chosen: dict[Unit, int]  # the position of each unit's option
    cost: float
    error: float


class Allocator(Generic[Unit]):
    """Holds the Pareto frontier: the allocations that no other beats in both cost and error, cheapest first."""

    def __init__(self, options: Mapping[Unit, Sequence[Option]]) -> None:
        self._costs: Array = np.zeros(1)
        self._errors: Array = np.zeros(1)
        # For each unit and each point of the frontier up to that unit: the point before, and the unit's option.
        self._links: dict[Unit, tuple[Array, Array]] = {}
        for unit, offered in options.items():
            costs = np.add.outer(self._costs, [option.cost for option in offered]).ravel()
            errors = np.add.outer(self._errors, [option.error for option in offered]).ravel()
            kept = _frontier(costs, errors)
            self._costs, self._errors = costs[kept], errors[kept]
            self._links[unit] = np.divmod(kept, len(offered))

    def within_cost(self, limit: float) -> Allocation[Unit]:
        """The most accurate, or the cheapest if none is within the limit."""
        return self._at(max(int((self._costs <= limit).sum()) - 1, 0))

    def within_error(self, limit: float) -> Allocation[Unit]:
        """The cheapest, or the most accurate if none is within the limit."""
        return self._at(min(int((self._errors > limit).sum()), len(self._errors) - 1))

    def _at(self, point: int) -> Allocation[Unit]:
        cost, error, chosen = float(self._costs[point]), float(self._errors[point]), {}
        for unit, (earlier, options) in reversed(self._links.items()):
            point, chosen[unit] = earlier[point], int(options[point])
        return Allocation(dict(reversed(chosen.items())), cost, error)


def _frontier(costs: Array, errors: Array) -> Array:
    """The positions of the points that no other beats, by rising cost."""
    order = np.lexsort((errors, costs))
    least_so_far = np.minimum.accumulate(errors[order])
    kept = order[np.r_[True, least_so_far[1:] < least_so_far[:-1]]]
    if len(kept) <= _MOST_POINTS:
        return kept
    # The best one at each of evenly spaced costs, both ends among them.
    limits = np.linspace(costs[kept[0]], costs[kept[-1]], _MOST_POINTS)
    return np.asarray(kept[np.unique(np.searchsorted(costs[kept], limits, side="right") - 1)])
