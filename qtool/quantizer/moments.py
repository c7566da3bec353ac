"""What the sweep needs to know about a layer's input, in the float model and in the quantized one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Operator, Quantization
from qtool.quantizer import patches
from qtool.runtime.workers import map_in_order

# The split must not depend on the number of threads, since it decides how sums are rounded.
_CHUNK_ELEMENTS = 1 << 21
_MIN_CHUNK_ROWS = 1024


class Moments(NamedTuple):
    """For each group. X is the quantized model's input, as rows of patches; E is the error that it causes."""

    rows: int
    mean: Array  # of X: [groups, columns]
    error_mean: Array  # [groups, outputs]
    covariance: Array | None  # of X: [groups, columns, columns]
    cross: Array | None  # covariance of X and E: [groups, columns, outputs]


class LayerInputs(NamedTuple):
    exact: Sequence[Array]
    actual: Sequence[Array]
    params: Quantization | None  # of `actual`
    live: Sequence[Array] | None  # for each sample, which tokens are not padding


def measure(
    op: Operator, weights: Array, inputs: LayerInputs, row_budget: int, full: bool, threads: int
) -> Moments | None:
    """`weights` is grouped. Unless `full`, only the means are found. None if there are no finite rows."""
    chosen = _choose_rows(op, inputs, row_budget)
    rows = sum(map(len, chosen))
    if not rows:
        return None
    groups, _, columns = weights.shape
    chunk_rows = max(min(_CHUNK_ELEMENTS // (groups * columns), rows // 2), min(_MIN_CHUNK_ROWS, 4 * columns), 1)
    step = max(chunk_rows * len(chosen) // rows, 1)
    chunks = [range(start, min(start + step, len(chosen))) for start in range(0, len(chosen), step)]

    def sums(chunk: range) -> list[Array]:
        actual = _gather(op, inputs.actual, inputs.params, chosen, chunk)
        difference = _gather(op, inputs.exact, None, chosen, chunk)
        with np.errstate(all="ignore"):
            difference -= actual
            return _sums(actual, difference, weights, full)

    totals: list[Array] = []
    for start in range(0, len(chunks), threads):
        for parts in map_in_order(sums, chunks[start : start + threads], threads):
            totals = [total + part for total, part in zip(totals, parts, strict=True)] if totals else parts
    if not all(np.isfinite(total).all() for total in totals):
        return None
    mean, error_mean, *products = (total.astype(np.float64) / rows for total in totals)
    if not full:
        return Moments(rows, mean, error_mean, None, None)
    covariance = products[0] - mean[:, :, None] * mean[:, None, :]
    # Subtracting the means cancels digits of the float32 products; this keeps the result positive definite.
    np.einsum("gii->gi", covariance)[...] += 1e-5 * np.einsum("gii->gi", products[0])
    return Moments(rows, mean, error_mean, covariance, products[1] - mean[:, :, None] * error_mean[:, None, :])


def _sums(actual: Array, difference: Array, weights: Array, full: bool) -> list[Array]:
    ones, by_column = np.ones(actual.shape[1], np.float32), weights.swapaxes(1, 2)
    sums = [ones @ actual, ((ones @ difference)[:, None] @ by_column)[:, 0]]
    if full:
        transposed = actual.swapaxes(1, 2)
        few_outputs = weights.shape[1] <= weights.shape[2]
        cross = transposed @ (difference @ by_column) if few_outputs else (transposed @ difference) @ by_column
        sums += [transposed @ actual, cross]
    return sums


def _choose_rows(op: Operator, inputs: LayerInputs, budget: int) -> list[Array]:
    """For each sample, the taps of its share of the output positions."""
    random = np.random.default_rng(0)
    tables = {shape: patches.taps(op, shape) for shape in dict.fromkeys(values.shape for values in inputs.exact)}
    share = -(-budget // len(inputs.exact))
    chosen = []
    for index, values in enumerate(inputs.exact):
        table = tables[values.shape]
        if values.shape != inputs.actual[index].shape:
            table = table[:0]
        elif inputs.live and op.kind == "FULLY_CONNECTED" and inputs.live[index].size == len(table):
            table = table[inputs.live[index]]
        if len(table) > share:  # one from each of `share` equal stretches
            table = table[
                ((np.arange(share) + random.random(share)) * (len(table) / share)).astype(np.intp) % len(table)
            ]
        chosen.append(table)
    return chosen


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
