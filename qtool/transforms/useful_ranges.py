"""The part of each tensor's range that can still change the model's result.

A ReLU ignores how negative its input is, max pooling ignores a padding of -3e38, and a softmax ignores how far below
the row's maximum a masked logit lies. Saturating such values costs nothing, and frees the codes for the rest.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable

from qtool.model import Graph, Operator, Tensor
from qtool.operators import EVERYTHING, RECORDS, Range, Trait, has_trait, record_of
from qtool.transforms.editing import takes_magnitude
from qtool.transforms.statistics import Statistics

# An output of e^-depth rounds to zero at this precision. Anything wider gets the depth of float32.
_DEPTHS = {"int8": 6.5, "uint8": 6.5, "int16": 11.5}
_FLOAT_DEPTH = 25.0
_STEPS = {"int8": 255, "uint8": 255, "int16": 32767}  # above zero
_EMPTY = 1e-10  # of the largest variance


def depth_at(precision: str) -> float:
    return _DEPTHS.get(precision, _FLOAT_DEPTH)


def hull(first: Range, second: Range) -> Range:
    return min(first[0], second[0]), max(first[1], second[1])


def clamp(extremes: Range, limits: Range) -> Range:
    return min(max(extremes[0], limits[0]), limits[1]), max(min(extremes[1], limits[1]), limits[0])


def keeps_values(op: Operator) -> bool:
    """Whether the operator's outputs lie within the range of its data inputs, or are zero."""
    return op.kind in RECORDS and RECORDS[op.kind].scale_rule == "same" and bool(RECORDS[op.kind].data_inputs(op))


def passed_on(op: Operator, stats: Statistics) -> Range:
    """An operator that keeps values cannot reach further than its inputs."""
    if not keeps_values(op):
        return EVERYTHING
    sources = [stats.range_of(op.operand(position)) or EVERYTHING for position in RECORDS[op.kind].data_inputs(op)]
    return functools.reduce(hull, sources, (0.0, 0.0))


def possible_outputs(op: Operator) -> Range:
    if record_of(op).bounded:
        return -1.0, 1.0
    return record_of(op if has_trait(op, Trait.CLAMPS) else op.activation).flat_outside or EVERYTHING


def useful_ranges(graph: Graph, stats: Statistics, precision_of: Callable[[Operator], str]) -> dict[Tensor, Range]:
    """For each float tensor that has a range, weights aside."""
    limits: dict[Tensor, Range] = {tensor: stats.saturating.get(tensor, EVERYTHING) for tensor in graph.outputs}
    useful: dict[Tensor, Range] = {}
    roots = _roots_of_empty_rows(graph, stats)

    def settle(tensor: Tensor) -> None:
        if tensor.dtype == "float32" and (extremes := stats.range_of(tensor)):
            if tensor in stats.flat_below:
                limits[tensor] = clamp(
                    limits.get(tensor, EVERYTHING), (float(stats.flat_below[tensor].min()), math.inf)
                )
            useful[tensor] = clamp(extremes, limits.get(tensor, EVERYTHING))

    for op in reversed(graph.operators):
        for tensor in op.outputs:
            settle(tensor)
        depth = depth_at(precision_of(op))
        weights = (role.position, role.bias) if op.kind in RECORDS and (role := RECORDS[op.kind].weights) else ()
        wanted = None
        for position, operand in enumerate(op.inputs):
            if operand and operand.dtype == "float32" and not (position in weights and operand.is_constant):
                if wanted is None or has_trait(
                    op, Trait.ARITHMETIC
                ):  # any other has the same for all its inputs, however many
                    wanted = _limits_of_input(op, position, stats, limits, useful, depth)
                if operand in roots and op.kind == "MUL" and (steps := _STEPS.get(precision_of(op))):
                    # The factor for a variance of half a step, below which integers read zero.
                    wanted = clamp(wanted, (0.0, (roots[operand] / steps / 2) ** -0.5))
                limits[operand] = hull(limits.get(operand, wanted), wanted)
    for tensor in [*limits, *graph.inputs]:
        if tensor not in useful:
            settle(tensor)
    return useful


