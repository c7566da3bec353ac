"""Every layer as a matrix product: groups of weights times rows of input patches."""

from __future__ import annotations

import math

import numpy as np

from qtool.model import Array, Operator
from qtool.transforms import layers

PADDING = -1


def group_count(op: Operator) -> int:
    return layers.input_channels(op) if _is_depthwise(op) else layers.conv_groups(op)


def grouped(op: Operator, weights: Array) -> Array:
    """An array of the weights' shape as [groups, outputs of a group, columns]."""
    rows = weights.reshape(-1, weights.shape[-1]).T if _is_depthwise(op) else weights.reshape(len(weights), -1)
    return rows.reshape(group_count(op), -1, rows.shape[1])


def grouped_shape(op: Operator) -> tuple[int, int, int]:
    groups, outputs = group_count(op), layers.output_channels(op)
    return groups, outputs // groups, layers.weights_of(op).size // outputs


def ungrouped(op: Operator, matrices: Array) -> Array:
    rows = matrices.reshape(-1, matrices.shape[-1])
    return (rows.T if _is_depthwise(op) else rows).reshape(layers.weights_of(op).shape)


def pixel_width(op: Operator) -> int:
    """The input is read as a list of pixels, or tokens, of this many values."""
    return layers.weights_of(op).shape[-1] if op.kind == "FULLY_CONNECTED" else layers.input_of(op).shape[-1]


def taps(op: Operator, shape: tuple[int, ...]) -> Array:
    """[output positions, filter taps]: the number of the input pixel that each tap reads, or PADDING."""
    if op.kind == "FULLY_CONNECTED":
        return np.arange(math.prod(shape) // pixel_width(op), dtype=np.int32)[:, None]
    batch, height, width, _ = shape
    rows = _taps_along(op, height, 1, "h")[None, :, None, :, None]
    columns = _taps_along(op, width, 2, "w")[None, None, :, None, :]
    pixels = (np.arange(batch, dtype=np.int32).reshape(-1, 1, 1, 1, 1) * height + rows) * width + columns
    pixels = np.where((rows == PADDING) | (columns == PADDING), PADDING, pixels)
    return pixels.reshape(-1, math.prod(pixels.shape[3:]))


def _taps_along(op: Operator, length: int, axis: int, suffix: str) -> Array:
    size, stride = layers.weights_of(op).shape[axis], op.options.get(f"stride_{suffix}", 1)
    offsets = np.arange(size, dtype=np.int32) * op.options.get(f"dilation_{suffix}_factor", 1)
    reach, same = int(offsets[-1]) + 1, op.options.get("padding", "SAME") == "SAME"
    if op.kind == "TRANSPOSE_CONV":
        as_declared = layers.input_of(op).shape[axis : axis + 1] == (length,) and len(op.outputs[0].shape) > axis
        count = op.outputs[0].shape[axis] if as_declared else length * stride
        before = max((length - 1) * stride + reach - count, 0) // 2 if same else 0
        source, remainder = np.divmod(np.arange(count, dtype=np.int32)[:, None] + before - offsets, stride)
        source[remainder != 0] = PADDING
    else:
        count = -(-length // stride) if same else (length - reach) // stride + 1
        before = max((count - 1) * stride + reach - length, 0) // 2 if same else 0
        source = np.arange(count, dtype=np.int32)[:, None] * stride - before + offsets
    return np.where((source >= 0) & (source < length), source, PADDING)


def _is_depthwise(op: Operator) -> bool:
    return op.kind == "DEPTHWISE_CONV_2D"
