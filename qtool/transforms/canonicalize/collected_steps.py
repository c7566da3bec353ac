"""Writes a loop's steps into their buffer with DYNAMIC_UPDATE_SLICE.

TensorFlow's converter joins the part before a step, the step and the part after it. Those parts change their shapes
with each iteration, which a runtime with static memory does not notice.
"""

from __future__ import annotations

from collections.abc import Mapping

from qtool.model import Graph, Operator, Tensor
from qtool.transforms.editing import derived, integers, replace_operators, reshape


def write_steps_in_place(graph: Graph) -> None:
    producers = graph.producers()
    replace_operators(graph, {op: steps for op in graph.operators if (steps := _as_update(op, producers))})


def write_step(buffer: Tensor, step: Tensor, index: Tensor, result: Tensor) -> list[Operator]:
    """result = buffer, but for result[index : index + 1] = step"""
    rank = len(buffer.shape)
    first, start = derived(result, "index", (1,), "int32"), derived(result, "start", (rank,), "int32")
    zeros = integers(f"{result.name}/zeros", [0] * (rank - 1))
    joined = [Operator("CONCATENATION", [first, zeros], [start])] if rank > 1 else []
    update = Operator("DYNAMIC_UPDATE_SLICE", [buffer, step, start if joined else first], [result])
    return [reshape(index, first), *joined, update]


def _as_update(op: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator] | None:
    if op.kind != "CONCATENATION" or len(op.inputs) != 3 or op.options.get("axis") or op.activation != "NONE":
        return None
    before, step, after = producers.get(op.operand(0)), op.operand(1), producers.get(op.operand(2))
    if not (before and after and before.kind == after.kind == "SLICE" and before.inputs[0] is after.inputs[0]):
        return None
    if step.declared_shape[:1] != (1,) or not (_is_all(before.operand(1), 0) and _is_all(after.operand(2), -1)):
        return None
    index, following = _leading(before.operand(2), -1, producers), _leading(after.operand(1), 0, producers)
    increment = producers.get(following) if following else None
    if not (index and increment and increment.kind == "ADD" and index in increment.operands):
        return None
    is_next = any(_is_all(tensor, 1) for tensor in increment.operands)
    return write_step(before.operand(0), step, index, op.outputs[0]) if is_next else None


def _is_all(tensor: Tensor, value: int) -> bool:
    return tensor.is_constant and bool((tensor.array() == value).all())


def _leading(vector: Tensor, rest: int, producers: Mapping[Tensor, Operator]) -> Tensor | None:
    """The scalar i, if the vector is [i, rest, rest, ...]."""
    op = producers.get(vector)
    if op and op.kind == "CONCATENATION" and all(_is_all(tensor, rest) for tensor in op.operands[1:]):
        op = producers.get(op.operand(0))
    return op.operand(0) if op and op.kind == "RESHAPE" and op.outputs[0].shape == (1,) else None
