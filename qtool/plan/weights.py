"""Scales and codes for constants, piece by piece so that memory stays flat."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterator
from weakref import WeakKeyDictionary

import numpy as np

from qtool.model import Array, ArrayBuffer, Buffer, LazyBuffer, Model, Quantization, Tensor
from qtool.model.buffers import PIECE_BYTES
from qtool.model.dtypes import code_range, pack_int4, stored_bytes
from qtool.numerics import QuantParams, quantize
from qtool.numerics.statistics import row_min_max
from qtool.solvers.grids import grid_scales, may_lie_on_grid
from qtool.solvers.scales import best_shrinks, block_scales, scales_for, weight_bounds
from qtool.solvers.squant import squant
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import real_slabs
from qtool.transforms.canonicalize.trained_weights import trained_scales

_TRAINED_BLOCK_SIZES = (0, 256, 128, 64, 32)  # 0 is a whole channel
_KEPT_BYTES = 1 << 20  # of codes; a large language model has many matrices from this size on
_grids: WeakKeyDictionary[Buffer, dict[Hashable, Array | None]] = WeakKeyDictionary()


def as_rows(values: Array, form: WeightScheme, axis: int) -> Array:
    """A matrix with one row for each scale."""
    if form.block_size:
        return values.reshape(-1, form.block_size)
    return np.moveaxis(values, axis, 0).reshape(values.shape[axis], -1) if form.per_channel else values.reshape(1, -1)


def weight_params(tensor: Tensor, form: WeightScheme, axis: int, search: bool = False) -> Quantization | None:
    """None if the values are not finite. `search` clips a few weights where that makes the rest more exact."""
    if (grid := trained_grid(tensor, form, axis)) is not None:
        return as_params(grid, np.zeros(grid.size, np.int64), form, axis, tensor.shape)
    own_rows = _has_own_rows(form, axis)
    extremes, shrinks = [], []
    for _, slab in real_slabs(tensor):
        rows = as_rows(slab, form, axis)
        extremes.append(row_min_max(rows))
        if search and own_rows and np.isfinite(extremes[-1]).all():
            shrinks.append(best_shrinks(rows, scales_for(*extremes[-1], form)[0], form))
    lows, highs = zip(*extremes, strict=True)
    low, high = (np.concatenate(lows), np.concatenate(highs)) if own_rows else (np.min(lows, 0), np.max(highs, 0))
    if not (np.isfinite(low).all() and np.isfinite(high).all()):
        return None
    scale, zero_point = scales_for(low, high, form)
    return as_params(scale * np.concatenate(shrinks) if shrinks else scale, zero_point, form, axis, tensor.shape)


def _has_own_rows(form: WeightScheme, axis: int) -> bool:
    """Whether no scale is shared between slabs."""
    return bool(form.block_size or (form.per_channel and axis == 0))


def trained_grid(tensor: Tensor, form: WeightScheme, axis: int) -> Array | None:
    """The scales on which this form holds the weights as they are, if there are any. Nothing may move such weights."""
    if not form.symmetric or form.dtype not in ("int4", "int8", "int16") or not tensor.shape or not tensor.size:
        return None
    recorded = None if form.block_size else trained_scales(tensor, axis, weight_bounds(form.dtype))
    if recorded and (form.per_channel or not recorded.per_channel):
        return np.resize(recorded.scale, tensor.shape[axis] if form.per_channel else 1)
    assert tensor.data is not None
    known, key = _grids.setdefault(tensor.data, {}), (tensor.shape, form, axis)
    if key not in known:
        known[key] = None if form.dtype == "int16" else _recovered_grid(tensor, form, axis)
    return known[key]


def trained_block_size(model: Model) -> int:
    """The largest blocks in which most of its dense weights lie on an int4 grid. 0 if they need none, or none helps."""
    dense = (layers.weights_of(op) for op in model.operators() if op.kind == "FULLY_CONNECTED" and layers.is_layer(op))
    matrices = {tensor.data: tensor for tensor in dense}.values()

    def held(size: int) -> int:
        form = WeightScheme("int4", not size, True, size)
        divisible = (tensor for tensor in matrices if tensor.shape[-1] % (size or 1) == 0)
        return sum(tensor.size for tensor in divisible if trained_grid(tensor, form, 0) is not None)

    counts = {size: held(size) for size in _TRAINED_BLOCK_SIZES}
    best = max(counts, key=counts.__getitem__)
    return best if 2 * counts[best] > sum(tensor.size for tensor in matrices) else 0


def _recovered_grid(tensor: Tensor, form: WeightScheme, axis: int) -> Array | None:
    scales = []
    for _, slab in real_slabs(tensor):
        if not may_lie_on_grid(rows := as_rows(slab, form, axis), form.dtype):
            return None
        if not _has_own_rows(form, axis):
            return grid_scales(as_rows(tensor.real(), form, axis), form.dtype)
        if (found := grid_scales(rows, form.dtype)) is None:
            return None
        scales.append(found)
    return np.concatenate(scales)


def as_params(scale: Array, zero_point: Array, form: WeightScheme, axis: int, shape: tuple[int, ...]) -> Quantization:
    scale = scale.astype(np.float32)
    if not form.block_size:
        return Quantization(scale, zero_point, axis if form.per_channel else 0)
    blocks = (math.prod(shape[:-1]), -1)
    if not zero_point.any():  # as an array, they would take half as much memory as int4 codes
        zero_point = np.broadcast_to(np.int64(0), scale.shape)
    return Quantization(block_scales(scale).reshape(blocks), zero_point.reshape(blocks), 0, form.block_size)


def quantized_constant(tensor: Tensor, dtype: str, params: Quantization, is_weights: bool = True) -> Tensor:
    """Values beyond the range saturate. A large tensor is quantized as it is written."""
    bounds = weight_bounds(dtype) if is_weights else None

    def slabs() -> Iterator[Array]:
        for start, slab in real_slabs(tensor):
            scale, zero_point, axis, block_size = params.of_slab(start, slab.shape, tensor.shape)
            values = slab.reshape(-1, block_size) if block_size else np.atleast_1d(slab)
            codes = quantize(values, QuantParams(scale.reshape(-1), zero_point.reshape(-1), dtype, axis), bounds=bounds)
            yield pack_int4(codes) if dtype == "int4" else codes

    size = stored_bytes(dtype, tensor.size)
    return _stored(tensor, dtype, params, LazyBuffer(size, slabs, may_keep=size < _KEPT_BYTES), bounds)


def squant_constant(tensor: Tensor, dtype: str, params: Quantization, axis: int) -> Tensor:
    """A filter or matrix whose errors cancel in each output channel. Those lie along its first or its last `axis`."""
    bounds = weight_bounds(dtype)

    def slabs() -> Iterator[Array]:
        for start, slab in real_slabs(tensor):
            rows, (scale, zero_point, *_) = np.moveaxis(slab, axis, 0), params.of_slab(start, slab.shape, tensor.shape)
            steps = rows.reshape(len(rows), -1, rows.shape[-1]) / scale.reshape(-1, 1, 1)
            steps += zero_point.reshape(-1, 1, 1).astype(np.float32)
            codes = np.moveaxis(squant(steps, bounds).reshape(rows.shape), 0, axis)
            yield pack_int4(codes.astype(np.int8, "C")) if dtype == "int4" else codes.astype(dtype, "C")

    size = stored_bytes(dtype, tensor.size)
    return _stored(tensor, dtype, params, LazyBuffer(size, slabs, may_keep=size < _KEPT_BYTES), ("squant", axis))


def with_codes(tensor: Tensor, codes: Array, dtype: str, params: Quantization) -> Tensor:
    data = ArrayBuffer(pack_int4(np.ascontiguousarray(codes, np.int8)) if dtype == "int4" else codes.astype(dtype))
    return tensor.replace(dtype=dtype, data=data, quantization=params, recorded_range=None, origin=None)


def float16_constant(tensor: Tensor) -> Tensor:
    data = LazyBuffer(2 * tensor.size, lambda: (slab.astype(np.float16) for _, slab in real_slabs(tensor)))
    return _stored(tensor, "float16", None, data)


def _stored(
    tensor: Tensor, dtype: str, params: Quantization | None, lazy: LazyBuffer, bounds: Hashable = None
) -> Tensor:
    assert tensor.data is not None
    edit = (dtype, tensor.shape, params and params.key, bounds)
    data = tensor.data.edited(edit, lambda: lazy if lazy.nbytes > PIECE_BYTES // 32 else ArrayBuffer(lazy.read()))
    return tensor.replace(dtype=dtype, data=data, quantization=params, recorded_range=None, origin=None)


def bias_type(activations: str) -> str:
    return "int64" if activations == "int16" else "int32"


def with_room_for_bias(
    params: Quantization, bias: Array, input_scale: float, activations: str, weights: str
) -> Quantization:
    """Tiny weights give a tiny bias scale. Coarsen them until the bias leaves half of the accumulator free."""
    # Ethos-U's wide bias has 40 bits. XNNPACK sums 16 times the products of int4 weights, and so the bias too.
    limit = 2.0**38 if activations == "int16" else 2.0**26 if weights == "int4" else 2.0**30
    needed = np.abs(bias).astype(np.float64) / (input_scale * limit)
    needed = needed if params.per_channel else needed.max(initial=0)
    return params._replace(scale=np.maximum(params.scale, needed).astype(np.float32))


def quantized_bias(
    tensor: Tensor, values: Array, input_scale: float, weights: Quantization, activations: str
) -> Tensor:
    dtype, scale = bias_type(activations), weights.scale * np.float32(input_scale)
    limit = 0.999 * code_range(dtype)[1]  # float64 cannot hold the largest int64
    codes = np.clip(np.rint(values.astype(np.float64) / scale), -limit, limit)
    return with_codes(tensor, codes, dtype, Quantization(scale, np.zeros(scale.size, np.int64)))
