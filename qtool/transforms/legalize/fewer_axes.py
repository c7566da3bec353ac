"""Mends that compute the same on at most four axes, between reshapes."""

from __future__ import annotations

import itertools
import math

import numpy as np

from qtool.model import Operator, Tensor
from qtool.transforms.editing import Shape, integers, reduced_axes, reduced_shape, resized
from qtool.transforms.legalize.steps import MOST_AXES, Steps, around

LONGEST_REDUCED = 4096  # by an Ethos-U's MEAN, along one axis


def merged_shapes(*shapes: Shape) -> list[Shape]:
    """Shapes that broadcast as these do, with neighbouring axes merged wherever they behave alike."""
    rank = max(map(len, shapes))
    columns = zip(*((1,) * (rank - len(shape)) + shape for shape in shapes), strict=True)
    runs = itertools.groupby((sizes for sizes in columns if max(sizes) > 1), lambda sizes: [s == 1 for s in sizes])
    merged = [tuple(map(math.prod, zip(*run, strict=True))) for _, run in runs]
    return list(zip(*merged, strict=True)) if merged else [(1,)] * len(shapes)


def elementwise(steps: Steps, op: Operator) -> list[Operator] | None:
    *shapes, result = merged_shapes(*(tensor.shape for tensor in (*op.operands, op.outputs[0])))
    if len(result) > MOST_AXES:
        return None
    return steps.finish(steps.again(list(map(steps.reshape, op.operands, shapes)), result))


def rows(steps: Steps, op: Operator) -> list[Operator]:
    """For an operator that works along the last axis."""
    shape = around(op.outputs[0].shape, len(op.outputs[0].shape) - 1)[:2]
    return steps.finish(steps.again([steps.reshape(op.operand(0), shape)], shape))


def dense(steps: Steps, op: Operator) -> list[Operator]:
    units, features = op.operand(1).shape
    count = op.outputs[0].size // units
    x = steps.reshape(op.operand(0), (count, features))
    return steps.finish(steps.again([x, *op.inputs[1:]], (count, units), keep_num_dims=False))


def matrix_product(steps: Steps, op: Operator) -> list[Operator]:
    """With one batch axis, which is the same on both sides."""
    batch, count = op.outputs[0].shape[:-2], math.prod(op.outputs[0].shape[:-2])

    def stacked(x: Tensor) -> Tensor:
        matrix = x.shape[-2:]
        own = (1,) * (len(batch) + 2 - len(x.shape)) + x.shape[:-2]
        return steps.reshape(tiled(steps, x, (*own, math.prod(matrix)), (*batch, math.prod(matrix))), (count, *matrix))

    return steps.finish(steps.again(list(map(stacked, op.operands)), (count, *op.outputs[0].shape[-2:])))


