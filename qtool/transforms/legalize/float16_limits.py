"""Legalizes what would leave the range of float16, for a runtime that computes in it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Set
from typing import NamedTuple

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms import layers
from qtool.transforms.editing import has_fixed_shape, reduced_axes, replace_operators, sole_readers
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import clamp, keeps_values, useful_ranges

LARGEST, SMALLEST_NORMAL = 65504.0, 2.0**-14
_SAFE = 2.0**12  # a calibrated square or sum below this can grow sixteenfold on other data
_MASK = 1e4  # far below any score, and several can be added up


class _Norm(NamedTuple):
    """root(factor * (mean of the squares + epsilon)), or with the larger of the two in place of their sum."""

    square: Operator
    reduction: Operator
    root: Operator
    factor: float
    epsilon: float
    guard: str | None  # ADD or MAXIMUM


def fit_float16(graph: Graph, stats: Statistics, keep: Set[Tensor]) -> None:
    """Normalizations and sums change unless their ranges are known to be safe."""
    _limit_masks(graph, stats)
    for repairs in (_repaired_norms, _repaired_sums):
        replace_operators(graph, dict(repairs(graph, stats, sole_readers(graph, keep))))
    graph.tidy()


def overflowing(graph: Graph, stats: Statistics) -> dict[Tensor, float]:
    """The activations whose values matter beyond the range of float16, with their peaks."""
    useful = useful_ranges(graph, stats, lambda _: "float32")
    peaks = {tensor: max(map(abs, useful[tensor])) for tensor in graph.tensors if tensor in useful}
    return {tensor: peak for tensor, peak in peaks.items() if LARGEST < peak < math.inf and not tensor.is_constant}


def infinite_products(graph: Graph) -> Iterator[Operator]:
    return (op for op in graph.operators if op.kind == "MUL" and any(map(_is_infinite, op.operands)))


def has_infinite_filler(pad: Operator) -> bool:
    """PyTorch's has, ahead of a max pool."""
    return any(map(_is_infinite, pad.operands[2:]))


def finite_filler(steps: Steps, pad: Operator) -> list[Operator]:
    filler = layers.with_values(pad.operand(2), pad.operand(2).array().clip(-LARGEST, LARGEST))
    return [pad.replace(inputs=[*pad.inputs[:2], filler])]


def _is_infinite(tensor: Tensor) -> bool:
    """Whether it is a constant that float16 cannot hold."""
    return layers.is_float_constant(tensor) and bool(np.abs(tensor.real()).max(initial=0) > LARGEST)


def _limit_masks(graph: Graph, stats: Statistics) -> None:
    """A constant such as -1e9 becomes infinite, and NaN once it meets a zero or fills a row."""
    readers, saturating = graph.consumers(), set[Operator]()
    for op in reversed(graph.operators):
        ends_in_them = all(t not in graph.outputs and saturating.issuperset(readers[t]) for t in op.outputs)
        if _ignores_magnitude(op) or (ends_in_them and _passes_masks(op)):
            saturating.add(op)
    masked: set[Tensor] = set()
    for op in filter(saturating.__contains__, graph.operators):
        for position, tensor in enumerate(op.inputs):
            if tensor and position not in record_of(op).weight_positions and _is_infinite(tensor):
                op.inputs[position] = limited = layers.with_values(tensor, np.clip(tensor.array(), -_MASK, _MASK))
                masked.add(limited)
        if masked.intersection(op.operands):
            masked.update(op.outputs)
    for tensor in masked & stats.ranges.keys():
        stats.set_range(tensor, clamp(stats.ranges[tensor], (-LARGEST, LARGEST)))


def _ignores_magnitude(op: Operator) -> bool:
    return op.kind == "SOFTMAX" or record_of(op).decay is not None


def _passes_masks(op: Operator) -> bool:
    return has_trait(op, Trait.ARITHMETIC) or keeps_values(op) or record_of(op).is_layer


def _repaired_norms(
    graph: Graph, stats: Statistics, only_reader: Mapping[Tensor, Operator]
) -> Iterator[tuple[Operator, list[Operator]]]:
    for op in filter(_squares, graph.operators):
        if (norm := _norm_from(op, only_reader)) and not _is_safe(norm, stats):
            yield norm.root, _relative_to_peak(norm, Steps(norm.root, stats))
            if _power(norm.root) == -0.5 and norm.epsilon < SMALLEST_NORMAL**2:
                _forget_ranges(norm.root.outputs[0], graph, stats)


def _forget_ranges(root: Tensor, graph: Graph, stats: Statistics) -> None:
    """A larger epsilon lowers the peak of a reciprocal root, and of all that follows from it alone."""
    followers = {root}
    for op in graph.operators:
        if (read := {tensor for tensor in op.operands if not tensor.is_constant}) and read <= followers:
            followers.update(op.outputs)
    for tensor in followers:
        stats.ranges.pop(tensor, None)


