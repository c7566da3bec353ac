"""Measures the error that each region of a model causes alone, so that the allocator can choose among them.

A few layers usually cause most of the error. So regions start large, and only those that matter are split.
"""

from __future__ import annotations

import heapq
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import accumulate
from typing import NamedTuple

from qtool.plan.prepared import Overrides
from qtool.search.allocator import Allocation, Allocator, Option
from qtool.search.ladders import Ladder

Region = range  # of neighbouring units
Measure = Callable[[Sequence[Overrides]], Iterable[float]]

_AT_ONCE = 2  # regions that are split together, so that their drafts can run side by side
_MOST_EXPANSION = 32  # from a block's input to its largest tensor
_NEGLIGIBLE = 0.1  # of the error that is allowed, or of a region's; so small a part is not looked into
# Errors add up only roughly, so an allocation is run. These are by how much it may exceed its limit, in each attempt.
_SLACKS = (1.1, 1.3, 2.0)
_PRICE_OF_TIME = 0.5  # so a tenth more error, which is within the noise, may buy a fifth of the float model's time


class Form(NamedTuple):
    """A rung for every unit."""

    overrides: Overrides
    cost: float
    error: float


class Sensitivity:
    """`measure` gives the error that each of some forms adds to that of the highest rungs, as a mean square.

    `floor` is the error of the highest rungs themselves, before any fit.
    """

    def __init__(self, ladder: Ladder, measure: Measure, trials: int, floor: float = math.inf) -> None:
        self._ladder, self._measure, self._trials, self.floor = ladder, measure, trials, floor
        self._whole, self._top = range(len(ladder)), len(ladder[0]) - 1
        self._regions = [self._whole]
        self._inferred: dict[Region, float] = {}
        self._known: dict[tuple[object, ...], float] = {self._key(self._overrides({})): 0.0}

    @property
    def stores_more(self) -> bool:
        return any(rungs[-1].stores_more for rungs in self._ladder)

    def plain_forms(self) -> Iterator[Form]:
        """Those above the lowest, as long as they store no more."""
        rungs = range(1, self._top + 1)
        return (self.plain(at) for at in rungs if not any(unit[at].stores_more for unit in self._ladder))

    def plain(self, rung: int) -> Form:
        """With every unit on this rung. The highest is -1."""
        return self._form({self._whole: rung % (self._top + 1)})

    def divide(self, count: int) -> None:
        """Into so many regions of about the same cost. Where the error is spread, that saves measuring larger ones."""
        while len(self._regions) < min(count, len(self._whole)):
            self._split(max((region for region in self._regions if len(region) > 1), key=self._stake))

    def cheapest_within(self, error: float, splits: bool = True) -> Form:
        """Or the highest rungs, if no other form is measured to stay within it.

        If it `splits` regions, it goes on until as many drafts have run in all as the effort allows.
        """
        if (lowest := self.plain(0)).error <= error:
            return lowest
        self._split_what_matters(error, self._trials if splits else 0)
        allocator = self._allocator()
        # Neighbours both count the tensor between them. Large errors compound, which says nothing of small ones.
        limit = error * max(sum(map(self._error_alone, self._regions)) / lowest.error, 1)
        for slack in _SLACKS:
            allocation = allocator.within_error(limit)
            if (form := self._form(allocation.chosen)).error <= slack * error:
                return form
            limit = allocation.error * error / form.error
        return self.plain(-1)

    def widest(self) -> Form:
        """The highest rungs. If those store more, the region that loses least keeps its weights small."""
        small = len(list(self.plain_forms()))
        if small < self._top:
            self.divide(self._trials // 3)
        regions = [each for each in self._regions if any(self._ladder[unit][-1].stores_more for unit in each)]
        mildest = min(regions, key=self._error_alone, default=None)
        return self._form(dict.fromkeys(self._regions, self._top) | ({mildest: small} if mildest else {}))

    def most_accurate_within(self, cost: float) -> tuple[Overrides, float]:
        """With its cost. It is the cheapest form if none is within the limit."""
        self.divide(self._trials)
        self._measure_alone(self._regions)
        allocation: Allocation[Region] = self._allocator().within_cost(cost)
        return self._overrides(allocation.chosen), allocation.cost

    def _allocator(self) -> Allocator[Region]:
        """Only the lowest rung is measured for each region. A higher one gains what it gains on the whole model."""
        whole = [self.plain(rung).error for rung in range(self._top + 1)]
        shares = [min(error / whole[0], 1) if whole[0] else 0 for error in whole]

        def option(region: Region, rung: int) -> Option:
            alike = [at for at in range(self._top + 1) if all(self._is_alike(unit, at, rung) for unit in region)]
            share = 1 if 0 in alike else min(shares[at] for at in alike)
            return Option(self._cost(region, rung), share * self._error_alone(region))

        return Allocator({each: [option(each, rung) for rung in range(self._top + 1)] for each in self._regions})

    def _split_what_matters(self, allowed: float, trials: int) -> None:
        """First where much error and much cost meet, since a part of that region may hold the error alone."""
        self._measure_alone(self._regions)
        while room := max(trials - len(self._known), 0) // 2:
            weights = {
                region: self._stake(region) * min(error / allowed, 1)
                for region in self._regions
                if len(region) > 1 and (error := self._error_alone(region)) > _NEGLIGIBLE * allowed
            }
            if not weights:
                return
            chosen = heapq.nlargest(min(room, _AT_ONCE), weights, key=weights.__getitem__)
            halves = {region: self._split(region) for region in chosen}
            self._measure_alone([first for first, _ in halves.values()])
            for region, (first, second) in halves.items():
                if self._error_alone(first) < _NEGLIGIBLE * min(self._error_alone(region), allowed):
                    self._inferred[second] = self._error_alone(region)
            self._measure_alone([second for _, second in halves.values()])

    def _measure_alone(self, regions: Sequence[Region]) -> None:
        self._errors_of([self._overrides({region: 0}) for region in regions if region not in self._inferred])

    def _split(self, region: Region) -> tuple[Region, Region]:
        """Near the middle of its cost, ahead of the layer that reads the fewest values: the end of a block."""
        sums = list(accumulate(self._stake(range(unit, unit + 1)) for unit in region))
        read = {at: self._ladder[region[at]][0].read_values for at in range(1, len(region))}
        cuts = sorted([at for at in read if read[at]] or read, key=lambda at: abs(2 * sums[at - 1] - sums[-1]))
        # A layer that reads next to nothing is on a branch, such as a squeeze-excitation, and ends no block.
        near = [at for at in cuts if abs(2 * sums[at - 1] - sums[-1]) <= sums[-1] / 2]
        least = max((read[at] for at in near), default=0) / _MOST_EXPANSION
        middle = min((at for at in near if read[at] >= least), key=read.__getitem__, default=cuts[0])
        halves, at = (region[:middle], region[middle:]), self._regions.index(region)
        self._regions[at : at + 1] = halves
        return halves

    def _is_alike(self, unit: int, first: int, second: int) -> bool:
        return self._ladder[unit][first] == self._ladder[unit][second]

    def _cost(self, region: Region, rung: int) -> float:
        return sum(self._ladder[unit][rung].cost for unit in region)

    def _stake(self, region: Region) -> float:
        return self._cost(region, self._top) - self._cost(region, 0)

    def _error_alone(self, region: Region) -> float:
        return self._inferred[region] if region in self._inferred else self._error(self._overrides({region: 0}))

    def _form(self, rungs: dict[Region, int]) -> Form:
        overrides = self._overrides(rungs)
        return Form(overrides, sum(self._cost(*each) for each in rungs.items()), self._error(overrides))

    def _overrides(self, rungs: dict[Region, int]) -> Overrides:
        """The other units are on their highest rung."""
        chosen = {unit: rung for region, rung in rungs.items() for unit in region}
        return overrides_of(self._ladder, [chosen.get(unit, -1) for unit in self._whole])

    def _error(self, overrides: Overrides) -> float:
        return self._errors_of([overrides])[0]

    def _errors_of(self, forms: Sequence[Overrides]) -> list[float]:
        keys = list(map(self._key, forms))
        if new := {key: form for key, form in zip(keys, forms, strict=True) if key not in self._known}:
            self._known.update(zip(new, self._measure(list(new.values())), strict=True))
        return [self._known[key] for key in keys]

    @staticmethod
    def _key(overrides: Overrides) -> tuple[object, ...]:
        return tuple(overrides.items())


class KnownSensitivity(Sensitivity):
    """For errors that are known for each unit on each rung. They are taken to add up, so nothing is run."""

    def __init__(self, ladder: Ladder, errors: Sequence[Sequence[float]]) -> None:
        super().__init__(ladder, lambda forms: map(self._sum, forms), trials=0)
        self._regions = [range(unit, unit + 1) for unit in self._whole]
        self._errors = errors
        self._inferred = {region: errors[region.start][0] for region in self._regions}

    def widest(self) -> Form:
        """Its highest rungs are quantized too."""
        return self.plain(-1)

    def most_accurate_within(self, cost: float) -> tuple[Overrides, float]:
        """Delays count as error too, so that a slow form is chosen only where it is clearly the more accurate."""
        least = self._allocator().within_cost(cost).error
        allocation = self._allocator(_PRICE_OF_TIME * least).within_cost(cost)
        return self._overrides(allocation.chosen), allocation.cost

    def _sum(self, overrides: Overrides) -> float:
        given = overrides.items()
        return sum(
            next(error for rung, error in zip(rungs, errors, strict=True) if rung.overrides.items() <= given)
            for rungs, errors in zip(self._ladder, self._errors, strict=True)
        )

    def _allocator(self, price_of_time: float = 0.0) -> Allocator[Region]:
        def options(unit: int) -> list[Option]:
            pairs = zip(self._ladder[unit], self._errors[unit], strict=True)
            return [Option(rung.cost, error + price_of_time * rung.delay) for rung, error in pairs]

        return Allocator({region: options(region.start) for region in self._regions})


def overrides_of(ladder: Ladder, rungs: Sequence[int]) -> Overrides:
    return {at: choice for unit, rung in zip(ladder, rungs, strict=True) for at, choice in unit[rung].overrides.items()}
