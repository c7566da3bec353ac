"""The exact integer sums of a convolution or a fully connected layer, ahead of the output stage."""

from __future__ import annotations

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.workloads.hessians import patches


def centred(tensor: Tensor, codes: Array) -> Array:
    """Codes less their zero point. Products stay under 2**24, so float64 adds 2**29 of them exactly, and fast."""
    assert tensor.quantization
    return np.asarray(codes.astype(np.float64) - tensor.quantization.spread(codes.shape)[1])


def accumulate(op: Operator, inputs: Array, weights: Array) -> Array:
    """The sums of products as int64 [positions, channels], without the bias, for centred inputs and weights."""
    taps, matrices = patches.taps(op, inputs.shape), patches.grouped(op, weights)
    pixels = np.pad(inputs.reshape(-1, patches.pixel_width(op)), ((0, 1), (0, 0)))  # PADDING picks the last row
    groups = pixels.reshape(len(pixels), len(matrices), -1).swapaxes(0, 1)
    # A tap at a time, since whole patches would take as many times the memory as the window has taps.
    pairs = zip(taps.T, np.split(matrices, taps.shape[1], axis=2), strict=True)
    sums = sum(groups[:, sources] @ filters.swapaxes(1, 2) for sources, filters in pairs)
    return np.asarray(sums, np.int64).swapaxes(0, 1).reshape(len(taps), -1)