def _scalar(op: Operator, other: Tensor) -> float | None:
    """The constant beside `other`, if it is one number."""
    rest = [tensor for tensor in op.operands if tensor is not other]
    is_number = len(rest) == 1 and layers.is_float_constant(rest[0]) and rest[0].size == 1
    return rest[0].real().item() if is_number and op.activation == "NONE" else None


def _power(op: Operator) -> float | None:
    if op.kind == "POW":
        return _scalar(op, op.operand(0))
    if op.kind == "MUL":
        return 2 if op.inputs[0] is op.inputs[1] and op.activation == "NONE" else None
    return {"SQUARE": 2, "SQUARED_DIFFERENCE": 2, "SQRT": 0.5, "RSQRT": -0.5}.get(op.kind)


def _squares(op: Operator) -> bool:
    return _power(op) == 2 and op.outputs[0].dtype == "float32"


def _count(reduction: Operator) -> int | None:
    """How many values go into each result; None if that is not fixed."""
    x, result = reduction.operand(0), reduction.outputs[0]
    is_fixed = reduction.operand(1).is_constant and has_fixed_shape(x) and x.size and x.shape
    return x.size // result.size if is_fixed else None


def _norm_from(square: Operator, only_reader: Mapping[Tensor, Operator]) -> _Norm | None:
    reduction = only_reader.get(square.outputs[0])
    if not (reduction and reduction.kind in ("MEAN", "SUM") and (count := _count(reduction))):
        return None
    factor, epsilon, guard, tensor = float(count if reduction.kind == "SUM" else 1), 0.0, None, reduction.outputs[0]
    while step := only_reader.get(tensor):
        number = max(_scalar(step, tensor) or 0, 0)
        if _power(step) in (0.5, -0.5):
            return _Norm(square, reduction, step, factor, epsilon, guard)
        if number and step.kind == "MUL":
            factor *= number
        elif number and step.kind == "DIV" and step.inputs[0] is tensor:
            factor /= number
        elif number and step.kind in ("ADD", "MAXIMUM") and not guard:
            epsilon, guard = number / factor, step.kind
        elif not has_trait(step, Trait.RESHAPES):
            break
        tensor = step.outputs[0]
    return None


def _is_safe(norm: _Norm, stats: Statistics) -> bool:
    ranges = [stats.ranges.get(t) for t in (norm.square.outputs[0], norm.reduction.outputs[0], norm.root.operand(0))]
    known = [extremes for extremes in ranges if extremes]
    return known == ranges and all(high < _SAFE for _, high in known) and known[-1][0] > SMALLEST_NORMAL


def _relative_to_peak(norm: _Norm, steps: Steps) -> list[Operator]:
    """Divides each row by its largest magnitude before squaring it, which suits any data."""
    each, axes = steps.each, reduced_axes(norm.reduction)
    x = each("SUB", *norm.square.operands) if norm.square.kind == "SQUARED_DIFFERENCE" else norm.square.operand(0)
    floor = max(math.sqrt(norm.epsilon), SMALLEST_NORMAL)  # with a smaller epsilon, a row of zeros would overflow
    # A GPU may divide by way of the reciprocal, which must be a normal number too.
    peak = each("MINIMUM", each("MAXIMUM", steps.reduce("REDUCE_MAX", each("ABS", x), axes), floor), _SAFE)
    mean = steps.reduce("MEAN", each("SQUARE", each("DIV", x, peak)), axes)
    if norm.guard:
        mean = each(norm.guard, mean, each("SQUARE", each("DIV", floor, peak)))
    if (power := _power(norm.root)) == 0.5:
        result = each("MUL", each("SQRT", mean), peak)
    else:
        result = each("DIV", each("RSQRT", mean), peak)
    return steps.finish(result if norm.factor == 1 else each("MUL", result, norm.factor ** (power or 0)))


def _repaired_sums(
    graph: Graph, stats: Statistics, only_reader: Mapping[Tensor, Operator]
) -> Iterator[tuple[Operator, list[Operator]]]:
    """A SUM that is scaled at once becomes a MEAN, and the other operand takes the count."""
    taken: set[Operator] = set()
    for op in graph.operators:
        if op.kind != "SUM" or (total := op.outputs[0]).dtype != "float32" or not (count := _count(op)):
            continue
        user, sums = only_reader.get(total), stats.ranges.get(total)
        if not user or user.kind not in ("MUL", "DIV") or user in taken or (sums and max(map(abs, sums)) < _SAFE):
            continue
        other = next((tensor for tensor in user.operands if tensor is not total), None)
        if other is None or not (sums or other.is_constant):  # a small operand would lose precision for nothing
            continue
        steps, factor = Steps(user, stats), count if user.kind == "MUL" else 1 / count
        mean = steps.add("MEAN", op.inputs, total.shape, sums and (sums[0] / count, sums[1] / count), **op.options)
        if other.is_constant:
            scaled = layers.with_values(other, other.real() * np.float32(factor))
        else:
            scaled = steps.add("MUL", [other, constant(f"{user.name}/count", factor)], other.shape, None)
        inputs = [mean if tensor is total else scaled for tensor in user.operands]
        taken.add(user)
        yield user, steps.finish(steps.again(inputs, user.outputs[0].shape))
