"""Splits items into two sides, at the least cost."""

from __future__ import annotations

from collections.abc import Hashable, Mapping, Sequence, Set
from typing import TypeVar

import numpy as np

Item = TypeVar("Item", bound=Hashable)
Links = Sequence[tuple[float, Sequence[Hashable]]]

_TOTAL = 1 << 28  # SciPy's flows are 32-bit integers, so all costs together are scaled to this
_SOURCE, _SINK = 0, 1


def cheapest_split(gains: Mapping[Item, float], links: Links, moved: Set[Hashable]) -> list[Item]:
    """Which of the items in `gains` to move to the other side. In a tie, an item stays.

    Moving an item saves its gain. A link has a cost, which is paid if it has members on both sides. Members that are
    not in `gains` are fixed: on the other side if they are in `moved`, else on this one.
    """
    from scipy.sparse import coo_array
    from scipy.sparse.csgraph import breadth_first_order, maximum_flow

    nodes: dict[Hashable, int] = {item: number for number, item in enumerate(gains, 2)}
    unit = _TOTAL / (sum(map(abs, gains.values())) + sum(cost for cost, _ in links) or 1)
    edges = [(_SOURCE, nodes[item], gain) if gain > 0 else (nodes[item], _SINK, -gain) for item, gain in gains.items()]
    count = len(nodes) + 2
    for cost, members in links:
        # Every path between two members leads through one edge of the link's own, so it is paid for once.
        edges.append((count, count + 1, cost))
        for node in dict.fromkeys(nodes.get(member, _SOURCE if member in moved else _SINK) for member in members):
            edges += [(node, count, _TOTAL / unit), (count + 1, node, _TOTAL / unit)]
        count += 2
    # Older SciPy takes only 32-bit indices here.
    starts, ends, costs = np.array([(start, end, round(cost * unit)) for start, end, cost in edges], np.int32).T
    capacity = coo_array((costs, (starts, ends)), (count, count)).tocsr()
    residual = capacity - maximum_flow(capacity, _SOURCE, _SINK).flow
    reached = set(breadth_first_order(residual > 0, _SOURCE, return_predecessors=False).tolist())
    return [item for item in gains if nodes[item] in reached]


def saving(chosen: Sequence[Item], gains: Mapping[Item, float], links: Links, moved: Set[Hashable]) -> float:
    """What moving the `chosen` items saves."""

    def paid(other_side: Set[Hashable]) -> float:
        return sum(cost for cost, members in links if len({member in other_side for member in members}) > 1)

    return sum(gains[item] for item in chosen) + paid(moved) - paid({*moved, *chosen})
