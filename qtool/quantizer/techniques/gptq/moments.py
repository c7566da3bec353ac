"""What GPTQ needs to know about a layer's input, in the float model and in the quantized one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Quantization
from qtool.quantizer.techniques.gptq import patches
from qtool.workers import map_in_order

# The split must not depend on the number of threads, since it decides how sums are rounded.
_CHUNK_ELEMENTS = 1 << 21
_MIN_CHUNK_ROWS = 1024


class Products(NamedTuple):
    covariance: Array  # of X: [groups, columns, columns]
    cross: Array  # covariance of X and E: [groups, columns, outputs]


class Moments(NamedTuple):
    """For each group. X is the quantized model's input, as rows of patches; E is the error that it causes."""

    rows: int
    mean: Array  # of X: [groups, columns]
    error_mean: Array  # [groups, outputs]
    halves: list[Products]  # of the even and the odd samples; each is a share, and they add up to the whole


class LayerInputs(NamedTuple):
    exact: Sequence[Array]
    actual: Sequence[Array]
    params: Quantization | None  # of `actual`
    row_weights: Sequence[Array] | None  # for each sample, how much each output position matters; padding not at all


def measure(
    op: Operator, weights: Array, inputs: LayerInputs, row_budget: int, full: bool, threads: int
) -> Moments | None:
    """`weights` is grouped. Unless `full`, only the means are found. None if there are no finite rows."""
    chosen = _choose_rows(op, inputs, row_budget)
    rows = sum(map(len, chosen))
    if not rows:
        return None
    groups, _, columns = weights.shape
    step = max(max(_CHUNK_ELEMENTS // (groups * columns), min(_MIN_CHUNK_ROWS, 4 * columns)) * len(chosen) // rows, 1)
    chunks = [
        range(start + half, min(start + 2 * step, len(chosen)), 2)
        for start in range(0, len(chosen), 2 * step)
        for half in (0, 1)
    ]

    def sums(chunk: range) -> list[Array]:
        actual = _gather(op, inputs.actual, inputs.params, chosen, chunk)
        difference = _gather(op, inputs.exact, None, chosen, chunk)
        with np.errstate(all="ignore"):
            difference -= actual
            return _sums(actual, difference, weights, full)

    totals: list[list[Array]] = [[], []]
    chunks = [chunk for chunk in chunks if chunk]
    for start in range(0, len(chunks), threads):
        batch = chunks[start : start + threads]
        for chunk, parts in zip(batch, map_in_order(sums, batch, threads), strict=True):
            earlier = totals[chunk.start % 2]
            totals[chunk.start % 2] = [a + b for a, b in zip(earlier, parts, strict=True)] if earlier else parts
    totals = [half for half in totals if half and half[0]]
    if not all(np.isfinite(total).all() for half in totals for total in half):
        return None
    mean, error_mean = (sum(half[part].astype(np.float64) for half in totals) / rows for part in (1, 2))
    return Moments(rows, np.asarray(mean), np.asarray(error_mean), [_centred(half, rows) for half in totals if full])


def pooled(parts: Sequence[Moments]) -> Moments:
    """Of several layers that share weights. Each has a bias of its own, so only the covariances mean anything."""
    if len(parts) == 1:
        return parts[0]
    rows, halves = sum(part.rows for part in parts), []
    for half in range(max(len(part.halves) for part in parts)):
        shares = [(part.rows / rows, part.halves[half]) for part in parts if half < len(part.halves)]
        halves.append(Products(*(np.asarray(sum(share * each[field] for share, each in shares)) for field in range(2))))
    return parts[0]._replace(rows=rows, halves=halves)


def _centred(sums: list[Array], rows: int) -> Products:
    count, inputs, errors, squares, cross = (total.astype(np.float64) for total in sums)
    # Subtracting the means cancels digits of the float32 products; this keeps the result positive definite.
    np.einsum("gii->gi", squares)[...] *= 1 + 1e-5
    squares -= inputs[:, :, None] * (inputs / count)[:, None, :]
    cross -= inputs[:, :, None] * (errors / count)[:, None, :]
    squares /= rows
    return Products(squares, cross / rows)


def _sums(actual: Array, difference: Array, weights: Array, full: bool) -> list[Array]:
    ones, by_column = np.ones(actual.shape[1], np.float32), weights.swapaxes(1, 2)
    sums = [np.array(len(ones)), ones @ actual, ((ones @ difference)[:, None] @ by_column)[:, 0]]
    if full:
        transposed = actual.swapaxes(1, 2)
        few_outputs = weights.shape[1] <= weights.shape[2]
        cross = transposed @ (difference @ by_column) if few_outputs else (transposed @ difference) @ by_column
        sums += [transposed @ actual, cross]
    return sums


def _choose_rows(op: Operator, inputs: LayerInputs, budget: int) -> list[Array]:
    """For each sample, the taps of its share of the output positions."""
    random = np.random.default_rng(0)
    taps = {shape: patches.taps(op, shape) for shape in dict.fromkeys(values.shape for values in inputs.exact)}
    pairs = zip(inputs.exact, inputs.actual, strict=True)
    tables = [taps[exact.shape][: None if exact.shape == actual.shape else 0] for exact, actual in pairs]
    weights = inputs.row_weights
    if weights and all(len(each) == len(table) for each, table in zip(weights, tables, strict=True)):
        if weights[0].dtype != bool:
            return _by_weight(tables, weights, budget, random)
        tables = [table[live] for table, live in zip(tables, weights, strict=True)]
    share = -(-budget // len(tables))
    return [
        table[(_strata(share, random) * (len(table) / share)).astype(np.intp) % len(table)]
        if len(table) > share
        else table
        for table in tables
    ]


def _strata(count: int, random: np.random.Generator) -> Array:
    """One number from each of 0..1, 1..2 and so on."""
    return np.arange(count) + random.random(count)


def _by_weight(tables: list[Array], weights: Sequence[Array], budget: int, random: np.random.Generator) -> list[Array]:
    """Each row is drawn as often as its weight asks, which weights every sum that is taken over them."""
    totals = np.cumsum(np.concatenate(weights), dtype=np.float64)
    count = min(budget, len(totals))
    drawn = np.searchsorted(totals[:-1], _strata(count, random) * (totals[-1] / count))
    starts = np.cumsum([0, *map(len, tables)])
    shares = np.split(drawn, np.searchsorted(drawn, starts[1:-1]))
    return [table[rows - start] for table, rows, start in zip(tables, shares, starts, strict=False)]


def _gather(
    op: Operator, samples: Sequence[Array], params: Quantization | None, chosen: list[Array], chunk: range
) -> Array:
    """Real values, as [groups, rows, columns]."""
    width, groups = patches.pixel_width(op), patches.group_count(op)
    table = np.concatenate([chosen[index] for index in chunk])
    stored = np.empty((*table.shape, width), samples[0].dtype)
    start = 0
    for index in chunk:
        if count := len(chosen[index]):
            np.take(samples[index].reshape(-1, width), chosen[index], 0, stored[start : start + count], mode="clip")
        start += count
    stored[table == patches.PADDING] = params.zero_point[0] if params else 0
    rows, taps = table.shape
    by_group = stored.reshape(rows, taps, groups, width // groups).transpose(2, 0, 1, 3)
    values = np.ascontiguousarray(by_group, np.float32).reshape(groups, rows, taps * width // groups)
    if params:
        values -= np.float32(params.zero_point[0])
        values *= params.scale[0]
    return values