def _roots_of_empty_rows(graph: Graph, stats: Statistics) -> dict[Tensor, float]:
    """The factors of normalizations that met a row of padding, each with its largest variance.

    The epsilon alone sets the highest factor, which may be a million, and only multiplies zeros.
    """
    if not any(op.kind == "RSQRT" for op in graph.operators):
        return {}
    squares, variances, roots = set[Tensor](), dict[Tensor, float](), dict[Tensor, float]()
    for op in (op for op in graph.operators if op.operands and op.outputs):
        source, result = op.operands[0], op.outputs[0]
        if op.kind == "SQUARED_DIFFERENCE" or takes_magnitude(op):
            squares.add(result)
        elif source in squares and op.kind in ("MEAN", "SUM"):
            low, high = stats.ranges.get(result, EVERYTHING)
            if math.isfinite(high) and abs(low) < _EMPTY * high:
                variances[result] = high
        elif source in variances and op.kind == "RSQRT":
            roots[result] = variances[source]
        elif source in variances and (has_trait(op, Trait.RESHAPES) or op.kind in ("ADD", "MAXIMUM")):
            variances[result] = variances[source]
        elif source in roots and has_trait(op, Trait.RESHAPES):
            roots[result] = roots[source]
    return roots


def _limits_of_input(
    op: Operator,
    position: int,
    stats: Statistics,
    limits: dict[Tensor, Range],
    useful: dict[Tensor, Range],
    depth: float,
) -> Range:
    """The input's values beyond these can be replaced by them."""
    record = record_of(op)
    if record.flat_outside:
        return record.flat_outside
    if record.decay:
        return -depth / record.decay, depth / record.decay
    if op.kind == "EXP" and (exponents := stats.range_of(op.operand(0))) and depth < _FLOAT_DEPTH:
        return min(exponents[1], 0) - depth, math.inf
    if op.kind == "SOFTMAX" and op.outputs[0] in stats.floors and (beta := op.options.get("beta", 1.0)) > 0:
        return stats.floors[op.outputs[0]] - _room_below_maxima(op, stats, depth, beta), math.inf
    if keeps_values(op) and not has_trait(op, Trait.AVERAGES) and all(tensor in useful for tensor in op.outputs):
        if all(op.operand(data).is_constant for data in RECORDS[op.kind].data_inputs(op)):
            return limits.get(op.outputs[0], EVERYTHING)  # a table: other data will pick other rows
        lows, highs = zip(*(useful[tensor] for tensor in op.outputs), strict=True)
        return min(lows), max(highs)
    if has_trait(op, Trait.ARITHMETIC) and (other := stats.range_of(op.operand(1 - position))):
        result = clamp(limits.get(op.outputs[0], EVERYTHING), record_of(op.activation).flat_outside or EVERYTHING)
        return _limits_of_term(op, position, result, other)
    return EVERYTHING


def _room_below_maxima(softmax: Operator, stats: Statistics, depth: float, beta: float) -> float:
    """Many values at the limit must not add up to a visible probability.

    A classifier has one row a sample, so other data can lie well below the few maxima seen. All its classes would tie.
    """
    result, width = softmax.outputs[0], max(softmax.outputs[0].shape[-1:] or (1,)) or 1
    extremes = stats.range_of(softmax.operand(0)) if result.size == width else None
    return max((depth + math.log(width)) / beta, (extremes[1] - stats.floors[result]) / 2 if extremes else 0)


def _limits_of_term(op: Operator, position: int, result: Range, other: Range) -> Range:
    if op.kind == "MUL":
        if other[0] <= 0 <= other[1] or not op.operand(1 - position).is_constant:
            return EVERYTHING
        low, *_, high = sorted(end / factor for end in result for factor in other)
    elif op.kind == "ADD":
        low, high = result[0] - other[1], result[1] - other[0]
    elif position == 0:
        low, high = result[0] + other[0], result[1] + other[1]
    else:
        low, high = other[0] - result[1], other[1] - result[0]
    return (-math.inf if math.isnan(low) else low), (math.inf if math.isnan(high) else high)
