"""Reads embedding tables with EMBEDDING_LOOKUP, which can dequantize just the rows that it needs."""

from __future__ import annotations

from collections.abc import Set

from qtool.model import Graph, Operator, Tensor
from qtool.transforms.editing import integers, reshape, splice
from qtool.transforms.layers import is_float_constant


def gather_as_lookup(graph: Graph, keep: Set[Tensor] = frozenset()) -> None:
    splice(graph, lambda op: _lookup(op) if _reads_table(op) and op.outputs[0] not in keep else None)


def _reads_table(op: Operator) -> bool:
    if op.kind != "GATHER" or op.options.get("axis") or op.options.get("batch_dims"):
        return False
    table, free_axes = op.operand(0), op.outputs[0].declared_shape.count(-1)
    return is_float_constant(table) and len(table.shape) == 2 and free_axes <= 1


def _lookup(op: Operator) -> list[Operator]:
    table, ids, result = op.operand(0), op.operand(1), op.outputs[0]
    is_open, width = -1 in result.declared_shape, table.shape[1]
    flat_ids = Tensor(f"{op.name}/ids", (ids.size,), "int32", shape_signature=(-1,) if is_open else None)
    rows = Tensor(f"{op.name}/rows", (ids.size, width), shape_signature=(-1, width) if is_open else None)
    steps = []
    if ids.dtype != "int32":
        narrow = ids.replace(name=f"{op.name}/int32", dtype="int32", data=None, origin=None)
        steps, ids = [Operator("CAST", [ids], [narrow])], narrow
    flatten = Operator("RESHAPE", [ids, integers(f"{op.name}/flat", [-1])], [flat_ids])
    return [*steps, flatten, Operator("EMBEDDING_LOOKUP", [flat_ids, table], [rows]), reshape(rows, result)]
