"""A model that trains on the device changes its variables in one signature, and reads them in another."""

from __future__ import annotations

from collections.abc import Iterable

from qtool.model import Graph, Model, Tensor
from qtool.plan.precision import variable_users
from qtool.transforms.statistics import Statistics


def forget_stale_ranges(model: Model, stats: Statistics) -> None:
    """A signature without data may write any values, so ranges that follow from a variable's first ones are void."""
    if len(model.entry_graphs()) < 2:
        return
    fed = {tensor for graph in model.entry_graphs() for tensor in _following(graph, graph.inputs)}
    seen, unknown = fed & stats.ranges.keys(), fed - stats.ranges.keys()
    # A state that calibration has itself written has shown its range, whatever else may set it.
    written = ((users, {op.input(1) for op in users}) for users in variable_users(model))
    changed = (users for users, values in written if values & unknown and not values & seen)
    read = [tensor for users in changed for op in users for tensor in op.outputs if tensor.dtype == "float32"]
    for tensor in (tensor for graph in model.graphs if read for tensor in _following(graph, read)):
        stats.set_range(tensor, None)
        stats.ranges.pop(tensor, None)


def _following(graph: Graph, sources: Iterable[Tensor]) -> set[Tensor]:
    """The float tensors among them and their results."""
    reached = set(sources)
    for op in graph.operators:
        if not reached.isdisjoint(op.operands):
            reached.update(op.outputs)
    return {tensor for tensor in reached if tensor.dtype == "float32"}
