"""Mends for sums and products."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Operator, Tensor, constant
from qtool.transforms.legalize.fewer_axes import merged_shapes
from qtool.transforms.legalize.steps import MOST_AXES, Steps

_TINY = 1e-24  # the square of PyTorch's epsilon for a length
_WIDEST_DIVISORS = 32  # the smallest then has eight steps of int8, so no quotient is off by more than a sixteenth


def overflows_in_place(op: Operator) -> bool:
    """Whether a result that is written over the first computed input would not fit, with all of the same rank."""
    computed, result = [tensor for tensor in op.operands if not tensor.is_constant], op.outputs[0]
    same_rank = all(len(tensor.shape) == len(result.shape) for tensor in computed)
    return bool(computed) and same_rank and computed[0].size < result.size


def not_over_a_small_input(steps: Steps, op: Operator) -> list[Operator] | None:
    """Puts the large input first, or else gives the small one another rank than the result."""
    (left, right), result = op.operands, op.outputs[0]
    if op.kind != "SUB" and not right.is_constant and right.size == result.size:
        return [op.replace(inputs=[right, left])]
    small = right if left.is_constant else left
    if len(small.shape) > 1 and small.shape[0] == 1 and left is not right:
        flatter = steps.reshape(small, small.shape[1:])
        inputs = [flatter if x is small else steps.reshape(x, _with_rank(x, result)) for x in op.operands]
        return steps.finish(steps.again(inputs, result.shape))
    *shapes, whole = merged_shapes(left.shape, right.shape, result.shape)
    if len(whole) >= MOST_AXES:
        return None
    inputs = [
        steps.reshape(x, shape if x is small else (1, *shape)) for x, shape in zip(op.operands, shapes, strict=True)
    ]
    return steps.finish(steps.again(inputs, (1, *whole)))


def _with_rank(x: Tensor, other: Tensor) -> tuple[int, ...]:
    return (1,) * (len(other.shape) - len(x.shape)) + x.shape


def transposed_operands(steps: Steps, op: Operator) -> list[Operator]:
    """A BATCH_MATMUL without adj_x and adj_y."""
    sides = zip(op.operands, ("adj_x", "adj_y"), strict=True)
    inputs = [steps.adjoint(x) if op.options.get(option) else x for x, option in sides]
    return steps.finish(steps.again(inputs, op.outputs[0].shape, adj_x=False, adj_y=False))


def constant_on_the_right(steps: Steps, op: Operator) -> list[Operator] | None:
    """For a BATCH_MATMUL: A X is the transpose of X' A', which for one matrix is a dense layer."""
    (matrix, x), result = op.operands, op.outputs[0]
    count = math.prod(matrix.shape[:-2])
    if x.is_constant or x.shape[:-2] != result.shape[:-2] or count not in (1, math.prod(x.shape[:-2])):
        return None
    rows = x if op.options.get("adj_y") else steps.adjoint(x)
    shape, is_adjoint = (*rows.shape[:-1], result.shape[-2]), op.options.get("adj_x")
    if count == 1:
        weights = steps.reshape(matrix, matrix.shape[-2:])
        inputs = [rows, steps.adjoint(weights) if is_adjoint else weights, None]
        product = steps.add("FULLY_CONNECTED", inputs, shape, result, keep_num_dims=True)
    else:
        product = steps.add("BATCH_MATMUL", [rows, matrix if is_adjoint else steps.adjoint(matrix)], shape, result)
    return steps.finish(steps.adjoint(product))


def as_prelu(steps: Steps, op: Operator) -> list[Operator]:
    """For LEAKY_RELU and ABS."""
    x, result, slope = op.operand(0), op.outputs[0], -1 if op.kind == "ABS" else op.options.get("alpha", 0.0)
    slopes = np.full((1,) * (len(x.shape) - 2) + x.shape[-1:], slope)
    return steps.finish(steps.add("PRELU", [x, constant(f"{op.name}/slopes", slopes)], result.shape, result))


def prelu_as_sum(steps: Steps, op: Operator) -> list[Operator]:
    (x, slopes), result, zero = op.operands, op.outputs[0], constant(f"{op.name}/zero", 0)
    above, below = (steps.add(kind, [x, zero], x.shape, x) for kind in ("MAXIMUM", "MINIMUM"))
    values, factors = steps.stats.range_of(x), steps.stats.range_of(slopes)
    ends = [0.0, *(min(values[0], 0) * factor for factor in factors)] if values and factors else None
    leak = steps.add("MUL", [below, slopes], result.shape, (min(ends), max(ends)) if ends else None)
    return steps.finish(steps.add("ADD", [above, leak], result.shape, result))


def reciprocal_root(steps: Steps, x: Tensor) -> Tensor:
    """Of a tensor that has a range. It stays finite at zero, and saturates where int8 cannot tell `x` from that."""
    low, high = steps.stats.ranges[x]
    guarded = steps.add("MAXIMUM", [x, constant(f"{steps.op.name}/tiny", _TINY)], x.shape, x)
    return steps.add("RSQRT", [guarded], x.shape, (high**-0.5, max(low, high / 510) ** -0.5))


def root_as_product(steps: Steps, op: Operator) -> list[Operator] | None:
    x, result = op.operand(0), op.outputs[0]
    if not 0 < steps.stats.ranges.get(x, (0, 0))[1] < math.inf:
        return None
    return steps.finish(steps.add("MUL", [x, reciprocal_root(steps, x)], result.shape, result))


def quotient_as_product(steps: Steps, op: Operator) -> list[Operator] | None:
    """x * rsqrt(divisor)^2, where the divisor keeps well above zero."""
    (x, divisor), result = op.operands, op.outputs[0]
    low, high = steps.stats.ranges.get(divisor, (0, 0))
    if not 0 < high <= _WIDEST_DIVISORS * low:
        return None
    root = reciprocal_root(steps, divisor)
    inverse = steps.add("MUL", [root, root], divisor.shape, (1 / high, 1 / low))
    return steps.finish(steps.add("MUL", [x, inverse], result.shape, result, fused_activation_function=op.activation))


def hard_swish_as_product(steps: Steps, op: Operator) -> list[Operator]:
    x, result = op.operand(0), op.outputs[0]
    three, sixth = constant(f"{op.name}/three", 3), constant(f"{op.name}/sixth", 1 / 6)
    gate = steps.add("ADD", [x, three], x.shape, (0.0, 6.0), fused_activation_function="RELU6")
    gate = steps.add("MUL", [gate, sixth], x.shape, (0.0, 1.0))  # the same codes, so nothing more is lost
    return steps.finish(steps.add("MUL", [x, gate], result.shape, result))


def sum_as_mean(steps: Steps, op: Operator) -> list[Operator] | None:
    result = op.outputs[0]
    count = op.operand(0).size // result.size
    if not (sums := steps.stats.range_of(result)):
        return None
    mean = steps.add("MEAN", op.inputs, result.shape, (sums[0] / count, sums[1] / count), **op.options)
    return steps.finish(steps.add("MUL", [mean, constant(f"{op.name}/count", count)], result.shape, result))


def clamp_in_two_steps(steps: Steps, op: Operator) -> list[Operator]:
    """For RELU_0_TO_1."""
    result = op.outputs[0]
    capped = steps.add("MINIMUM", [op.operand(0), constant(f"{op.name}/one", 1)], result.shape, op.operand(0))
    return steps.finish(steps.add("RELU", [capped], result.shape, result))


def beta_as_product(steps: Steps, op: Operator) -> list[Operator]:
    x, beta = op.operand(0), op.options.get("beta", 0.0)
    extremes = steps.stats.range_of(x) if beta > 0 else None
    scaled_range = extremes and (extremes[0] * beta, extremes[1] * beta)
    scaled = steps.add("MUL", [x, constant(f"{op.name}/beta", beta)], x.shape, scaled_range)
    if op.outputs[0] in steps.stats.floors:
        steps.stats.floors[op.outputs[0]] *= beta
    return steps.finish(steps.again([scaled], x.shape, beta=1.0))


def log_softmax_in_steps(steps: Steps, op: Operator) -> list[Operator]:
    x, last = op.operand(0), len(op.operand(0).shape) - 1
    shifted = steps.each("SUB", x, steps.reduce("REDUCE_MAX", x, [last]))
    total = steps.reduce("SUM", steps.each("EXP", shifted), [last])
    return steps.finish(steps.each("SUB", shifted, steps.each("LOG", total)))


def l2_normalization_in_steps(steps: Steps, op: Operator) -> list[Operator]:
    x = op.operand(0)
    total = steps.reduce("SUM", steps.each("SQUARE", x), [len(x.shape) - 1])
    guarded = steps.each("MAXIMUM", total, constant(f"{op.name}/epsilon", 1e-12))  # the kernel's
    return steps.finish(steps.each("MUL", x, steps.each("RSQRT", guarded)))
