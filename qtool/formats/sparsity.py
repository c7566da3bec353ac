"""Where the packed values of a sparse tensor belong."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from qtool.formats.faults import Damaged
from qtool.model import Array, Tensor
from qtool.model.dtypes import BITS

_DENSE, _COMPRESSED = 0, 1


def dense_positions(tensor: Tensor) -> Array:
    """The index of each packed value in the flattened dense tensor.

    The values are the leaves of a tree with one level for each axis and block axis, in the order of traversal.
    A dense level has every child; a compressed one lists each parent's children, as a CSR matrix does.
    """
    assert tensor.sparsity is not None
    levels = tensor.sparsity["dim_metadata"]
    _require(tensor, tensor.data is not None and tensor.dtype in BITS)
    capacity = tensor.data.nbytes * 8 // BITS[tensor.dtype] if tensor.data else 0
    # No level of a sound tree is wider than this, however large the sizes that it declares.
    widest = max([capacity, *(len(level["array_segments"]) for level in levels if _has_lists(level))])
    positions: Array = np.zeros(1, np.int64)
    for level, (size, stride) in zip(levels, _axes(tensor, tensor.sparsity), strict=True):
        if level["format"] == _DENSE:
            _require(tensor, level["dense_size"] == size and max(positions.size, 1) * size <= widest)
            positions = (positions[:, None] + np.arange(size) * stride).reshape(-1)
        else:
            _require(tensor, level["format"] == _COMPRESSED and _has_lists(level))
            segments, indices = level["array_segments"].astype(np.int64), level["array_indices"].astype(np.int64)
            counts = np.diff(segments)
            _require(tensor, segments.size == positions.size + 1 and segments[0] == 0 and segments[-1] == indices.size)
            _require(tensor, bool((counts >= 0).all() and ((indices >= 0) & (indices < size)).all()))
            positions = np.repeat(positions, counts) + indices * stride
    _require(tensor, positions.size <= capacity)
    return positions


def _axes(tensor: Tensor, sparsity: dict[str, Any]) -> list[tuple[int, int]]:
    """The size of each level, and its stride in the dense tensor."""
    order, blocked, levels = sparsity["traversal_order"], sparsity["block_map"], sparsity["dim_metadata"]
    rank = len(tensor.shape)
    _require(tensor, sorted(order) == list(range(rank + len(blocked))) and len(levels) == len(order))
    axes = [(size, math.prod(tensor.shape[axis + 1 :])) for axis, size in enumerate(tensor.shape)]
    for block_axis, axis in enumerate(blocked, rank):
        block = levels[order.index(block_axis)]["dense_size"]
        _require(tensor, 0 <= axis < rank and block > 0 and axes[axis][0] % block == 0)
        size, stride = axes[axis]
        axes[axis] = size // block, stride * block
        axes.append((block, stride))
    return [axes[axis] for axis in order]


def _has_lists(level: dict[str, Any]) -> bool:
    return level.get("array_segments") is not None and level.get("array_indices") is not None


def _require(tensor: Tensor, condition: bool) -> None:
    if not condition:
        raise Damaged(f"the sparse layout of tensor {tensor.name!r} does not fit its shape and values")
