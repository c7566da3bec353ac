"""Finds the codes and scales that change a layer's results least."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from qtool.model import Array
from qtool.numerics.statistics import row_min_max
from qtool.solvers.descent import descend
from qtool.solvers.gptq import gptq
from qtool.solvers.hessian import Hessian, HessianFactor
from qtool.solvers.scales import best_shrinks, block_scales, scales_for, weight_bounds
from qtool.targets.weight_schemes import WeightScheme
from qtool.workers import map_in_order, threads_for

_OUTPUTS_AT_ONCE = 192  # for one thread to round; fewer make the products less efficient
# Of the scale that just covers a block. A wider span erred more with ten tries, and a narrower one the same.
_BLOCK_STRETCHES, _MOST_BLOCK_TRIES = (1.07, 0.82), 24
# A short filter has few weights to make up for each other's errors, so much depends on where its grid falls.
_CHANNEL_STRETCHES = {"int4": (0.85, 1.2), "int8": (1.0, 1.2)}
_SEARCH_MACS = 2e5  # for each layer, times the square of the tries
_SEARCH_WEIGHTS = 1 << 21  # all scales are tried at once, and each weight then takes some 40 bytes


class Scheme(NamedTuple):
    form: WeightScheme
    tries: int = 1  # the most scales that are tried for each block or channel
    lowest_scale: Array | float = 0.0  # of each channel or of the tensor, before those tries
    highest_scale: Array | float = np.inf
    sweeps: int = 0  # of coordinate descent, for blocks


class Solution(NamedTuple):
    codes: Array  # in the shape of the weights
    scales: Array  # flat: one for each block, for each channel or for all
    zero_points: Array


def solve(weights: Array, hessian: Hessian, scheme: Scheme, threads: int = 1) -> Solution:
    """`weights` is [groups, outputs, columns]. The result is the same on any number of threads."""
    form, (groups, outputs, columns) = scheme.form, weights.shape
    factor, stretches = hessian.factor(form.block_size), _stretches(scheme, weights)[:, None]
    scales, zero_points = (np.ones(1), np.zeros(1, np.int64)) if form.block_size else _scales(weights, factor, scheme)
    sizes, offsets = (np.resize(each, (groups, outputs)).astype(np.float32) for each in (scales, zero_points))
    bounds = np.array(weight_bounds(form.dtype), np.float32)[:, None, None] - offsets
    damped = hessian.damped() if form.block_size and scheme.sweeps else None

    def rounded(part: slice) -> tuple[Array, Array]:
        def candidates(block: Array) -> Array:
            if not form.block_size:
                return np.asarray(stretches * sizes[:, None, part])
            return block_scales(stretches * scales_for(block.min(axis=1), block.max(axis=1), form)[0][:, None])

        codes, chosen = gptq(weights[:, part], factor, form.block_size or columns, candidates, bounds[..., part])
        if damped is not None:
            codes, chosen = descend(weights[:, part], damped, codes, chosen, bounds[..., part], scheme.sweeps)
        return (codes + offsets[:, part, None]).astype("int8" if form.dtype == "int4" else form.dtype), chosen

    parts = [slice(start, start + _OUTPUTS_AT_ONCE) for start in range(0, outputs, _OUTPUTS_AT_ONCE)]
    found = map_in_order(rounded, parts, threads_for(weights.size * columns, threads))
    codes, chosen = (np.concatenate(each, axis=1) for each in zip(*found, strict=True))
    scales = chosen.reshape(-1) if form.block_size or form.per_channel else scales
    return Solution(codes, scales, np.broadcast_to(zero_points, scales.shape))


def _scales(weights: Array, factor: HessianFactor, scheme: Scheme) -> tuple[Array, Array]:
    form = scheme.form
    rows = np.ascontiguousarray(weights).reshape(-1, weights.shape[2] if form.per_channel else weights.size)
    scales, zero_points = scales_for(*row_min_max(rows), form)
    if form.dtype == "int4":
        importance = np.broadcast_to(factor.column_costs[:, None], weights.shape).reshape(rows.shape)
        scales = scales * best_shrinks(rows, scales, form, importance)
    return np.maximum(np.minimum(scales, scheme.highest_scale), scheme.lowest_scale).astype(np.float32), zero_points


def _stretches(scheme: Scheme, weights: Array) -> Array:
    form, tries = scheme.form, scheme.tries
    if form.block_size:
        span, tries = _BLOCK_STRETCHES, min(tries, _MOST_BLOCK_TRIES)
    elif form.per_channel and form.dtype in _CHANNEL_STRETCHES:
        affordable = tries**2 * _SEARCH_MACS // (weights.size * weights.shape[2])
        span, tries = _CHANNEL_STRETCHES[form.dtype], int(min(tries, affordable, _SEARCH_WEIGHTS // weights.size))
    else:
        tries = 1
    return np.linspace(*span, tries, dtype=np.float32) if tries > 1 else np.ones(1, np.float32)
