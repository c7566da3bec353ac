"""Mends for the way that a GPU lays a tensor out: its first axis is a batch, and its last is stored in fours."""

from __future__ import annotations

import numpy as np

from qtool.model import Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.editing import Shape
from qtool.transforms.legalize.float16_limits import LARGEST
from qtool.transforms.legalize.steps import MOST_AXES, Steps

LANES = 4
_TEXTURE_ROWS = 16_384  # the most that the software driver allows
_LINEAR = {"fused_activation_function": "NONE"}


def is_number(tensor: Tensor) -> bool:
    """It applies to every lane, the spare ones too."""
    return tensor.is_constant and tensor.size == 1


def has_rows_as_batch(op: Operator) -> bool:
    """Whether a tensor of fewer than four axes has more than one entry along the first."""
    return any(0 < len(tensor.shape) < MOST_AXES and tensor.shape[0] > 1 for tensor in op.outputs)


def has_constant_rows(op: Operator) -> bool:
    """Whether it has such rows, and a constant that differs along them. Indices come out right."""
    rank, is_real = len(op.outputs[0].shape), op.outputs[0].dtype == "float32" or op.outputs[0].quantization is not None
    differs = any(t.is_constant and len(t.shape) == rank and t.shape[0] > 1 for t in op.operands)
    return is_real and differs and has_rows_as_batch(op)


def has_constant_batch(op: Operator) -> bool:
    """Whether only a constant has more than one entry along the first of four axes."""
    shapes = [four_axes(tensor.shape) for tensor in op.operands if not tensor.is_constant]
    batch = op.outputs[0].shape[0] if len(op.outputs[0].shape) == MOST_AXES else 1
    return batch > 1 and len(shapes) == 1 and shapes[0][0] == 1


def misreads_paddings(op: Operator) -> bool:
    """It takes those of three axes for an image's, and refuses fewer."""
    return len(op.outputs[0].shape) < MOST_AXES - 1 or has_rows_as_batch(op)


def pads_batch(op: Operator) -> bool:
    return len(op.outputs[0].shape) == MOST_AXES and op.operand(0).shape[:1] != op.outputs[0].shape[:1]


def works_on_spare_lanes(op: Operator) -> bool:
    """Whether its second operand names the last axis, and that does not fill its fours."""
    (x, axes), rank = op.operands, len(op.operand(0).shape)
    return bool(rank and x.shape[-1] % LANES and axes.is_constant and rank - 1 in axes.array().ravel() % rank)


def reverses_spare_lanes(op: Operator) -> bool:
    """Within one four, as from RGB to BGR, it is right."""
    return works_on_spare_lanes(op) and op.operand(0).shape[-1] > LANES


def broadcasts_a_branch(select: Operator) -> bool:
    return any(x.shape != select.outputs[0].shape and not is_number(x) for x in select.operands[1:])


def has_other_slopes(prelu: Operator) -> bool:
    """Than one for each channel, or for each value of one image. PyTorch's channels first have such."""
    x, slopes = prelu.operands
    is_by_channel = len(x.shape) > 1 and slopes.shape[-1:] == x.shape[-1:] == (slopes.size,)
    return bool(x.shape) and not (is_by_channel or (1, *slopes.shape) == x.shape == four_axes(x.shape))


