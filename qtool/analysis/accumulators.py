"""The exact integer sums of a convolution or a fully connected layer, ahead of the output stage."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Array, Operator, Tensor


def centred(tensor: Tensor, codes: Array) -> Array:
    """Codes less their zero point. Products stay under 2**24, so float64 adds 2**29 of them exactly, and fast."""
    assert tensor.quantization
    return np.asarray(codes.astype(np.float64) - tensor.quantization.spread(codes.shape)[1])


def accumulate(op: Operator, inputs: Array, weights: Array) -> Array:
    """The sums of products as int64, without the bias, for centred inputs and weights. Channels come last."""
    if op.kind == "FULLY_CONNECTED":
        rows = inputs if op.options.get("keep_num_dims") else inputs.reshape(-1, weights.shape[1])
        return np.asarray(rows @ weights.T, np.int64)
    multiply = _depthwise if op.kind == "DEPTHWISE_CONV_2D" else _grouped
    return np.asarray(sum(multiply(*tap) for tap in _taps(op, inputs, weights)), np.int64)


def _depthwise(pixels: Array, weights: Array) -> Array:
    return np.asarray(np.repeat(pixels, weights.shape[1] // pixels.shape[-1], axis=-1) * weights[0])


def _grouped(pixels: Array, weights: Array) -> Array:
    groups = pixels.shape[-1] // weights.shape[1]
    pairs = zip(np.split(pixels, groups, axis=-1), np.split(weights, groups), strict=True)
    return np.concatenate([np.tensordot(part, filters.T, 1) for part, filters in pairs], axis=-1)


def _taps(op: Operator, inputs: Array, weights: Array) -> Iterator[tuple[Array, Array]]:
    """For each position in the window, the pixels that meet it and its weights."""
    paddings, windows = [(0, 0)], []
    for size, taps, axis in zip(inputs.shape[1:3], weights.shape[1:3], "hw", strict=True):
        stride, dilation = op.options[f"stride_{axis}"], op.options.get(f"dilation_{axis}_factor", 1)
        reach = (taps - 1) * dilation + 1
        count = (size - (1 if op.options.get("padding", "SAME") == "SAME" else reach)) // stride + 1
        length = (count - 1) * stride + 1
        padding = max(length + reach - 1 - size, 0)
        paddings.append((padding // 2, padding - padding // 2))
        windows.append([slice(tap * dilation, tap * dilation + length, stride) for tap in range(taps)])
    padded = np.pad(inputs, [*paddings, (0, 0)])
    for y, rows in enumerate(windows[0]):
        for x, columns in enumerate(windows[1]):
            yield padded[:, rows, columns], weights[:, y, x]
