"""Tensors and their quantization parameters."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from qtool.model.buffers import PIECE_BYTES, ArrayBuffer, Buffer
from qtool.model.dtypes import decode, stored_bytes

Array = NDArray[Any]


class Quantization(NamedTuple):
    """real = scale * (code - zero_point).

    Both arrays have one entry, or one for each index of `axis`. With a `block_size` they are shaped
    [rows, columns / block_size] instead; the file keeps those in tensors of their own, which only `formats` sees.
    """

    scale: NDArray[np.float32]
    zero_point: NDArray[np.int64]
    axis: int = 0
    block_size: int = 0

    @classmethod
    def per_tensor(cls, scale: float, zero_point: int = 0) -> Quantization:
        return cls(np.array([scale], np.float32), np.array([zero_point], np.int64))

    @property
    def per_channel(self) -> bool:
        return self.scale.size > 1 and not self.block_size

    @property
    def key(self) -> tuple[bytes, bytes, int, int]:
        """Equal for equal parameters, and hashable."""
        zero_points = self.zero_point.tobytes() if self.zero_point.any() else b""  # twice the size of the scales
        return self.scale.tobytes(), zero_points, self.axis, self.block_size

    def equals(self, other: Quantization | None) -> bool:
        if other is None:
            return False
        return np.array_equal(self.scale, other.scale) and np.array_equal(self.zero_point, other.zero_point)

    def of_slab(self, start: int, slab: tuple[int, ...], whole: tuple[int, ...]) -> Quantization:
        """The parameters of a run along axis 0, given its first index, its shape and the tensor's."""
        if slab == whole or self.scale.size == 1 or (self.axis and not self.block_size):
            return self
        entries = len(self.scale) // whole[0]
        rows = slice(start * entries, (start + slab[0]) * entries)
        return self._replace(scale=self.scale[rows], zero_point=self.zero_point[rows])

    def spread(self, shape: tuple[int, ...]) -> tuple[Array, Array]:
        """Scale and zero point as float32, shaped to broadcast against a tensor."""

        def shaped(values: Array) -> Array:
            values = values.astype(np.float32)
            if values.size == 1:
                return values.reshape(())
            if self.block_size:
                return np.repeat(values, self.block_size, axis=-1).reshape(shape)
            return values.reshape([-1 if axis == self.axis else 1 for axis in range(len(shape))])

        return shaped(self.scale), shaped(self.zero_point)

    def dequantize(self, codes: Array) -> Array:
        scale, zero_point = self.spread(codes.shape)
        return np.asarray((codes.astype(np.float32) - zero_point) * scale)


class Origin(NamedTuple):
    """The tensor of the user's file that a tensor stands for: this one = that one * factors, along the last axis."""

    graph: int
    tensor: int
    factors: NDArray[np.float32] | None = None


@dataclass(eq=False, repr=False)
class Tensor:
    """Equal only to itself, so it can be a key. A constant has `data`."""

    name: str
    shape: tuple[int, ...]
    dtype: str = "float32"
    data: Buffer | None = None  # None for an activation
    quantization: Quantization | None = None  # None unless there is a scale
    shape_signature: tuple[int, ...] | None = None  # -1 marks a dynamic axis
    is_variable: bool = False
    has_rank: bool = False
    recorded_range: tuple[Array, Array] | None = None  # the min and max stored in the file
    sparsity: dict[str, Any] | None = None  # if set, `data` holds the packed values only
    extras: dict[str, Any] = field(default_factory=dict)  # what only `formats` understands
    origin: Origin | None = None
    sample_shape: tuple[int, ...] | None = None  # with the open axes as some data has them; it is never saved

    def __repr__(self) -> str:
        return f"Tensor({self.name!r}, {self.dtype}{list(self.shape)})"

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def declared_shape(self) -> tuple[int, ...]:
        """The shape, with -1 for each dynamic axis."""
        return self.shape_signature or self.shape

    @property
    def is_constant(self) -> bool:
        return self.data is not None

    def replace(self, **changes: Any) -> Tensor:
        """A new tensor that differs in the given fields."""
        return Tensor(**vars(self) | changes)

    def as_sampled(self) -> Tensor:
        """With its `sample_shape`, unless that was noted for a tensor of another form that this one replaced."""
        sampled, declared = self.sample_shape, self.declared_shape
        if sampled is None or len(sampled) != len(declared):
            return self
        return self.replace(shape=tuple(known if known >= 0 else n for known, n in zip(declared, sampled, strict=True)))

    def array(self) -> Array:
        """A dense constant's stored values, not to be written to."""
        assert self.data is not None
        return decode(self.data.read(), self.dtype, self.size).reshape(self.shape)

    def real(self) -> Array:
        """A dense constant's values as float32, dequantized if need be."""
        stored = self.array()
        return self.quantization.dequantize(stored) if self.quantization else stored.astype(np.float32, copy=False)

    def slabs(self) -> Iterator[tuple[int, Array]]:
        """The stored values in runs along axis 0, each with its first index, in flat memory."""
        assert self.data is not None
        if not self.shape or self.data.nbytes <= PIECE_BYTES:
            yield 0, self.array()
            return
        row = self.size // self.shape[0]
        rows = max(PIECE_BYTES // stored_bytes(self.dtype, 4 * row), 1) * 4  # four rows fill whole bytes in any type
        pieces = self.data.pieces(stored_bytes(self.dtype, rows * row))
        for index, piece in enumerate(pieces):
            if (count := min(rows, self.shape[0] - index * rows)) > 0:
                yield index * rows, decode(piece, self.dtype, count * row).reshape(count, *self.shape[1:])


def constant(name: str, values: Any, dtype: str = "float32") -> Tensor:
    array = np.asarray(values, dtype)
    return Tensor(name, array.shape, dtype, ArrayBuffer(array), has_rank=True)
