"""Finds where a model takes NaN for a missing value, as with `where(isnan(x), 0, x)`. No integer can stand for NaN."""

from __future__ import annotations

from qtool.model import Graph, Operator, Tensor
from qtool.operators import record_of

MISSING_VALUES = "it looks for NaN, which marks a missing value in the input"


def nan_carriers(graph: Graph) -> set[Operator]:
    """Each comparison of a tensor with itself that an input reaches ahead of any layer, and all that lies between."""
    if not any(map(_tests_for_nan, graph.operators)):
        return set()
    raw = {tensor for tensor in graph.inputs if tensor.dtype == "float32"}
    for op in graph.operators:
        if not record_of(op).is_layer and raw.intersection(op.operands):
            raw.update(tensor for tensor in op.outputs if tensor.dtype == "float32")
    carriers, tested = set(), set[Tensor]()
    for op in reversed(graph.operators):
        if (_tests_for_nan(op) or tested.intersection(op.outputs)) and (sources := raw.intersection(op.operands)):
            carriers.add(op)
            tested |= sources
    return carriers


def takes_nan(graph: Graph, port: Tensor) -> bool:
    return port.dtype == "float32" and any(port in op.operands for op in nan_carriers(graph))


def _tests_for_nan(op: Operator) -> bool:
    return op.kind in ("EQUAL", "NOT_EQUAL") and op.inputs[0] is op.inputs[1]
