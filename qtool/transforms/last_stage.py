"""Finds a classifier's last stage, where clipping costs more than elsewhere."""

from __future__ import annotations

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait


def ahead_of_a_global_average(graph: Graph) -> set[Tensor]:
    """The feature maps that keep their size until they are averaged.

    The average cancels their rounding errors, while their peaks are the evidence for a class.
    """
    readers, found = graph.consumers(), set[Tensor]()

    def leads_there(tensor: Tensor, op: Operator) -> bool:
        if not op.outputs or len(tensor.shape) != 4:
            return False
        result, (batch, *sides) = op.outputs[0], tensor.shape
        if op.kind in ("MEAN", "AVERAGE_POOL_2D") and tensor.size > result.size:
            return result.size in (batch * sides[0], batch * sides[-1])  # the channels come first or last
        return result in found and (result.shape[1:3] == tensor.shape[1:3] or has_trait(op, Trait.REORDERS))

    for op in reversed(graph.operators):
        found.update(t for t in op.outputs if readers[t] and all(leads_there(t, each) for each in readers[t]))
    return found
