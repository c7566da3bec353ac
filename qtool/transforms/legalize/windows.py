"""Mends for convolutions."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms import layers
from qtool.transforms.editing import replace_operators, resized
from qtool.transforms.layers import with_values
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.statistics import Statistics

POINTWISE = {"padding": "VALID", "stride_h": 1, "stride_w": 1}  # the options of a convolution with a 1x1 filter


def dilations(op: Operator) -> tuple[int, int]:
    return op.options.get("dilation_h_factor", 1), op.options.get("dilation_w_factor", 1)


def strides(op: Operator) -> tuple[int, int]:
    return op.options.get("stride_h", 1), op.options.get("stride_w", 1)


def leading_padding(op: Operator, image: Tensor, axis: int) -> int:
    """What a convolution with the operator's window would put ahead of `image`, along axis 1 or 2."""
    size, window, stride = image.shape[axis], op.operand(1).shape[axis], strides(op)[axis - 1]
    is_same = op.options.get("padding", "SAME") == "SAME"
    positions = math.ceil(size / stride) if is_same else math.trunc((size + stride - window) / stride)
    return max((positions - 1) * stride + window - size, 0) // 2


def split_groups(steps: Steps, op: Operator) -> list[Operator] | None:
    """One convolution for each group, or a depthwise one where each group reads one channel."""
    if not layers.is_layer(op):
        return None
    x, weights, result, bias = op.operand(0), op.operand(1), op.outputs[0], layers.bias_of(op)
    groups, width = layers.conv_groups(op), weights.shape[-1]
    count = weights.shape[0] // groups
    if width == 1:
        inputs = [x, steps.transpose(weights, (3, 1, 2, 0)), bias or with_values(weights, np.zeros(groups * count))]
        options = {key: value for key, value in op.options.items() if key != "quantized_bias_type"}
        depthwise = steps.add("DEPTHWISE_CONV_2D", inputs, result.shape, result, depth_multiplier=count, **options)
        return steps.finish(depthwise)
    parts = []
    for group in range(groups):
        own = [tensor and with_values(tensor, tensor.array()[group * count :][:count]) for tensor in (weights, bias)]
        channels = steps.cut(x, {3: range(group * width, (group + 1) * width)})
        parts.append(steps.again([channels, *own], resized(result.shape, 3, count)))
    return steps.finish(steps.join(parts, 3, result))


def second_channel(steps: Steps, op: Operator) -> list[Operator] | None:
    """Computes the only output channel twice, and keeps one."""
    if not layers.is_layer(op):
        return None
    weights, bias = op.operand(1), layers.bias_of(op)
    inputs = [
        op.operand(0),
        with_values(weights, weights.array().repeat(2, layers.role_of(op).axis(op))),
        bias and with_values(bias, bias.array().repeat(2)),
    ]
    options = {"depth_multiplier": 2} if op.kind == "DEPTHWISE_CONV_2D" else {}
    both = steps.again(inputs, resized(op.outputs[0].shape, 3, 2), **options)
    return steps.finish(steps.cut(both, {3: range(1)}))


def equal_dilations(steps: Steps, op: Operator) -> list[Operator] | None:
    """A dilation means nothing where the window is 1 wide. Elsewhere, zeros in the filter make up the difference."""
    if not layers.is_layer(op):
        return None
    weights = op.operand(1)
    count, height, width, depth = weights.shape
    common = math.gcd(*(factor for factor, size in zip(dilations(op), (height, width), strict=True) if size > 1)) or 1
    down, across = (max(factor // common, 1) for factor in dilations(op))
    spread = np.zeros((count, (height - 1) * down + 1, (width - 1) * across + 1, depth), np.float32)
    spread[:, ::down, ::across] = weights.array()
    inputs = [op.operand(0), with_values(weights, spread), *op.inputs[2:]]
    return steps.finish(steps.again(inputs, op.outputs[0].shape, dilation_h_factor=common, dilation_w_factor=common))


def crop_afterwards(steps: Steps, op: Operator) -> list[Operator] | None:
    """A TRANSPOSE_CONV without padding, then a slice. The border that is cut off may saturate unseen."""
    x, result = op.operand(2), op.outputs[0]
    if op.options.get("padding", "SAME") != "SAME":
        return None
    shape, spans = result.shape, {}
    for axis, stride in enumerate(strides(op), 1):
        first = leading_padding(op, result, axis)
        spans[axis] = range(first, first + result.shape[axis])
        shape = resized(shape, axis, max((x.shape[axis] - 1) * stride + op.operand(1).shape[axis], spans[axis].stop))
    whole = steps.again([steps.integers(shape), *op.inputs[1:]], shape, padding="VALID")
    return steps.finish(steps.cut(whole, spans))


def pad_beforehand(steps: Steps, op: Operator) -> list[Operator] | None:
    """A PAD, then the convolution without padding."""
    x, result = op.operand(0), op.outputs[0]
    if op.options.get("padding", "SAME") != "SAME" or dilations(op) != (1, 1) or len(x.shape) != 4:
        return None
    shape, paddings = tuple[int, ...](x.shape), np.zeros((4, 2), int)
    for axis, stride in enumerate(strides(op), 1):
        total = max((result.shape[axis] - 1) * stride + op.operand(1).shape[axis] - x.shape[axis], 0)
        shape, paddings[axis] = resized(shape, axis, x.shape[axis] + total), (total // 2, total - total // 2)
    padded = steps.add("PAD", [x, steps.integers(paddings)], shape, x) if paddings.any() else x
    return steps.finish(steps.again([padded, *op.inputs[1:]], result.shape, padding="VALID"))


def keep_apart(graph: Graph, stats: Statistics, merges_wrongly: Callable[[Operator, Operator], bool]) -> None:
    """Keeps a compiler from merging an operator and its reader, by a MAXIMUM between them that changes nothing."""
    producers, replacements = graph.producers(), {}
    for op in graph.operators:
        if merged := [x for x in dict.fromkeys(op.operands) if x in producers and merges_wrongly(producers[x], op)]:
            steps = Steps(op, stats)
            copies = {x: steps.add("MAXIMUM", [x, x], x.shape, x) for x in merged}
            replacements[op] = [*steps.operators, op.replace(inputs=[x and copies.get(x, x) for x in op.inputs])]
    replace_operators(graph, replacements)


def separate_activation(steps: Steps, op: Operator) -> list[Operator] | None:
    """What the activation would clamp may as well saturate before it, so both get the same range."""
    if not has_trait(op.activation, Trait.CLAMPS):
        return None
    result = op.outputs[0]
    linear = steps.again(op.inputs, result.shape, fused_activation_function="NONE")
    return steps.finish(steps.add(op.activation, [linear], result.shape, result))


def zero_bias(steps: Steps, op: Operator) -> list[Operator] | None:
    if not layers.is_float_constant(op.operand(1)) or op.outputs[0].dtype != "float32":
        return None
    layers.add_to_bias(biased := op.replace(), np.zeros(1))
    return [biased]
