"""Spells an operator with others that the target has kernels for, or that quantize better."""

from __future__ import annotations

import math
from collections.abc import Callable, Set

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.transforms.editing import (
    has_constant_parameters,
    has_fixed_shape,
    integers,
    reduced_axes,
    reduced_shape,
    reshape,
    splice,
)
from qtool.transforms.layers import edited, is_float_constant, transposed, with_values
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.statistics import Statistics

Spelling = Callable[[Operator, Statistics], list[Operator] | None]

_MOST_MATMUL_AXES = 5


def legalize(graph: Graph, stats: Statistics, accepts: Callable[[Operator], bool], improve: bool = True) -> None:
    """A spelling is used only if the target `accepts` all of it. Unless `improve`, only refused operators change."""

    def spelled(op: Operator) -> list[Operator] | None:
        spelling, is_better = _SPELLINGS.get(op.kind, (None, False))
        is_wanted = spelling and op.outputs[0].dtype == "float32" and (improve if is_better else not accepts(op))
        steps = spelling(op, stats) if spelling and is_wanted else None
        return steps if steps and all(map(accepts, steps)) else None

    splice(graph, spelled)


def matmuls_as_dense(graph: Graph, stats: Statistics, keep: Set[Tensor]) -> None:
    """For modes with float activations too: only FULLY_CONNECTED takes int4 weights, and has a bias to correct."""

    def spelled(op: Operator) -> list[Operator] | None:
        changes = op.kind == "BATCH_MATMUL" and op.outputs[0].dtype == "float32" and op.outputs[0] not in keep
        return _constant_matmul(op, stats) if changes else None

    splice(graph, spelled)


def computed_dense_as_matmuls(graph: Graph, runs: Callable[[Operator], bool], keep: Set[Tensor]) -> None:
    """Converters write one head of attention as a FULLY_CONNECTED, which neither integers nor XNNPACK can take."""
    varying: set[Tensor] = set()  # unlike tied weights, which are computed from a constant

    def spelled(op: Operator) -> list[Operator] | None:
        if any(tensor in varying or tensor in graph.inputs for tensor in op.operands):
            varying.update(op.outputs)
        if op.kind != "FULLY_CONNECTED" or op.operand(1) not in varying or op.input(2) or op.activation != "NONE":
            return None
        rows, weights, result = op.operand(0), op.operand(1), op.outputs[0]
        is_plain = 1 < len(rows.shape) <= _MOST_MATMUL_AXES and result.declared_shape[:-1] == rows.declared_shape[:-1]
        if rows.is_constant or weights.dtype != "float32" or result in keep or not is_plain:
            return None
        product = Operator("BATCH_MATMUL", [rows, weights], op.outputs, {"adj_y": True})
        return [product] if rows.shape[-1:] == weights.shape[1:] and runs(product) else None

    splice(graph, spelled)


def repeat_slopes(graph: Graph) -> None:
    """PyTorch's PReLU has one slope by default. The GPU declines that, and TensorFlow Lite 2.14 miscomputes it."""
    for op in (op for op in graph.operators if op.kind == "PRELU" and is_float_constant(op.operand(1))):
        x, slope = op.operands
        channels = x.declared_shape[-1] if len(x.shape) > 1 else 1
        if slope.size == 1 and len(slope.shape) <= len(x.shape) and channels > 1:
            op.inputs[1] = with_values(slope, np.full((*slope.shape[:-1], channels), slope.real().item()))
    graph.tidy()


def flatten_dense(graph: Graph, stats: Statistics) -> None:
    """For runtimes that ignore `keep_num_dims`: a RESHAPE puts the leading axes back."""

    def spelled(op: Operator) -> list[Operator] | None:
        if op.kind != "FULLY_CONNECTED" or len(shape := op.outputs[0].shape) <= 2:
            return None
        return _then_reshaped(op, (math.prod(shape[:-1]), shape[-1]), {"keep_num_dims": False}, stats)

    splice(graph, spelled)


def _reshape(source: Tensor, result: Tensor) -> list[Operator] | None:
    return None if result.declared_shape.count(-1) > 1 else [reshape(source, result)]


def _then_reshaped(
    op: Operator, shape: tuple[int, ...], options: dict[str, bool], stats: Statistics
) -> list[Operator] | None:
    result = _scratch(op, "unshaped").replace(shape=shape, shape_signature=None)
    stats.set_range(result, stats.range_of(op.outputs[0]))
    last = _reshape(result, op.outputs[0])
    return last and [op.replace(outputs=[result], options=op.options | options), *last]


def _as_reshape(op: Operator, _: Statistics) -> list[Operator] | None:
    return _reshape(op.operand(0), op.outputs[0])


def _whole_slice(op: Operator, _: Statistics) -> list[Operator] | None:
    """Exporters spell `x[:, None]` so."""
    source, result, steps = op.operand(0), op.outputs[0], op.operand(3)
    is_whole = has_fixed_shape(source) and has_fixed_shape(result) and source.size == result.size
    return _reshape(source, result) if is_whole and has_constant_parameters(op) and (steps.array() > 0).all() else None


def _with_all_axes(op: Operator, stats: Statistics) -> list[Operator] | None:
    if op.options.get("keep_dims") or not op.operand(1).is_constant or not (shape := op.operand(0).shape):
        return None
    return _then_reshaped(op, reduced_shape(shape, reduced_axes(op)), {"keep_dims": True}, stats)


