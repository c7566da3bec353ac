"""Turns int64 token ids into int32, since devices can neither gather by the former nor cast them."""

from __future__ import annotations

from collections.abc import Callable

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.model.dtypes import code_range


def narrow_ids(model: Model, runs: Callable[[Operator], bool]) -> None:
    """Also masks and ids ahead of a CAST that the target cannot run. Changes the type of inputs, but of no output."""
    for graph in model.entry_graphs():
        indices = [op.operand(1) for op in graph.operators if op.kind == "GATHER"]
        casts = [op for op in graph.operators if op.kind == "CAST" and op.operand(0).dtype == "int64" and not runs(op)]
        for tensor in (*indices, *(op.operand(0) for op in casts)):
            if tensor.dtype == "int64":
                _narrow(graph, {tensor})


def _narrow(graph: Graph, ids: set[Tensor]) -> None:
    # An operator's int64 operands and results have to change together.
    groups = [{t for t in op.operands + op.outputs if t.dtype == "int64"} for op in graph.operators]
    while grown := [group for group in groups if group & ids and not group <= ids]:
        ids.update(*grown)
    touched = [op for op, group in zip(graph.operators, groups, strict=True) if group & ids]
    if ids.intersection(graph.outputs) or any(op.subgraphs or op.custom_code for op in touched):
        return
    if not all(map(_fits, ids)):
        return
    for tensor in ids:
        tensor.data = constant(tensor.name, tensor.array(), "int32").data if tensor.is_constant else None
        tensor.dtype = "int32"
    for op in touched:
        op.options = {name: "int32" if value == "int64" else value for name, value in op.options.items()}


def _fits(tensor: Tensor) -> bool:
    low, high = code_range("int32")
    values = tensor.array() if tensor.is_constant else None
    return not tensor.quantization and (values is None or bool(((low <= values) & (values <= high)).all()))
