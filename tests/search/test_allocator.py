import itertools

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from qtool.search.allocator import Allocator, Option

OPTIONS = st.lists(st.builds(Option, st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=3)


def totals(options):
    return sum(option.cost for option in options), sum(option.error for option in options)


@given(units=st.lists(OPTIONS, max_size=5), limit=st.integers(0, 30))
def test_it_finds_what_trying_every_combination_finds(units, limit):
    every = list(map(totals, itertools.product(*units)))
    allocator = Allocator(dict(enumerate(units)))
    by_cost, by_error = allocator.within_cost(limit), allocator.within_error(limit)
    for found in (by_cost, by_error):
        assert totals([units[unit][at] for unit, at in found.chosen.items()]) == (found.cost, found.error)
    most_cost, most_error = (max(limit, min(column)) for column in zip(*every, strict=True))
    assert by_cost.error == min(error for cost, error in every if cost <= most_cost)
    assert by_error.cost == min(cost for cost, error in every if error <= most_error)


def test_a_thinned_frontier_keeps_its_ends_and_is_as_good_as_a_greedy_choice():
    costs, errors = np.random.default_rng(0).uniform(1, 2, (2, 200))
    allocator = Allocator({at: [Option(0, errors[at]), Option(costs[at], 0)] for at in range(200)})
    assert set(allocator.within_cost(0).chosen.values()) == {0}
    assert set(allocator.within_error(0).chosen.values()) == {1}
    bargains = np.argsort(costs / errors)
    found = allocator.within_cost(costs[bargains[:100]].sum())
    assert found.error <= 1.01 * errors[bargains[100:]].sum()
