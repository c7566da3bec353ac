"""Moves a GATHER of an image's channels between two TRANSPOSEs, as for the channel shuffle that onnx2tf writes so.

Along the last axis, LiteRT's kernel moves one value at a time. With channels first it moves whole planes, and with the
TRANSPOSEs that takes a tenth of the time.
"""

from __future__ import annotations

from collections.abc import Container

from qtool.model import Graph, Operator, Tensor
from qtool.transforms.editing import TO_FIRST, TO_LAST, integers, permuted, splice, with_versions

_FEWEST_PIXELS = 16


def gathers_channels(op: Operator) -> bool:
    if op.kind != "GATHER" or op.options.get("batch_dims") or op.options.get("axis") not in (3, -1):
        return False
    x, indices = op.operands
    is_image = len(x.shape) == 4 and not x.is_constant and x.shape[1] * x.shape[2] >= _FEWEST_PIXELS
    return is_image and len(indices.shape) == 1


def gather_planes(graph: Graph, gathers: Container[Operator]) -> None:
    """In a float or a quantized graph. Those that read one tensor share its TRANSPOSE."""
    orders = {order: integers("order", order) for order in (TO_FIRST, TO_LAST)}
    planes: dict[Tensor, Tensor] = {}

    def spelled(op: Operator) -> list[Operator] | None:
        if op not in gathers:
            return None
        (x, indices), result, steps = op.operands, op.outputs[0], []
        if x not in planes:
            planes[x] = permuted(x, TO_FIRST, "planes")
            steps.append(Operator("TRANSPOSE", [x, orders[TO_FIRST]], [planes[x]]))
        taken = permuted(result, TO_FIRST, "taken")
        steps.append(op.replace(inputs=[planes[x], indices], outputs=[taken], options=op.options | {"axis": 1}))
        steps.append(Operator("TRANSPOSE", [taken, orders[TO_LAST]], [result]))
        return with_versions(steps)

    splice(graph, spelled)
