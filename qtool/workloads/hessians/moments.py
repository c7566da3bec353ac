"""What GPTQ needs to know about a layer's input in the quantized model, and the float model's results."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Quantization
from qtool.solvers.hessian import Hessian, Share
from qtool.transforms import layers
from qtool.workers import map_in_order, threads_for
from qtool.workloads.executor import Values
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.reference_outputs import ReferenceOutput, keeps_inputs
from qtool.workloads.hessians.sums import Patches, Sums, sums_of

# The split must not depend on the number of threads, since it decides how sums are rounded.
_CHUNK_ELEMENTS = 1 << 20
_MIN_CHUNK_ROWS = 3500  # each chunk also costs a few passes over its sums
# With float activations, earlier layers leave little error, and a regression on fewer rows than columns finds none of
# it. From this width on, it would also take most of the time.
_WIDE_COLUMNS = 1024
_PRODUCTS_FOR_A_VALUE = 32  # take as long as gathering it


class Moments(NamedTuple):
    """For each group."""

    mean: Array  # of the quantized model's input, as rows of patches: [groups, columns]
    reference_mean: Array  # of the float model's results, without the bias: [groups, outputs]
    hessian: Hessian


class LayerInputs(NamedTuple):
    """With an entry for each sample."""

    actual: Values
    params: Quantization | None  # of `actual`
    references: Sequence[ReferenceOutput]


def measure(op: Operator, inputs: LayerInputs, full: bool, threads: int) -> Moments | None:
    """Unless `full`, only the means are found. None if there are no finite rows."""
    weights = patches.grouped(op, layers.weights_of(op).real())
    groups, _, columns = weights.shape
    taps = {shape: patches.taps(op, shape) for shape in dict.fromkeys(values.shape for values in inputs.actual)}
    # A shape that depends on the values can differ between the two models.
    counts = [
        len(reference.positions) * (reference.all_positions == len(taps[values.shape]))
        for values, reference in zip(inputs.actual, inputs.references, strict=True)
    ]
    if not (rows := sum(counts)):
        return None

    def patches_of(samples: list[int]) -> Patches:
        values = [inputs.actual[index] for index in samples]
        positions = (inputs.references[index].positions for index in samples)
        tables = [taps[x.shape].take(at, axis=0) for x, at in zip(values, positions, strict=True)]
        return Patches([x.reshape(-1, patches.pixel_width(op)) for x in values], tables, groups, inputs.params)

    first = [next(index for index, count in enumerate(counts) if count)]
    first_patches, first_results = patches_of(first), _results(inputs, first)
    crossed = inputs.params is not None or columns <= max(rows, _WIDE_COLUMNS)
    width = groups * columns + first_results.shape[1]
    step = max(max(_CHUNK_ELEMENTS // width, _MIN_CHUNK_ROWS) * len(counts) // rows, 1)
    chunks = [
        (half, samples)
        for at in range(0, len(counts), 2 * step)
        for half in (0, 1)
        if (samples := [index for index in range(len(counts))[at + half : at + 2 * step : 2] if counts[index]])
    ]
    totals: dict[int, Sums] = {}
    workers = threads_for(rows * width * (columns + _PRODUCTS_FOR_A_VALUE), threads)

    @np.errstate(all="ignore")
    def sums(chunk: tuple[int, list[int]]) -> Sums:
        results = _results(inputs, chunk[1])
        results -= results_origin
        return sums_of(patches_of(chunk[1]), origin, results, full, crossed)

    with np.errstate(all="ignore"):
        origin, results_origin = first_patches.origin(), first_results.mean(axis=0)
        for at in range(0, len(chunks), threads):
            batch = chunks[at : at + threads]
            for (half, _), more in zip(batch, map_in_order(sums, batch, workers), strict=True):
                totals[half] = totals[half].add(more) if half in totals else more
    if not all(np.isfinite(total).all() for half in totals.values() for total in half):
        return None
    halves = list(totals.values())
    mean = np.sum([half.x for half in halves], axis=0, dtype=np.float64) / rows + first_patches.real(origin)
    results = np.sum([half.y for half in halves], axis=0, dtype=np.float64) / rows + results_origin.reshape(groups, -1)
    if not (full and crossed) and _is_image(op):
        # Earlier layers shrink the features, and only a regression undoes that. A bias that made up for the mean
        # alone would follow the many values that a ReLU drops, and lower the few that it passes.
        results = results[:, :0]
    share = partial(_share, op, weights, mean, rows)
    shares = map_in_order(share, halves, threads_for(weights.size * columns, threads)) if full else []
    return Moments(mean, _reference_mean(op, weights, mean, results), Hessian(rows, shares))


def _is_image(op: Operator) -> bool:
    return op.kind != "FULLY_CONNECTED" and op.outputs[0].size > layers.output_channels(op)


def _results(inputs: LayerInputs, samples: list[int]) -> Array:
    """[rows, outputs]. Where the float model's are not wanted, there are no outputs."""
    references = (inputs.references[index] for index in samples)
    return np.concatenate([np.empty((len(at), 0), np.float32) if y is None else y for _, at, y in references])


def _reference_mean(op: Operator, weights: Array, inputs: Array, results: Array) -> Array:
    """From the means of the inputs and of the results."""
    if not results.size or keeps_inputs(op):
        return np.asarray(weights @ (results if results.size else inputs)[:, :, None])[:, :, 0]
    if bias := layers.bias_of(op):
        return np.asarray(results - np.broadcast_to(bias.real().reshape(-1), results.size).reshape(results.shape))
    return results


def _share(op: Operator, weights: Array, mean: Array, rows: int, half: Sums) -> Share:
    covariance = _centred(half.xx, half, half.x, rows)
    if half.xy.size:
        cross = _centred(half.xy, half, half.y, rows)
        cross = (cross - covariance) @ weights.mT if keeps_inputs(op) else cross - covariance @ weights.mT
    else:
        cross = np.zeros(weights.mT.shape, np.float32)
    # This drowns the rounding of the inputs and of their products, and so keeps the result positive definite.
    variances = np.einsum("gii->gi", covariance)
    variances += 1e-5 * (variances + np.square(mean) * int(half.rows) / rows)
    return Share(covariance, cross)


def pooled(parts: Sequence[Hessian]) -> Hessian:
    """Of several layers that share weights."""
    if len(parts) == 1:
        return parts[0]
    rows, halves = sum(part.rows for part in parts), []
    for half in range(max(len(part.halves) for part in parts)):
        shares = [(part.rows / rows, part.halves[half]) for part in parts if half < len(part.halves)]
        halves.append(Share(*(np.asarray(sum(share * each[field] for share, each in shares)) for field in range(2))))
    return Hessian(rows, halves)


def _centred(products: Array, half: Sums, totals: Array, rows: int) -> Array:
    """The half's share of the covariance of X with whatever sums to `totals`. It overwrites the products."""
    products -= half.x[:, :, None] / int(half.rows) * totals[:, None, :]
    products /= rows
    return products
