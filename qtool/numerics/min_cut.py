"""Splits items into two sides, at the least cost."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Hashable, Mapping, Sequence, Set
from typing import TypeVar

Item = TypeVar("Item", bound=Hashable)
Links = Sequence[tuple[float, Sequence[Hashable]]]

_TOTAL = 1 << 28  # all costs together are scaled to this and rounded, so that a tie is exact


def cheapest_split(gains: Mapping[Item, float], links: Links, moved: Set[Hashable]) -> list[Item]:
    """Which of the items in `gains` to move to the other side. In a tie, an item stays.

    Moving an item saves its gain. A link has a cost, which is paid if it has members on both sides. Members that are
    not in `gains` are fixed: on the other side if they are in `moved`, else on this one.
    """
    unit = _TOTAL / (sum(map(abs, gains.values())) + sum(cost for cost, _ in links) or 1)
    network = _Network({item: round(gain * unit) for item, gain in gains.items()})
    for cost, members in links:
        # Every path between two members leads through one edge of the link's own, so it is paid for once.
        entrance, way_out = object(), object()
        network.connect(entrance, way_out, round(cost * unit))
        for member in members:
            if member in gains:
                network.connect(member, entrance, math.inf)
                network.connect(way_out, member, math.inf)
            elif member in moved:
                network.supply[entrance] = math.inf
            else:
                network.supply[way_out] = -math.inf
    side = network.source_side()
    return [item for item in gains if item in side]


class _Network:
    """A maximum flow by augmenting paths. SciPy has one, but its import takes as long as a small model's whole run."""

    def __init__(self, supply: Mapping[Item, float]) -> None:
        self.supply: dict[Hashable, float] = dict(supply.items())  # negative where a node takes flow
        self._room: defaultdict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def connect(self, start: Hashable, end: Hashable, capacity: float) -> None:
        self._room[start][end] = capacity
        self._room[end].setdefault(start, 0)

    def source_side(self) -> set[Hashable]:
        """All that can be reached from a supply that is left over."""
        stranded: set[Hashable] = set()  # no later path can lead out of these
        for start in self.supply:
            while self.supply[start] > 0 and start not in stranded:
                came_from, end = self._search(start, stranded)
                if end is None:
                    stranded.update(came_from)
                else:
                    self._push(start, end, came_from)
        return stranded

    def _search(self, start: Hashable, stranded: Set[Hashable]) -> tuple[dict[Hashable, Hashable], Hashable | None]:
        came_from, queue = {start: start}, [start]
        for node in queue:
            if self.supply.get(node, 0) < 0:
                return came_from, node
            for neighbour, room in self._room[node].items():
                if room and neighbour not in came_from and neighbour not in stranded:
                    came_from[neighbour] = node
                    queue.append(neighbour)
        return came_from, None

    def _push(self, start: Hashable, end: Hashable, came_from: Mapping[Hashable, Hashable]) -> None:
        edges, node = [], end
        while node is not start:
            edges.append((came_from[node], node))
            node = came_from[node]
        flow = min(self.supply[start], -self.supply[end], *(self._room[before][after] for before, after in edges))
        self.supply[start] -= flow
        self.supply[end] += flow
        for before, after in edges:
            self._room[before][after] -= flow
            self._room[after][before] += flow


def saving(chosen: Sequence[Item], gains: Mapping[Item, float], links: Links, moved: Set[Hashable]) -> float:
    """What moving the `chosen` items saves."""

    def paid(other_side: Set[Hashable]) -> float:
        return sum(cost for cost, members in links if len({member in other_side for member in members}) > 1)

    return sum(gains[item] for item in chosen) + paid(moved) - paid({*moved, *chosen})
