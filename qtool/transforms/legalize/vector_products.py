"""Makes one product of matrices out of a BATCH_MATMUL that multiplies one matrix by a batch of single vectors.

onnx2tf writes the attention of YOLO11 and later so. XNNPACK then takes each vector by itself, which can be half of
the model's time.
"""

from __future__ import annotations

from qtool.model import Graph, Operator
from qtool.transforms.editing import integers, permuted, splice, with_versions

_FEWEST_VECTORS = 16


def multiply_whole_matrices(graph: Graph) -> None:
    """In a float or a quantized graph."""
    spellings = {op: _spelled(op, 0) or _spelled(op, 1) for op in graph.operators if op.kind == "BATCH_MATMUL"}
    if any(spellings.values()):
        splice(graph, spellings.get)


def _spelled(op: Operator, side: int) -> list[Operator] | None:
    """For vectors that are the rows of the left operand, or the columns of the right one."""
    vectors, matrix, result = op.operand(side), op.operand(1 - side), op.outputs[0]
    rank = len(result.shape)
    if vectors.is_constant or matrix.is_constant or not 2 < rank == len(vectors.shape) == len(matrix.shape):
        return None
    in_result = rank - 2 + side  # the axis of length 1
    in_vectors = rank - 1 - side if op.options.get(("adj_x", "adj_y")[side]) else in_result
    shared = (at for at in range(rank - 2) if matrix.declared_shape[at] == 1 and vectors.shape[at] >= _FEWEST_VECTORS)
    if vectors.declared_shape[in_vectors] != 1 or (batch := next(shared, None)) is None:
        return None
    ahead, behind = ([{batch: axis, axis: batch}.get(at, at) for at in range(rank)] for axis in (in_vectors, in_result))
    stacked, product = permuted(vectors, ahead, "stacked"), permuted(result, behind, "product")
    steps = [
        Operator("TRANSPOSE", [vectors, integers("order", ahead)], [stacked]),
        op.replace(inputs=[matrix, stacked] if side else [stacked, matrix], outputs=[product]),
        Operator("TRANSPOSE", [product, integers("order", behind)], [result]),
    ]
    return with_versions(steps)
