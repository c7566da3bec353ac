"""Turns a matrix into a stored tensor, a slab of rows at a time."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import numpy as np

from qtool.model import Array, ArrayBuffer, Quantization, Tensor
from qtool.model.dtypes import pack_int4
from qtool.quantizer.language.budgets import TextBudget
from qtool.quantizer.plan import weights
from qtool.quantizer.techniques.gptq.descent import descend
from qtool.quantizer.techniques.gptq.rounding import Feedback, round_blocks, round_columns
from qtool.targets.weight_forms import WeightForm
from qtool.workers import map_in_order

# All tries of a slab's block fit in the CPU's cache, and are still many enough to hide the cost of a call.
SLAB_ROWS = 768

# Of the scale that just covers a block. A wider span erred more with ten tries, and a narrower one the same.
_STRETCHES = (1.07, 0.82)


def can_fit(form: WeightForm) -> bool:
    return form.symmetric and bool(form.per_channel or form.block_size)


def covering_scales(matrix: Array, form: WeightForm) -> Array:
    """[rows, blocks]; a row that has one scale is one block."""
    blocks = matrix.reshape(len(matrix), -1, form.block_size or matrix.shape[1])
    return weights.scales_for(blocks.min(axis=2), blocks.max(axis=2), form)[0]


def with_scales(scales: Array, form: WeightForm) -> Quantization:
    """From [rows, blocks], rounded to what the file can hold."""
    flat, shape = scales.reshape(-1), (len(scales), scales.shape[1] * form.block_size)
    return weights.as_params(flat, np.broadcast_to(np.int64(0), flat.shape), form, 0, shape)


def fitted(
    tensor: Tensor,
    slabs: Iterable[Array],
    form: WeightForm,
    damped: Array,
    feedback: Feedback,
    budget: TextBudget,
    threads: int,
) -> Tensor:
    """`slabs` holds the values to aim for, `SLAB_ROWS` rows at a time. `feedback` is that of `damped`."""
    bounds, stretches = weights.weight_bounds(form.dtype), np.linspace(*_STRETCHES, budget.scales, dtype=np.float32)
    costs, covariance = column_costs(feedback).astype(np.float32), damped[0].astype(np.float32)

    def candidates(block: Array) -> Array:
        covering = weights.scales_for(block.min(axis=0), block.max(axis=0), form)[0]
        return with_scales(stretches[:, None] * covering, form).scale

    def storable(scales: Array) -> Array:
        return with_scales(scales[:, None], form).scale.reshape(-1)

    def round_slab(slab: Array) -> tuple[Array, Array]:
        if form.block_size:
            codes, scales = round_blocks(slab, form.block_size, candidates, bounds, feedback)
        else:
            scales = covering_scales(slab, form).astype(np.float32)
            if form.dtype == "int4":
                scales *= weights.best_shrinks(slab, scales[:, 0], form, costs)[:, None]
            codes = round_columns((slab / scales)[None], scales[None], bounds, feedback)[0]
        if budget.descents and form.dtype == "int4":
            codes, scales = descend(slab, codes, scales, bounds, covariance, storable, budget.descents)
        codes = np.ascontiguousarray(codes, np.int8).reshape(-1)
        return pack_int4(codes) if form.dtype == "int4" else codes, scales

    done, slabs = [], iter(slabs)
    while batch := list(itertools.islice(slabs, threads)):
        done += map_in_order(round_slab, batch, threads)
    codes, scales = map(np.concatenate, zip(*done, strict=True))
    return tensor.replace(
        dtype=form.dtype,
        data=ArrayBuffer(codes),
        quantization=with_scales(scales, form),
        recorded_range=None,
        origin=None,
    )


def nearest(tensor: Tensor, form: WeightForm, search: bool = True) -> Tensor:
    """For a table that is only looked up, where no error can make up for another."""
    params = weights.weight_params(tensor, form, 0, search and form.dtype == "int4")
    assert params is not None, "the plan has refused weights that are not finite"
    return weights.quantized_constant(tensor, form.dtype, params)


def column_costs(feedback: Feedback) -> Array:
    """In the order of the matrix."""
    return np.asarray(feedback.costs[0][np.argsort(feedback.order[0])])


def rounding_noise(matrix: Array, form: WeightForm, costs: Array) -> Array:
    """The variance that rounding should add to each output. A uniform error has a twelfth of its step squared."""
    scales = covering_scales(matrix, form)
    return np.asarray(np.square(scales) @ costs.reshape(scales.shape[1], -1).sum(axis=1) / 12)
