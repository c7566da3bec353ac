"""What GPTQ needs to know about a layer's input in the quantized model, and the float model's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Quantization
from qtool.quantizer.techniques.gptq import patches
from qtool.quantizer.techniques.gptq.aims import Aim
from qtool.quantizer.techniques.gptq.sums import Sums, sums_of
from qtool.transforms import layers
from qtool.workers import map_in_order, threads_for

# The split must not depend on the number of threads, since it decides how sums are rounded.
_CHUNK_ELEMENTS = 1 << 20
_MIN_CHUNK_ROWS = 3500  # each chunk also costs a few passes over its sums


class Products(NamedTuple):
    covariance: Array  # of X: [groups, columns, columns]
    cross: Array  # covariance of X and E: [groups, columns, outputs]


class Moments(NamedTuple):
    """For each group.

    X is the quantized model's input, as rows of patches; E is what the float weights
    then miss of the float model's results.
    """

    rows: int
    mean: Array  # of X: [groups, columns]
    aimed_mean: Array  # of the float model's results, without the bias: [groups, outputs]
    halves: list[Products]  # of the even and the odd samples; each is a share, and they add up to the whole


class LayerInputs(NamedTuple):
    """With an entry for each sample."""

    actual: Sequence[Array]
    params: Quantization | None  # of `actual`
    aims: Sequence[Aim]


def measure(op: Operator, inputs: LayerInputs, full: bool, threads: int) -> Moments | None:
    """Unless `full`, only the means are found. None if there are no finite rows."""
    weights = patches.grouped(op, layers.weights_of(op).real())
    groups, _, columns = weights.shape
    taps = {shape: patches.taps(op, shape) for shape in dict.fromkeys(values.shape for values in inputs.actual)}
    # A shape that depends on the values can differ between the two models.
    counts = [
        len(aim.positions) * (aim.all_positions == len(taps[values.shape]))
        for values, aim in zip(inputs.actual, inputs.aims, strict=True)
    ]
    if not (rows := sum(counts)):
        return None
    step = max(max(_CHUNK_ELEMENTS // (groups * columns), _MIN_CHUNK_ROWS) * len(counts) // rows, 1)
    chunks = [
        (half, samples)
        for start in range(0, len(counts), 2 * step)
        for half in (0, 1)
        if (samples := [index for index in range(len(counts))[start + half : start + 2 * step : 2] if counts[index]])
    ]

    def sums(chunk: tuple[int, list[int]]) -> Sums:
        with np.errstate(all="ignore"):
            results = _results(op, inputs.aims, chunk[1])
            return sums_of(_patches(op, inputs, taps, chunk[1]), inputs.params, results, full)

    totals: dict[int, Sums] = {}
    with np.errstate(all="ignore"):
        for start in range(0, len(chunks), threads):
            batch = chunks[start : start + threads]
            for (half, _), found in zip(batch, map_in_order(sums, batch, threads), strict=True):
                totals[half] = totals[half].add(found) if half in totals else found
    if not all(np.isfinite(total).all() for half in totals.values() for total in half):
        return None
    halves = list(totals.values())
    mean = np.array([half.x for half in halves], np.float64).sum(axis=0) / rows
    aimed_mean = np.array([half.y for half in halves], np.float64).sum(axis=0) / rows
    threads = threads_for(weights.size * columns, threads)
    products = map_in_order(lambda half: _centred(half, weights, rows), halves, threads) if full else []
    return Moments(rows, mean, aimed_mean, products)


def pooled(parts: Sequence[Moments]) -> Moments:
    """Of several layers that share weights. Each has a bias of its own, so only the covariances mean anything."""
    if len(parts) == 1:
        return parts[0]
    rows, halves = sum(part.rows for part in parts), []
    for half in range(max(len(part.halves) for part in parts)):
        shares = [(part.rows / rows, part.halves[half]) for part in parts if half < len(part.halves)]
        halves.append(Products(*(np.asarray(sum(share * each[field] for share, each in shares)) for field in range(2))))
    return parts[0]._replace(rows=rows, halves=halves)


def _centred(sums: Sums, weights: Array, rows: int) -> Products:
    """It overwrites the sums."""
    covariance, cross, mean = sums.xx, sums.xy, sums.x[:, :, None] / int(sums.rows)
    covariance -= mean * sums.x[:, None, :]
    covariance /= rows
    cross -= mean * sums.y[:, None, :]
    cross /= rows
    cross -= covariance @ weights.mT
    # Subtracting the means cancels digits of the float32 products; this keeps the result positive definite.
    variances = np.einsum("gii->gi", covariance)
    variances += 1e-5 * (variances + mean[:, :, 0] * sums.x / rows)
    return Products(covariance, cross)


def _results(op: Operator, aims: Sequence[Aim], samples: list[int]) -> Array:
    """[rows, outputs], without the bias."""
    results, bias = np.concatenate([aims[index].results for index in samples]), layers.bias_of(op)
    results -= bias.real() if bias else 0
    return results


def _patches(op: Operator, inputs: LayerInputs, taps: Mapping[tuple[int, ...], Array], samples: list[int]) -> Array:
    """Stored values, as [groups, rows, taps, channels]."""
    width, groups, params = patches.pixel_width(op), patches.group_count(op), inputs.params
    tables = [taps[inputs.actual[index].shape].take(inputs.aims[index].positions, axis=0) for index in samples]
    table, start = np.concatenate(tables), 0
    stored = np.empty((*table.shape, width), inputs.actual[0].dtype)
    for index, own in zip(samples, tables, strict=True):
        inputs.actual[index].reshape(-1, width).take(own, 0, stored[start : start + len(own)], mode="clip")
        start += len(own)
    stored[table == patches.PADDING] = params.zero_point[0] if params else 0
    return stored.reshape(*table.shape, groups, width // groups).transpose(2, 0, 1, 3)
