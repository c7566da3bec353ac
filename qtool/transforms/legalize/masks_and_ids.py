"""Spells exporters' work on masks and token ids for devices, whose kernels move and select only real numbers."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import Range, Trait, has_trait, record_of
from qtool.transforms.canonicalize.merge_reshapes import moves_only_unit_axes
from qtool.transforms.editing import derived, has_fixed_shape, replace_operators, reshape
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import hull, keeps_values


def legalize_masks_and_ids(graph: Graph, stats: Statistics, runs: Callable[[Operator], bool]) -> None:
    """`runs` says whether the target has a kernel at all."""
    producers = graph.producers()
    replace_operators(graph, {op: steps for op in graph.operators if (steps := _spelled(op, producers, stats, runs))})


def _spelled(
    op: Operator, producers: Mapping[Tensor, Operator], stats: Statistics, runs: Callable[[Operator], bool]
) -> list[Operator] | None:
    if len(op.outputs) != 1 or not all(map(has_fixed_shape, op.operands + op.outputs)):
        return None
    result = op.outputs[0]
    if op.kind in ("SELECT", "SELECT_V2") and result.dtype != "bool":
        if _picks_rows(op):
            return None
        if result.dtype == "int32":
            return _select_by_arithmetic(op, producers)
        if runs(op):
            return None
        newer = op.replace(kind="SELECT_V2", version=1, extras={})
        return [newer] if runs(newer) else select_by_products(op, stats)
    if op.kind == "CAST" and result.dtype == "bool" and op.operand(0).dtype != "bool" and not runs(op):
        zero = constant(f"{result.name}/zero", 0, op.operand(0).dtype)
        return [Operator("NOT_EQUAL", [op.operand(0), zero], [result])]
    if result.dtype == "float32" or op.kind == "RESHAPE":
        return None
    if has_trait(op, Trait.RESHAPES) or moves_only_unit_axes(op):
        return [reshape(op.operand(0), result)]
    if result.dtype == "bool" and op.kind == "REDUCE_ANY":
        return _through_numbers(op.replace(kind="REDUCE_MAX", version=1), stats)
    return _through_numbers(op, stats) if result.dtype == "bool" and keeps_values(op) else None


def _picks_rows(select: Operator) -> bool:
    return select.kind == "SELECT" and select.operand(0).shape not in ((), select.outputs[0].shape)


def _select_by_arithmetic(op: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator] | None:
    """otherwise + condition * (chosen - otherwise). An Embedding adds its length to negative ids in this way."""
    condition, chosen, otherwise = op.operands
    result = op.outputs[0]
    if result.shape != condition.shape:
        return None
    flags, offsets = derived(result, "flags", result.shape), derived(result, "offsets", result.shape)
    steps = [Operator("CAST", [condition], [flags], {"in_data_type": "bool", "out_data_type": "int32"})]
    source = producers.get(chosen)
    if source and source.kind == "ADD" and source.activation == "NONE" and source.inputs[0] is otherwise:
        difference = source.operand(1)
    else:
        difference = derived(result, "difference", np.broadcast_shapes(chosen.shape, otherwise.shape))
        negated = derived(result, "negated", otherwise.shape)
        steps.append(Operator("MUL", [otherwise, constant(f"{result.name}/minus_one", -1, "int32")], [negated]))
        steps.append(Operator("ADD", [chosen, negated], [difference]))
    return [*steps, Operator("MUL", [flags, difference], [offsets]), Operator("ADD", [offsets, otherwise], [result])]


def select_by_products(op: Operator, stats: Statistics) -> list[Operator] | None:
    """chosen * condition + otherwise * (1 - condition), which needs both to be finite."""
    (condition, chosen, otherwise), result = op.operands, op.outputs[0]
    ranges = [stats.range_of(tensor) for tensor in (chosen, otherwise)]
    if result.dtype != "float32" or not all(extremes and np.isfinite(extremes).all() for extremes in ranges):
        return None
    if _picks_rows(op):
        return None

    def step(kind: str, inputs: list[Tensor], extremes: Range | None) -> Tensor:
        shape = np.broadcast_shapes(*(tensor.shape for tensor in inputs))
        output = derived(result, f"{kind.lower()}{len(steps)}", shape, "float32")
        stats.set_range(output, extremes and hull(extremes, (0.0, 0.0)))
        steps.append(Operator(kind, list(inputs), [output]))
        return output

    def masked(values: Tensor, mask: Tensor) -> Tensor:
        if values.is_constant and mask.is_constant:
            return constant(f"{result.name}/masked", values.array() * mask.array())
        return step("MUL", [values, mask], stats.range_of(result))

    steps: list[Operator] = []
    if condition.is_constant:
        ones, others = (constant(f"{result.name}/mask", condition.array() == truth) for truth in (True, False))
    else:
        ones = step("CAST", [condition], (0.0, 1.0))
    total = masked(chosen, ones)
    if not (steps and otherwise.is_constant and ranges[1] == (0, 0) and total.shape == result.shape):
        if not condition.is_constant:
            others = step("SUB", [constant(f"{result.name}/one", np.ones(ones.shape)), ones], (0.0, 1.0))
        step("ADD", [total, masked(otherwise, others)], None)
    steps[-1].outputs = [result]
    return steps


def _through_numbers(op: Operator, stats: Statistics) -> list[Operator]:
    """The same operator on zeros and ones."""
    result, moved, steps = op.outputs[0], op.replace(), []

    def numbers(mask: Tensor, name: str) -> Tensor:
        tensor = derived(result, name, mask.shape, "float32")
        stats.set_range(tensor, (0.0, 1.0))
        return tensor

    for position in record_of(op).data_inputs(op):
        mask = op.operand(position)
        moved.inputs[position] = cast = numbers(mask, f"numbers{position}")
        steps.append(Operator("CAST", [mask], [cast], {"in_data_type": "bool", "out_data_type": "float32"}))
    moved.outputs = [numbers(result, "moved")]
    return [*steps, moved, Operator("GREATER", [moved.outputs[0], constant(f"{result.name}/half", 0.5)], [result])]
