"""Mends that cut and join tensors with nothing but plain slices and short concatenations."""

from __future__ import annotations

import itertools
import math
from typing import Literal

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.operators import record_of
from qtool.transforms.channels.layouts import strided_indices
from qtool.transforms.editing import Shape, has_constant_parameters
from qtool.transforms.legalize.fewer_axes import tiled
from qtool.transforms.legalize.steps import Steps, around, runs_of

MOST_JOINED = 6  # onert-micro's limit, which is the lowest
_FEWEST_SHUFFLED = 8  # for fewer rows, slices cost no more than a TRANSPOSE
_MOST_SLICES = 256  # for one operator: each is a pass of its own on an NPU, and a few hundred bytes of the file


def split_axis(op: Operator) -> int | None:
    """Of SPLIT, SPLIT_V or UNPACK, as it is written; None if it is computed."""
    if op.kind == "UNPACK":
        return int(op.options.get("axis", 0))
    axis = op.operand(0 if op.kind == "SPLIT" else 2)
    return int(axis.array().item()) if axis.is_constant else None


def split_as_slices(steps: Steps, op: Operator) -> list[Operator] | None:
    whole = op.operand(record_of(op).data_inputs(op)[0])
    if (axis := split_axis(op)) is None:
        return None
    axis %= len(whole.shape)
    ends = itertools.accumulate((part.size * whole.shape[axis] // whole.size for part in op.outputs), initial=0)
    return steps.finish(*(steps.cut(whole, {axis: range(*span)}) for span in itertools.pairwise(ends)))


def plain_slice(steps: Steps, op: Operator) -> list[Operator] | None:
    """A SLICE or STRIDED_SLICE with a start, an end and a step for each axis, and no ellipsis or new axis."""
    x, spans = op.operand(0), list[range]()
    if not has_constant_parameters(op) or op.options.get("offset"):
        return None
    if op.kind == "SLICE":
        limits = zip(op.operand(1).array().tolist(), op.outputs[0].shape, strict=True)
        spans = [range(start, start + size) for start, size in limits]
    else:
        indices = (index for index in strided_indices(op, len(x.shape)) if index is not None)
        for size, index in zip(x.shape, indices, strict=False):
            spans.append(range(size)[index] if isinstance(index, slice) else range(size)[index:][:1])
    return steps.finish(steps.cut(x, dict(enumerate(spans))))


def join_in_stages(steps: Steps, op: Operator) -> list[Operator]:
    parts, result = op.operands, op.outputs[0]
    axis = op.options.get("axis", 0) % len(result.shape)
    groups = [steps.join(parts[at : at + MOST_JOINED], axis, result) for at in range(0, len(parts), MOST_JOINED)]
    return steps.finish(steps.again(groups, result.shape))


def pack_as_concatenation(steps: Steps, op: Operator) -> list[Operator]:
    result = op.outputs[0]
    before, _, after = around(result.shape, op.options.get("axis", 0) % len(result.shape))
    return steps.finish(steps.join([steps.reshape(part, (before, after)) for part in op.operands], 1, result))


def copies_as_concatenation(steps: Steps, op: Operator) -> list[Operator] | None:
    """For BROADCAST_TO and TILE."""
    x, wanted = op.operand(0), op.outputs[0].shape
    if not op.operand(1).is_constant:
        return None
    return steps.finish(tiled(steps, x, (1,) * (len(wanted) - len(x.shape)) + x.shape, wanted))


def enlargement_as_copies(steps: Steps, op: Operator) -> list[Operator] | None:
    """For RESIZE_NEAREST_NEIGHBOR by whole factors, which `half_pixel_centers` does not change."""
    x, (_, rows, columns, _) = op.operand(0), op.outputs[0].shape
    batch, height, width, channels = x.shape
    if not op.operand(1).is_constant or op.options.get("align_corners") or rows % height or columns % width:
        return None
    wide = steps.repeat(x, 3, columns // width)
    return steps.finish(steps.repeat(steps.reshape(wide, (batch, height, columns, channels)), 2, rows // height))


def depth_to_space(steps: Steps, op: Operator) -> list[Operator]:
    (batch, height, width, channels), block = op.operand(0).shape, op.options["block_size"]
    blocks = steps.reshape(op.operand(0), (batch * height, width, block, channels // block))
    return steps.finish(steps.transpose(blocks, (0, 2, 1, 3)))


def as_reshape(steps: Steps, op: Operator) -> list[Operator]:
    return steps.finish(op.operand(0))


def space_to_depth(steps: Steps, op: Operator) -> list[Operator]:
    (batch, height, width, channels), block = op.outputs[0].shape, op.options["block_size"]
    blocks = steps.reshape(op.operand(0), (batch * height, block, width, channels // block))
    return steps.finish(steps.transpose(blocks, (0, 2, 1, 3)))


def mirror_as_slices(steps: Steps, op: Operator) -> list[Operator] | None:
    x, paddings = op.operands
    if not paddings.is_constant:
        return None
    mode: Literal["symmetric", "reflect"] = "symmetric" if op.options.get("mode") else "reflect"
    sides = enumerate(zip(x.shape, paddings.array(), strict=True))
    return _taken(steps, x, {axis: np.pad(np.arange(size), amounts, mode) for axis, (size, amounts) in sides})


def reverse_as_slices(steps: Steps, op: Operator) -> list[Operator] | None:
    x, axes = op.operands
    if not axes.is_constant:
        return None
    return _taken(steps, x, {axis: np.arange(x.shape[axis])[::-1] for axis in (axes.array() % len(x.shape)).tolist()})


def gather_as_slices(steps: Steps, op: Operator) -> list[Operator] | None:
    """For constant indices, as in PyTorch's padding of sequences."""
    x, indices = op.operands
    if x.is_constant or not indices.is_constant or op.options.get("batch_dims"):
        return None
    shape, rows = as_rows(op)
    before, length, after = shape
    if rows.size > length and np.array_equal(rows, np.arange(length).repeat(rows.size // length)):  # an upsampling
        return steps.finish(steps.repeat(steps.reshape(x, (before * length, after)), 1, rows.size // length))
    if shuffle := _as_shuffle(rows, length):
        groups, rows = shuffle
        if after == 1:
            width = math.gcd(before, math.prod(x.shape[-2:-1]))  # an Ethos-U transposes no long axis
            x = steps.transpose(steps.reshape(x, (before // width, width, groups, length // groups)), (0, 1, 3, 2))
        else:
            x = steps.transpose(steps.reshape(x, (before, groups, length // groups, after)), (0, 2, 1, 3))
    return _taken(steps, steps.reshape(x, shape), {1: rows})


def _as_shuffle(rows: Array, length: int) -> tuple[int, Array] | None:
    """The groups of a channel shuffle, if that makes one run of these many scattered rows, and that run."""
    if rows.size < _FEWEST_SHUFFLED:
        return None
    for groups in (count for count in range(2, length) if length % count == 0):
        places = rows % (length // groups) * groups + rows // (length // groups)
        if (np.diff(places) == 1).all():
            return groups, places
    return None


def as_rows(op: Operator) -> tuple[Shape, Array]:
    """For a GATHER or GATHER_ND of constant indices: three axes for its input, and what it takes of the second."""
    x, indices = op.operand(0), op.operand(1).array()
    if op.kind == "GATHER":
        shape = around(x.shape, op.options.get("axis", 0) % len(x.shape))
        return shape, indices.ravel() % shape[1]
    indexed, rest = x.shape[: indices.shape[-1]], x.shape[indices.shape[-1] :]
    rows = np.ravel_multi_index(tuple(indices.reshape(-1, len(indexed)).T), indexed, mode="wrap")
    return (1, math.prod(indexed), math.prod(rest)), np.asarray(rows)


def _taken(steps: Steps, x: Tensor, indices: dict[int, Array]) -> list[Operator] | None:
    if sum(len(runs_of(chosen.tolist())) for chosen in indices.values()) > _MOST_SLICES:
        return None
    for axis, chosen in indices.items():
        x = steps.take(x, axis, chosen.tolist())
    return steps.finish(x)
