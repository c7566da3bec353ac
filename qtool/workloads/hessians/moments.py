"""What GPTQ needs to know about a layer's input in the quantized model, and the float model's results."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Quantization
from qtool.solvers.hessian import Hessian, Share
from qtool.transforms import layers
from qtool.workers import map_in_order, threads_for
from qtool.workloads.executor import Values
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.reference_outputs import ReferenceOutput, keeps_inputs
from qtool.workloads.hessians.sums import Sums, sums_of

# The split must not depend on the number of threads, since it decides how sums are rounded.
_CHUNK_ELEMENTS = 1 << 20
_MIN_CHUNK_ROWS = 3500  # each chunk also costs a few passes over its sums
# With float activations, earlier layers leave little error, and a regression on fewer rows than columns finds none of
# it. From this width on, it would also take most of the time.
_WIDE_COLUMNS = 1024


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


class _Origins(NamedTuple):
    """The first sample's means. Sums are taken around them, or a large mean would cancel all of float32's digits."""

    x: Array | None  # None for 8-bit codes, which span too little for that
    y: Array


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
    first = [next(index for index, count in enumerate(counts) if count)]
    has_results = inputs.references[first[0]].values is not None
    crossed = has_results and (inputs.params is not None or columns <= max(rows, _WIDE_COLUMNS))
    width = groups * columns + _results(inputs, first, groups).shape[1]
    step = max(max(_CHUNK_ELEMENTS // width, _MIN_CHUNK_ROWS) * len(counts) // rows, 1)
    chunks = [
        (half, samples)
        for start in range(0, len(counts), 2 * step)
        for half in (0, 1)
        if (samples := [index for index in range(len(counts))[start + half : start + 2 * step : 2] if counts[index]])
    ]

    def sums(samples: list[int], origins: _Origins, full: bool) -> Sums:
        with np.errstate(all="ignore"):
            results = _results(inputs, samples, groups)
            results -= origins.y.reshape(-1)
            return sums_of(_patches(op, inputs, taps, samples), inputs.params, results, full, origins.x, crossed)

    totals: dict[int, Sums] = {}
    with np.errstate(all="ignore"):
        start_sums = sums(first, _Origins(None, np.zeros(1, np.float32)), full=False)
        is_exact = inputs.actual[0].itemsize == 1
        origins = _Origins(None if is_exact else start_sums.x / counts[first[0]], start_sums.y / counts[first[0]])
        for start in range(0, len(chunks), threads):
            batch = chunks[start : start + threads]
            found = map_in_order(lambda chunk: sums(chunk[1], origins, full), batch, threads)
            for (half, _), more in zip(batch, found, strict=True):
                totals[half] = totals[half].add(more) if half in totals else more
    if not all(np.isfinite(total).all() for half in totals.values() for total in half):
        return None
    return _moments(op, weights, list(totals.values()), origins, full, has_results, threads)


def _results(inputs: LayerInputs, samples: list[int], groups: int) -> Array:
    """Where there are none, a column of zeros stands in for each group's."""
    references = (inputs.references[index] for index in samples)
    return np.concatenate(
        [np.zeros((len(at), groups), np.float32) if values is None else values for _, at, values in references]
    )


def _moments(
    op: Operator, weights: Array, halves: list[Sums], origins: _Origins, full: bool, has_results: bool, threads: int
) -> Moments:
    rows = sum(int(half.rows) for half in halves)
    mean = np.array([half.x for half in halves], np.float64).sum(axis=0) / rows + (
        0 if origins.x is None else origins.x
    )
    reference_mean = np.array([half.y for half in halves], np.float64).sum(axis=0) / rows + origins.y
    if not has_results:
        reference_mean = (weights @ mean[:, :, None])[:, :, 0]
    elif keeps_inputs(op):
        reference_mean = (weights @ reference_mean[:, :, None])[:, :, 0]
    elif bias := layers.bias_of(op):
        reference_mean -= np.broadcast_to(bias.real().reshape(-1), reference_mean.size).reshape(reference_mean.shape)

    def share(half: Sums) -> Share:
        covariance = _centred(half.xx, half, half.x, rows)
        if has_results and half.xy.size:
            cross = _centred(half.xy, half, half.y, rows)
            cross = (cross - covariance) @ weights.mT if keeps_inputs(op) else cross - covariance @ weights.mT
        else:
            cross = np.zeros(weights.mT.shape, np.float32)
        # This drowns the rounding of the inputs and of their products, and so keeps the result positive definite.
        variances = np.einsum("gii->gi", covariance)
        variances += 1e-5 * (variances + np.square(mean) * int(half.rows) / rows)
        return Share(covariance, cross)

    threads = threads_for(weights.size * weights.shape[2], threads)
    return Moments(mean, reference_mean, Hessian(rows, map_in_order(share, halves, threads) if full else []))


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


def _patches(op: Operator, inputs: LayerInputs, taps: Mapping[tuple[int, ...], Array], samples: list[int]) -> Array:
    """Stored values, as [groups, rows, taps, channels]."""
    width, groups, params = patches.pixel_width(op), patches.group_count(op), inputs.params
    tables = [taps[inputs.actual[index].shape].take(inputs.references[index].positions, axis=0) for index in samples]
    table, start = np.concatenate(tables), 0
    stored = np.empty((*table.shape, width), inputs.actual[0].dtype)
    for index, own in zip(samples, tables, strict=True):
        inputs.actual[index].reshape(-1, width).take(own, 0, stored[start : start + len(own)], mode="clip")
        start += len(own)
    stored[table == patches.PADDING] = params.zero_point[0] if params else 0
    return stored.reshape(*table.shape, groups, width // groups).transpose(2, 0, 1, 3)
