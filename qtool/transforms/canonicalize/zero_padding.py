"""PyTorch pads with -inf ahead of a max pool. After a ReLU zeros do the same, and XNNPACK takes only such a padding."""

from __future__ import annotations

from qtool.model import Graph, Operator
from qtool.transforms.editing import has_constant_parameters, splice
from qtool.transforms.useful_ranges import possible_outputs


def pad_pools_with_zeros(graph: Graph) -> None:
    if not any(op.kind == "PADV2" for op in graph.operators):
        return
    producers, readers = graph.producers(), graph.consumers()

    def with_zeros(op: Operator) -> list[Operator] | None:
        if op.kind != "PADV2" or not op.input(2) or not has_constant_parameters(op) or op.outputs[0] in graph.outputs:
            return None
        source = producers.get(op.operand(0))
        is_after_relu = source and possible_outputs(source)[0] >= 0
        if is_after_relu and op.operand(2).real().max() <= 0 and all(_outweighs(r, op) for r in readers[op.outputs[0]]):
            return [Operator("PAD", op.inputs[:2], op.outputs)]
        return None

    splice(graph, with_zeros)


def _outweighs(pool: Operator, pad: Operator) -> bool:
    """Whether each of its windows holds a value that is no padding."""
    if pool.kind != "MAX_POOL_2D" or pool.options.get("padding") != "VALID":
        return False
    window = 1, pool.options["filter_height"], pool.options["filter_width"], 1
    return bool((pad.operand(1).array().max(axis=1) < window).all())
