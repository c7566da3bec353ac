"""Coordinate descent after GPTQ, which chose each scale and code before it knew the errors of the later columns."""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.solvers.gptq import round_in_order
from qtool.solvers.scales import block_scales


def descend(
    weights: Array, hessian: Array, codes: Array, scales: Array, bounds: Array, sweeps: int
) -> tuple[Array, Array]:
    """Better codes and block scales, in the shapes of `gptq`. `hessian` is damped, and in the order of the weights.

    Each block gets the least-squares scale for its codes, and then each of its codes the best value beside all others.
    """
    wanted, codes, scales = (np.array(each.mT, np.float32, order="C") for each in (weights, codes, scales))
    size = codes.shape[1] // scales.shape[1]
    errors = codes * np.repeat(scales, size, axis=1) - wanted
    for number in list(range(scales.shape[1])) * sweeps:
        block, scale = slice(number * size, (number + 1) * size), scales[:, number, None]
        own, within, slopes = codes[:, block], hessian[:, block, block], hessian[:, block] @ errors
        pulls, diagonal = within @ own, np.einsum("gii->gi", within)[..., None]
        step = (own * slopes).sum(axis=1, keepdims=True) / np.maximum((own * pulls).sum(axis=1, keepdims=True), 1e-30)
        refitted = block_scales(scale - step)
        slopes += pulls * (refitted - scale)
        values, scale[...] = own * refitted, refitted
        own[...] = round_in_order(values, values - slopes / diagonal, refitted, within / diagonal, bounds)[0]
        errors[:, block] = own * refitted - wanted[:, block]
    return codes.mT, scales.mT
