"""Reads embedding tables with EMBEDDING_LOOKUP, which can dequantize just the rows that it needs."""

from __future__ import annotations

from collections.abc import Set

from qtool.model import Graph, Operator, Tensor, constant
from qtool.transforms.layers import is_float_constant


def gather_as_lookup(graph: Graph, keep: Set[Tensor] = frozenset()) -> None:
    replaced = {op: _lookup(op) for op in graph.operators if _reads_table(op) and op.outputs[0] not in keep}
    graph.operators = [new for op in graph.operators for new in replaced.get(op, [op])]
    graph.tidy()


def _reads_table(op: Operator) -> bool:
    if op.kind != "GATHER" or op.options.get("axis") or op.options.get("batch_dims"):
        return False
    table, free_axes = op.operand(0), op.outputs[0].declared_shape.count(-1)
    return is_float_constant(table) and len(table.shape) == 2 and free_axes <= 1


def _lookup(op: Operator) -> list[Operator]:
    table, ids, result = op.operand(0), op.operand(1), op.outputs[0]
    shape = result.declared_shape
    steps = []

    def step(kind: str, inputs: list[Tensor | None], output: Tensor) -> Tensor:
        steps.append(Operator(kind, inputs, [output]))
        return output

    def flat(name: str, trailing: tuple[int, ...], dtype: str) -> Tensor:
        signature = (-1, *trailing) if -1 in shape else None
        return Tensor(f"{op.name}/{name}", (ids.size, *trailing), dtype, shape_signature=signature)

    if ids.dtype != "int32":
        ids = step("CAST", [ids], ids.replace(name=f"{op.name}/int32", dtype="int32", data=None, origin=None))
    flat_ids = step("RESHAPE", [ids, constant(f"{op.name}/flat", [-1], "int32")], flat("ids", (), "int32"))
    rows = step("EMBEDDING_LOOKUP", [flat_ids, table], flat("rows", table.shape[1:], "float32"))
    step("RESHAPE", [rows, constant(f"{op.name}/shape", shape, "int32")], result)
    return steps