def outgrows_a_texture(op: Operator) -> bool:
    """The filter of a TRANSPOSE_CONV takes a row for each tap and each four of input channels."""
    _, height, width, channels = four_axes(op.operand(1).shape)
    return height * width * -(-channels // LANES) > _TEXTURE_ROWS


def four_axes(shape: Shape) -> Shape:
    return (1,) * (MOST_AXES - len(shape)) + shape


def on_four_axes(steps: Steps, op: Operator) -> list[Operator] | None:
    """For an elementwise operator, a softmax, a pad or a cumulative sum."""
    shape, (first, *others) = op.outputs[0].shape, op.operands
    added = MOST_AXES - len(shape)
    if op.kind in ("CUMSUM", "PAD", "PADV2", "MIRROR_PAD"):
        if not others[0].is_constant:
            return None
        given = others[0].array()
        moved = given % len(shape) + added if op.kind == "CUMSUM" else np.pad(given, [(added, 0), (0, 0)])
        others[0] = steps.integers(moved)
    else:
        others = [_lifted(steps, tensor) for tensor in others]
    return steps.finish(steps.again([_lifted(steps, first), *others], four_axes(shape)))


def with_whole_batch(steps: Steps, op: Operator) -> list[Operator]:
    shape = op.outputs[0].shape
    inputs = [x if x.is_constant else steps.repeat(_lifted(steps, x), 0, shape[0]) for x in op.operands]
    return steps.finish(steps.again(inputs, shape))


def on_a_copy(steps: Steps, op: Operator) -> list[Operator]:
    """For an operator that reads one tensor twice."""
    x = op.operand(0)
    one = constant(f"{op.name}/one", 1, x.dtype)
    return steps.finish(steps.again([x, steps.add("MUL", [x, one], x.shape, x)], x.shape))


def sum_of_halves(steps: Steps, op: Operator) -> list[Operator] | None:
    """For a TRANSPOSE_CONV: one for each half of the input channels. An inverse Fourier transform needs it."""
    (size, weights, x), result = op.operands[:3], op.outputs[0]
    if not layers.is_layer(op) or x.shape[-1] <= LANES:
        return None
    middle, halves = -(-x.shape[-1] // (2 * LANES)) * LANES, []
    for span, bias in (range(middle), op.inputs[3:]), (range(middle, x.shape[-1]), []):
        inputs = [size, layers.with_values(weights, weights.array()[..., span]), steps.cut(x, {3: span}), *bias]
        halves.append(steps.add(op.kind, inputs, result.shape, None, **op.options | _LINEAR))
    return steps.finish(steps.add("ADD", halves, result.shape, result, fused_activation_function=op.activation))


def arg_max_of_negated(steps: Steps, op: Operator) -> list[Operator] | None:
    """For an ARG_MIN."""
    (x, axis), result = op.operands, op.outputs[0]
    if x.dtype != "float32":
        return None
    return steps.finish(steps.add("ARG_MAX", [steps.each("NEG", x), axis], result.shape, result, **op.options))


def with_full_lanes(steps: Steps, x: Tensor, value: float) -> Tensor:
    """On four axes, with `value` in the spare lanes."""
    x, spare = steps.reshape(x, four_axes(x.shape)), -x.shape[-1] % LANES
    paddings = [(0, 0), (0, 0), (0, 0), (0, spare)]
    if x.is_constant:
        return layers.with_values(x, np.pad(x.real(), paddings, constant_values=value))
    inputs = [x, steps.integers(paddings), constant(f"{steps.op.name}/filler", value)]
    return steps.add("PADV2", inputs, (*x.shape[:-1], x.shape[-1] + spare), None)


def arg_max_of_full_lanes(steps: Steps, op: Operator) -> list[Operator] | None:
    """The zeros of the spare lanes would beat negative values."""
    if op.operand(0).dtype != "float32" or len(op.operand(0).shape) > MOST_AXES:
        return None
    x = with_full_lanes(steps, op.operand(0), -LARGEST)
    return steps.finish(steps.again([x, steps.integers(MOST_AXES - 1)], x.shape[:-1]))


def reverse_as_gathers(steps: Steps, op: Operator) -> list[Operator]:
    x, axes = op.operands
    for axis in (axes.array().ravel() % len(x.shape)).tolist():
        x = steps.add("GATHER", [x, steps.integers(np.arange(x.shape[axis])[::-1])], x.shape, x, axis=axis)
    return steps.finish(x)


def with_whole_branches(steps: Steps, select: Operator) -> list[Operator] | None:
    """Each is added to zeros, which are made of an operand that has the whole shape."""
    (condition, *branches), result, each = select.operands, select.outputs[0], steps.each
    whole = next((x for x in (*branches, condition) if x.shape == result.shape and not x.is_constant), None)
    if whole is None or result.dtype != "float32":
        return None
    zeros = each("MAXIMUM", each("MINIMUM", each("CAST", whole) if whole is condition else whole, 0.0), 0.0)
    branches = [x if x.shape == result.shape or is_number(x) else each("ADD", zeros, x) for x in branches]
    return steps.finish(steps.again([condition, *branches], result.shape))


def _lifted(steps: Steps, x: Tensor) -> Tensor:
    return x if is_number(x) else steps.reshape(x, four_axes(x.shape))
