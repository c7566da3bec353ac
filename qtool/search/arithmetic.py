"""Chooses between the best form in float32 arithmetic and the best in float16, on a CPU that has both."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

from qtool.errors import GateError, RunError
from qtool.evaluation.latency import estimate
from qtool.plan.prepare import use_arithmetic
from qtool.plan.prepared import Prepared
from qtool.search.candidates import Candidate
from qtool.search.climb import NO_COST, SAME
from qtool.search.constraints import margin_loss
from qtool.search.fitting import Step

Found = tuple[Candidate, list[Step]]


def with_best_arithmetic(prepared: Prepared, search: Callable[[Prepared], Found]) -> Found:
    """Float16 must gain something, since its loss is only simulated, and other CPUs get nothing for it."""
    settings, target = prepared.settings, prepared.settings.target
    assert target.costs is not None
    costs, found = target.costs, search(prepared)
    halved = replace(prepared.variant({}), settings=settings._replace(target=target.for_cpu(costs.cpu, "float16")))
    use_arithmetic(halved)
    try:
        other = search(halved)
    except (GateError, RunError):  # it misses a goal or the size, or cannot be simulated
        return found
    (time, error), (other_time, other_error) = (
        (estimate(candidate.model, costs), margin_loss(candidate.score)) for candidate, _ in (found, other)
    )
    if settings.goals or max(error, other_error) <= 1:
        error = other_error = 1  # both are good enough
    if other_error * (1 + SAME) < error:
        return other
    return other if other_error <= (1 + SAME) * error and other_time < (1 - NO_COST) * time else found
