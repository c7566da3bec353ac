"""Follows a tensor's channels through the operators that only move values.

A layout is an array of channel numbers that broadcasts against its tensor, and has its rank. Its length is 1 along each
axis on which the number does not change, so [1, C, 1, 1] describes an image with its channels first.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.operators import RECORDS

Index = int | slice | None


def along(numbers: Array, axis: int, rank: int) -> Array:
    """The layout that has these numbers along one axis."""
    return numbers.reshape([-1 if index == axis % rank else 1 for index in range(rank)])


def last_axis(layout: Array, width: int) -> Array:
    """One number for each channel, from a layout that changes along no other axis."""
    return np.broadcast_to(layout.reshape(-1, layout.shape[-1])[0], width)


def fits(layout: Array, tensor: Tensor) -> bool:
    sizes = tensor.declared_shape
    return layout.ndim == len(sizes) and all(own in (1, size) for own, size in zip(layout.shape, sizes, strict=True))


def moves_values(op: Operator) -> bool:
    """Whether `moved` can follow it: the operator is known, and where it puts each value is fixed."""
    if op.kind not in _MOVES:
        return False
    settings = (tensor for tensor in op.operands if tensor is not source_of(op))
    return _MOVES[op.kind] is _reshaped or all(tensor.is_constant for tensor in settings)


def source_of(op: Operator) -> Tensor:
    return op.operand(RECORDS[op.kind].data_inputs(op)[0])


def moved(op: Operator, layout: Array) -> list[Array] | None:
    """Each output's layout, given that of the source. None where no layout describes them."""
    results = _MOVES[op.kind](op, layout)
    return results if len(results) == len(op.outputs) and all(map(fits, results, op.outputs)) else None


def _compact(layout: Array) -> Array:
    for axis, length in enumerate(layout.shape):
        if length > 1 and (layout == (first := layout.take([0], axis))).all():
            layout = first
    return layout


def _numbers(op: Operator, position: int) -> list[int]:
    return [int(number) for number in op.operand(position).array().flat]


def _reshaped(op: Operator, layout: Array) -> list[Array]:
    """In memory the numbers repeat, so the result needs trailing axes of fixed sizes that hold whole repeats."""
    before, after = op.operand(0).declared_shape, op.outputs[0].declared_shape
    first = next((axis for axis, length in enumerate(layout.shape) if length > 1), layout.ndim)
    if -1 in before[first:]:
        return []
    repeat = np.broadcast_to(layout.reshape(layout.shape[first:]), before[first:]).reshape(-1)
    for start in reversed(range(len(after) + 1)):
        if -1 not in after[start:] and (size := math.prod(after[start:])) % repeat.size == 0:
            return [_compact(np.tile(repeat, size // repeat.size).reshape((1,) * start + after[start:]))]
    return []


def _transposed(op: Operator, layout: Array) -> list[Array]:
    return [layout.transpose(_numbers(op, 1))]


def _indexed(layout: Array, indices: list[Index]) -> list[Array]:
    """As layout[indices], where an axis of length 1 stands for any length. None adds an axis."""
    lengths, own = iter(layout.shape), list(indices)
    for position, index in enumerate(indices):
        if index is not None and next(lengths) == 1:
            own[position] = slice(None) if isinstance(index, slice) else 0
    return [np.asarray(layout[tuple(own)])]


def _sliced(op: Operator, layout: Array) -> list[Array]:
    spans = zip(_numbers(op, 1), _numbers(op, 2), strict=True)
    return _indexed(layout, [slice(start, None if size < 0 else start + size) for start, size in spans])


def _sliced_with_strides(op: Operator, layout: Array) -> list[Array]:
    return [] if op.options.get("offset") else _indexed(layout, strided_indices(op, layout.ndim))


def strided_indices(op: Operator, rank: int) -> list[Index]:
    """A STRIDED_SLICE's constants and masks as NumPy's indices."""
    entries = list(zip(_numbers(op, 1), _numbers(op, 2), _numbers(op, 3), strict=False))
    indices: list[Index] = []
    for position, (start, end, step) in enumerate(entries):
        from_start, to_end, ellipsis, added, dropped = (
            op.options.get(f"{name}_mask", 0) >> position & 1
            for name in ("begin", "end", "ellipsis", "new_axis", "shrink_axis")
        )
        if ellipsis:
            new_axes = op.options.get("new_axis_mask", 0)
            named = sum(not new_axes >> other & 1 for other in range(len(entries)) if other != position)
            indices += [slice(None)] * (rank - named)
        elif added:
            indices.append(None)
        elif dropped:
            indices.append(0 if from_start else start)
        else:
            indices.append(slice(None if from_start else start, None if to_end else end, step))
    return indices


def _split(op: Operator, layout: Array) -> list[Array]:
    (axis,) = _numbers(op, 0 if op.kind == "SPLIT" else 2)
    if layout.shape[axis] == 1:
        return [layout] * len(op.outputs)
    return np.split(layout, np.cumsum([tensor.shape[axis] for tensor in op.outputs[:-1]], dtype=int), axis)


def _unpacked(op: Operator, layout: Array) -> list[Array]:
    axis = op.options.get("axis", 0)
    return [layout.take(index % layout.shape[axis], axis) for index in range(len(op.outputs))]


def _tiled(op: Operator, layout: Array) -> list[Array]:
    counts = zip(_numbers(op, 1), layout.shape, strict=True)
    return [np.tile(layout, [count if length > 1 else 1 for count, length in counts])]


def _gathered(op: Operator, layout: Array) -> list[Array]:
    axis, indices = op.options.get("axis", 0), op.operand(1).array()
    if op.options.get("batch_dims"):
        return []
    return [layout.take(indices if layout.shape[axis] > 1 else np.zeros((1,) * indices.ndim, int), axis, mode="wrap")]


def _depth_to_space(op: Operator, layout: Array) -> list[Array]:
    (_, height, width, depth), block = op.operand(0).declared_shape, op.options.get("block_size", 1)
    if layout.shape != (1, 1, 1, depth) or -1 in (height, width):
        return []
    return [np.tile(layout.reshape(1, block, block, -1), (1, height, width, 1))]


def _mirrored(_: Operator, layout: Array) -> list[Array]:
    """If it pads an axis along which the numbers change, the layout no longer fits."""
    return [layout]


_MOVES: dict[str, Callable[[Operator, Array], list[Array]]] = {
    **dict.fromkeys(("RESHAPE", "SQUEEZE", "EXPAND_DIMS"), _reshaped),
    **dict.fromkeys(("SPLIT", "SPLIT_V"), _split),
    "DEPTH_TO_SPACE": _depth_to_space,
    "GATHER": _gathered,
    "MIRROR_PAD": _mirrored,
    "SLICE": _sliced,
    "STRIDED_SLICE": _sliced_with_strides,
    "TILE": _tiled,
    "TRANSPOSE": _transposed,
    "UNPACK": _unpacked,
}
