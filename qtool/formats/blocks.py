"""Blockwise parameters, which a file keeps in tensors of their own and a Model keeps in `Quantization`."""

from __future__ import annotations

import numpy as np

from qtool.formats.faults import Damaged
from qtool.formats.schema import BLOCKWISE
from qtool.model import Array, Graph, Quantization, Tensor, constant
from qtool.model.dtypes import stored_bytes

_SCALE_DTYPES = ("float16", "float32", "bfloat16")
_ZERO_POINT_DTYPES = ("int2", "int4", "uint4", "int8", "uint8", "int16", "int32", "int64")


def attach_block_scales(graph: Graph) -> None:
    """Moves the parameters onto their weights. Their tensors go where that shifts no other tensor's index."""
    holders: set[Tensor] = set()

    def values(weights: Tensor, index: int, block_size: int, dtypes: tuple[str, ...]) -> Array:
        holder = graph.tensors[index] if 0 <= index < len(graph.tensors) else None
        if (
            holder is None
            or holder.data is None
            or holder.dtype not in dtypes
            or min((block_size, *holder.shape, *weights.shape)) < 1
            or holder.data.nbytes < stored_bytes(holder.dtype, holder.size)
            or holder.size * block_size != weights.size
            or not weights.shape
            or weights.shape[-1] % block_size
        ):
            raise Damaged(f"the block parameters of tensor {weights.name!r} do not fit it")
        holders.add(holder)
        return holder.replace(shape=(holder.size,)).array().reshape(-1, weights.shape[-1] // block_size)

    for tensor in graph.tensors:
        if details := tensor.extras.pop(BLOCKWISE.name, None):
            size = details["block_size"]
            scale = values(tensor, details["scales"], size, _SCALE_DTYPES).astype(np.float32)
            zero_point = np.broadcast_to(np.int64(0), scale.shape)
            if details["zero_points"] >= 0:
                zero_point = values(tensor, details["zero_points"], size, _ZERO_POINT_DTYPES).astype(np.int64)
            tensor.quantization = Quantization(scale, zero_point, block_size=size)
            if graph.tensors[details["scales"]].dtype != "float16":
                tensor.extras["wide_block_scales"] = True
    if holders:
        holders.difference_update(graph.used_tensors())
        while graph.tensors and graph.tensors[-1] in holders:
            graph.tensors.pop()


def block_tensors(weights: Tensor, quantization: Quantization) -> list[Tensor]:
    """The scales, then the zero points unless all are 0."""
    shape = (*weights.shape[:-1], -1)
    dtype = "float32" if weights.extras.get("wide_block_scales") else "float16"
    tensors = [constant(f"{weights.name}_scales", quantization.scale.reshape(shape), dtype)]
    if quantization.zero_point.any():
        tensors.append(constant(f"{weights.name}_zero_points", quantization.zero_point.reshape(shape), "int32"))
    return tensors