def _global_pool(op: Operator, _: Statistics) -> list[Operator] | None:
    """A pool must keep its input's scale, though averages are far smaller. MEAN has a scale of its own."""
    image, window = op.operand(0), (op.options.get("filter_height"), op.options.get("filter_width"))
    if image.shape[1:3] != window or op.outputs[0].shape[1:3] != (1, 1) or op.activation != "NONE":
        return None
    if -1 in image.declared_shape[1:]:
        return None
    return [Operator("MEAN", [image, integers(f"{op.name}/axes", [1, 2])], op.outputs, {"keep_dims": True})]


def _constant_matmul(op: Operator, stats: Statistics) -> list[Operator] | None:
    """FULLY_CONNECTED has a scale for each channel, and a bias."""
    rows, weights = op.operand(0), op.operand(1)
    if rows.is_constant or not is_float_constant(weights):
        return None
    if math.prod(weights.shape[:-2]) != 1 or len(weights.shape) > len(rows.shape):
        return None
    steps = Steps(op, stats)
    if op.options.get("adj_x"):  # onnx2tf makes that of a TRANSPOSE
        if not has_fixed_shape(rows):
            return None
        rows = steps.adjoint(rows)
    matrix = weights.replace(shape=weights.shape[-2:], shape_signature=None, origin=None)
    if not op.options.get("adj_y"):
        matrix = transposed(matrix, (1, 0))
    dense = Operator("FULLY_CONNECTED", [rows, matrix, None], op.outputs, {"keep_num_dims": True}, version=6)
    return [*steps.operators, dense]


def _constant_divisor(op: Operator, _: Statistics) -> list[Operator] | None:
    divisor = op.operand(1)
    if not is_float_constant(divisor) or not (np.abs(divisor.real()) > 1e-30).all():
        return None
    factor = edited(divisor, "inverted", np.reciprocal)
    return [Operator("MUL", [op.operand(0), factor], op.outputs, {"fused_activation_function": op.activation})]


def _lookup_as_gather(op: Operator, _: Statistics) -> list[Operator] | None:
    return [Operator("GATHER", op.inputs[::-1], op.outputs)] if len(op.operand(0).shape) == 1 else None


def _square(op: Operator, _: Statistics) -> list[Operator]:
    return [Operator("MUL", [op.operand(0)] * 2, op.outputs)]


def _power(op: Operator, stats: Statistics) -> list[Operator] | None:
    exponent = op.operand(1)
    if not is_float_constant(exponent) or exponent.size != 1 or op.operand(0).shape != op.outputs[0].shape:
        return None
    if (power := exponent.real().item()) in (0.5, -0.5):
        return [Operator("SQRT" if power > 0 else "RSQRT", [op.operand(0)], op.outputs)]
    if power == 1:  # as in PyTorch's L1 norm
        return _as_reshape(op, stats)
    return _square(op, stats) if power == 2 else None


def _negation(op: Operator, _: Statistics) -> list[Operator]:
    return [Operator("MUL", [op.operand(0), constant(f"{op.name}/minus_one", -1)], op.outputs)]


def _squared_difference(op: Operator, stats: Statistics) -> list[Operator]:
    difference = _scratch(op, "difference")
    if squares := stats.range_of(op.outputs[0]):
        stats.set_range(difference, (-math.sqrt(squares[1]), math.sqrt(squares[1])))
    return [Operator("SUB", op.inputs, [difference]), Operator("MUL", [difference] * 2, op.outputs)]


def _sum_of_many(op: Operator, stats: Statistics) -> list[Operator]:
    total, *terms = op.operands
    steps = []
    for index, term in enumerate(terms, 1):
        partial = op.outputs[0] if index == len(terms) else _scratch(op, f"sum{index}")
        left, right = stats.range_of(total), stats.range_of(term)
        if index < len(terms) and left and right:
            stats.set_range(partial, (left[0] + right[0], left[1] + right[1]))
        steps.append(Operator("ADD", [total, term], [partial]))
        total = partial
    return steps


def _scratch(op: Operator, name: str) -> Tensor:
    return op.outputs[0].replace(name=f"{op.name}/{name}", origin=None)


# Each with whether it quantizes better, and so is used even where the target accepts the operator.
_SPELLINGS: dict[str, tuple[Spelling, bool]] = {
    "ADD_N": (_sum_of_many, False),
    "AVERAGE_POOL_2D": (_global_pool, True),
    "BATCH_MATMUL": (_constant_matmul, True),
    "DIV": (_constant_divisor, True),
    "EMBEDDING_LOOKUP": (_lookup_as_gather, False),
    "EXPAND_DIMS": (_as_reshape, False),
    "MEAN": (_with_all_axes, False),
    "NEG": (_negation, False),
    "POW": (_power, False),
    "REDUCE_MAX": (_with_all_axes, False),
    "RESHAPE": (_as_reshape, False),
    "SQUARE": (_square, False),
    "SQUARED_DIFFERENCE": (_squared_difference, False),
    "STRIDED_SLICE": (_whole_slice, True),
    "SQUEEZE": (_as_reshape, False),
    "SUM": (_with_all_axes, False),
}
