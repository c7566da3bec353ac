"""Reads FlatBuffers tables out of a mapped file, trusting no offset or length in it."""

from __future__ import annotations

import mmap
import struct
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from qtool.formats.faults import Damaged, Unsupported
from qtool.formats.layout import SCALARS, Field, Layout
from qtool.formats.limits import MAX_DECODED_BYTES, MAX_LIST_ITEMS
from qtool.model import Array, MappedBuffer

Fields = dict[str, Any]

_INT32 = struct.Struct("<i").unpack_from
_UINT32 = struct.Struct("<I").unpack_from
# What a table or a tuple's item costs in memory once decoded, roughly.
_TABLE_BYTES, _ITEM_BYTES = 256, 16


class _Plan(NamedTuple):
    """How to read every table that shares one vtable."""

    unpack: Callable[[mmap.mmap, int], tuple[Any, ...]]
    names: list[str]
    references: list[tuple[str, int, Callable[[int], Any]]]


class Decoder:
    """Reading past the end of the file raises struct.error."""

    def __init__(self, mapping: mmap.mmap) -> None:
        self.unknown_fields: list[str] = []  # in the file, but newer than the layouts
        self.end = 0  # of the last string or data read so far
        self._mapping, self._size = mapping, len(mapping)
        self._plans: dict[tuple[Layout, int], _Plan] = {}
        # Offsets may all point at one long vector, so that a small file stands for a huge model.
        self._allowance = MAX_DECODED_BYTES

    def close(self) -> None:
        """The plans refer back to the decoder, which would keep the file mapped until the next garbage collection."""
        self._plans.clear()

    def root(self, layout: Layout) -> Fields:
        return self.table(layout, _UINT32(self._mapping, 0)[0])

    def table(self, layout: Layout, position: int) -> Fields:
        """Every field, defaults included. Tables within it are given by their positions."""
        key = layout, position - _INT32(self._mapping, position)[0]
        unpack, names, references = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key))
        fields = layout.defaults.copy()
        fields.update(zip(names, unpack(self._mapping, position), strict=False))
        for name, offset, read in references:
            fields[name] = read(position + offset + fields[name])
        return fields

    def tables(self, layout: Layout, positions: list[int] | None) -> list[Fields]:
        return [self.table(layout, position) for position in positions or ()]

    def span(self, start: int, size: int) -> MappedBuffer:
        self._require(start + size)
        return MappedBuffer(self._mapping, start, size)

    def copy(self, data: MappedBuffer | None) -> bytes:
        if data is None:
            return b""
        self._spend(data.nbytes)
        return data.read().tobytes()

    def _plan(self, layout: Layout, vtable: int) -> _Plan:
        if vtable < 0:
            raise Damaged(f"a {layout.name} table points before the start of the file")
        (size,) = struct.unpack_from("<H", self._mapping, vtable)
        if size < 4 or size % 2:
            raise Damaged(f"a {layout.name} table has a header of {size} bytes")
        self._spend(size * _ITEM_BYTES)
        offsets = struct.unpack_from(f"<{size // 2 - 2}H", self._mapping, vtable + 4)
        if any(offsets[layout.slots :]):
            self.unknown_fields.append(f"a field of {layout.name}")
        stored = [field for field in layout.fields.values() if field.slot < len(offsets) and offsets[field.slot]]
        stored.sort(key=lambda field: offsets[field.slot])
        codes, end = "<4x", 4
        for field in stored:
            if offsets[field.slot] < end:
                raise Damaged(f"the fields of a {layout.name} table overlap")
            codes += f"{offsets[field.slot] - end}x{field.code}"
            end = struct.calcsize(codes)
        references = [(f.name, offsets[f.slot], self._reader(f)) for f in stored if not f.is_scalar]
        return _Plan(struct.Struct(codes).unpack_from, [field.name for field in stored], references)

    def _reader(self, field: Field) -> Callable[[int], Any]:
        readers: dict[str, Callable[[int], Any]] = {
            "table": int,
            "[table]": self._positions,
            "string": self._string,
            "bytes": self._bytes,
            "data": self._data,
        }
        if field.type in readers:
            return readers[field.type]
        if field.type.startswith("<"):
            return partial(self._array, np.dtype(field.element))
        return partial(self._tuple, SCALARS[field.element])

    def _tuple(self, code: str, position: int) -> tuple[Any, ...]:
        (count,) = _UINT32(self._mapping, position)
        if count > MAX_LIST_ITEMS:
            self._require(position + count)
            raise Unsupported.beyond(f"a list of {count:,} items", MAX_LIST_ITEMS)
        self._spend(count * _ITEM_BYTES)
        return struct.unpack_from(f"<{count}{code}", self._mapping, position + 4)

    def _positions(self, position: int) -> list[int]:
        offsets = self._tuple("I", position)
        self._spend(len(offsets) * _TABLE_BYTES)
        return [position + 4 * index + offset for index, offset in enumerate(offsets, 1)]

    def _bytes(self, position: int, item_size: int = 1) -> bytes:
        size = _UINT32(self._mapping, position)[0] * item_size
        self._require(position + 4 + size)
        self._spend(size)
        return self._mapping[position + 4 : position + 4 + size]

    def _string(self, position: int) -> str:
        return self._bytes(position).decode(errors="replace")

    def _array(self, dtype: np.dtype[Any], position: int) -> Array:
        return np.frombuffer(self._bytes(position, dtype.itemsize), dtype)

    def _data(self, position: int) -> MappedBuffer:
        return self.span(position + 4, _UINT32(self._mapping, position)[0])

    def _require(self, end: int) -> None:
        if end > self.end:
            if end > self._size:
                raise struct.error("past the end of the file")
            self.end = end

    def _spend(self, size: int) -> None:
        self._allowance -= size
        if self._allowance < 0:
            raise Unsupported.beyond("more bytes of names, shapes and other structure", MAX_DECODED_BYTES)