def tiled(steps: Steps, x: Tensor, shape: Shape, wanted: Shape) -> Tensor:
    """Takes `x` to have `shape`, and repeats each axis up to its `wanted` size. The result is in any shape."""
    for axis, size in enumerate(wanted):
        if size != shape[axis]:
            flat = steps.reshape(x, (math.prod(shape[:axis]), math.prod(shape[axis:])))
            x, shape = steps.repeat(flat, 1, size // shape[axis]), resized(shape, axis, size)
    return x


def transposition(steps: Steps, op: Operator) -> list[Operator] | None:
    """Axes that stay together count as one. If too many remain, they are moved one at a time."""
    x = op.operand(0)
    if not op.operand(1).is_constant:
        return None
    kept = [axis for axis, size in enumerate(x.shape) if size > 1]
    runs: list[list[int]] = []
    for axis in (axis for axis in op.operand(1).array() % len(x.shape) if axis in kept):
        if runs and kept.index(axis) == kept.index(runs[-1][-1]) + 1:
            runs[-1].append(axis)
        else:
            runs.append([axis])
    present = sorted(runs)

    def size(chosen: list[list[int]]) -> int:
        return math.prod(x.shape[axis] for run in chosen for axis in run)

    if 1 < len(runs) <= MOST_AXES:
        merged = steps.reshape(x, tuple(size([run]) for run in present))
        return steps.finish(steps.transpose(merged, [present.index(run) for run in runs]))
    result = x
    for place, run in enumerate(runs):
        if (now := present.index(run)) != place:
            shape = size(present[:place]), size(present[place:now]), size([run]), size(present[now + 1 :])
            result = steps.transpose(steps.reshape(result, shape), (0, 2, 1, 3))
            present.insert(place, present.pop(now))
    return steps.finish(result)


def reduction(steps: Steps, op: Operator) -> list[Operator] | None:
    """Over the height and width of an image, after a transposition if the reduced axes are not neighbours."""
    x = op.operand(0)
    if not (axes := reduced_axes(op)):
        return None
    count, after = math.prod(x.shape[axis] for axis in axes), math.prod(x.shape[axes[-1] + 1 :])
    if axes != list(range(axes[0], axes[-1] + 1)):
        x, after = steps.transpose(x, [*(axis for axis in range(len(x.shape)) if axis not in axes), *axes]), 1
    before = x.size // (count * after)
    inputs = [steps.reshape(x, (before, 1, count, after)), steps.integers([1, 2])]
    return steps.finish(steps.again(inputs, (before, 1, 1, after), keep_dims=True))


def reduction_of_columns(op: Operator) -> list[Operator]:
    """With one more axis at the end, which makes XNNPACK take another kernel. It suits inputs of any size."""

    def as_columns(tensor: Tensor) -> Tensor:
        signature = tensor.shape_signature and (*tensor.shape_signature, 1)
        changes = {"shape": (*tensor.shape, 1), "shape_signature": signature, "sample_shape": None}
        return tensor.replace(name=f"{tensor.name}/columns", origin=None, **changes)

    x, result = op.operand(0), op.outputs[0]
    columns, reduced = as_columns(x), as_columns(result)
    return [
        Operator("EXPAND_DIMS", [x, integers("last_axis", [len(x.shape)])], [columns]),
        op.replace(inputs=[columns, integers("axes", reduced_axes(op))], outputs=[reduced]),
        Operator("SQUEEZE", [reduced], [result], {"squeeze_dims": [len(result.shape)]}),
    ]


def reduction_in_one_image(steps: Steps, op: Operator) -> list[Operator] | None:
    """As `reduction`, for an NPU that takes no batch and no long axis. All that is kept becomes channels."""
    x, kept = op.operand(0), op.outputs[0].size
    if not (axes := reduced_axes(op)):
        return None
    count, after = x.size // kept, math.prod(x.shape[axes[-1] + 1 :])
    if math.prod(x.shape[axes[0] : axes[-1] + 1]) != count:
        x, after = steps.transpose(x, [*axes, *(axis for axis in range(len(x.shape)) if axis not in axes)]), kept
    if count <= LONGEST_REDUCED:
        shape, reduced = (1, kept // after, count, after), [2]
    else:
        if after != kept:
            x = steps.transpose(steps.reshape(x, (kept // after, count, after)), (1, 0, 2))
        width = next(size for size in range(LONGEST_REDUCED, 0, -1) if count % size == 0)
        shape, reduced = (1, count // width, width, kept), [1, 2]
    result = reduced_shape(shape, reduced)
    return steps.finish(steps.again([steps.reshape(x, shape), steps.integers(reduced)], result, keep_dims=True))


def along_last_axis(steps: Steps, op: Operator) -> list[Operator] | None:
    """For ARG_MAX."""
    x, axis = op.operands
    if not axis.is_constant or (place := axis.array().item() % len(x.shape)) == len(x.shape) - 1:
        return None
    turned = steps.transpose(x, [*(other for other in range(len(x.shape)) if other != place), place])
    return steps.finish(steps.again([turned, steps.integers([len(x.shape) - 1])], op.outputs[0].shape))


def padding(steps: Steps, op: Operator) -> list[Operator] | None:
    """One axis at a time."""
    x, shape = op.operand(0), op.operand(0).shape
    if not op.operand(1).is_constant:
        return None
    for axis, amounts in enumerate(op.operand(1).array()):
        if amounts.any():
            flat = steps.reshape(x, around(shape, axis))
            shape = resized(shape, axis, shape[axis] + int(amounts.sum()))
            paddings = steps.integers(np.outer([0, 1, 0], amounts))
            x = steps.again([flat, paddings, *op.inputs[2:]], around(shape, axis))
    return steps.finish(x)


def concatenation(steps: Steps, op: Operator) -> list[Operator]:
    axis = op.options.get("axis", 0) % len(op.outputs[0].shape)
    parts = [steps.reshape(part, around(part.shape, axis)) for part in op.operands]
    return steps.finish(steps.again(parts, around(op.outputs[0].shape, axis), axis=1))
