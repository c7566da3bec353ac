"""Builds a FlatBuffer from its end to its start, as offsets only point forwards.

A place is a distance back from the end of the tables. Weights follow the tables in the file, so their places are
negative and known before any table is built: they can be streamed afterwards, with nothing to patch.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.formats.layout import SCALARS, Layout

ALIGNMENT = 16


class _Plan(NamedTuple):
    """How to write every table that has the same fields present."""

    pack: Callable[..., bytes]
    size: int
    alignment: int
    vtable: int
    fields: list[tuple[str, int]]  # each name, and for a reference its offset in the table


class Encoder:
    """Each method adds one object and returns its place."""

    def __init__(self) -> None:
        self._chunks: list[bytes] = []
        self._size = 0
        self._plans: dict[tuple[Any, ...], _Plan] = {}
        self._shared: dict[Any, int] = {}

    def string(self, text: str) -> int:
        encoded = text.encode(errors="replace")
        return self._counted(len(encoded), encoded + b"\0")

    def blob(self, content: bytes) -> int:
        return self._counted(len(content), content, ALIGNMENT)

    def vector(self, values: Sequence[Any], element: str = "int32") -> int:
        """Never shared, because some microcontroller kernels write to shapes in place."""
        code = SCALARS[element]
        return self._counted(len(values), struct.pack(f"<{len(values)}{code}", *values), 8 if code == "q" else 4)

    def array(self, values: Any, element: str) -> int:
        """Equal arrays are stored once. Zero points, at eight bytes a channel, are nearly all equal."""
        array = np.asarray(values, element)
        key = element, array.tobytes()
        if key not in self._shared:
            self._shared[key] = self._counted(array.size, key[1], max(array.itemsize, 4))
        return self._shared[key]

    def tables(self, places: Sequence[int]) -> int:
        first = self._size + 4 * len(places)
        return self.vector([first - 4 * index - place for index, place in enumerate(places)])

    def table(self, layout: Layout, **fields: Any) -> int:
        """Fields that are not scalars are given by their places."""
        defaults = layout.defaults
        key: tuple[Any, ...] = layout, *[name for name, value in fields.items() if value != defaults[name]]
        pack, size, alignment, vtable, stored = self._plans.get(key) or self._plans.setdefault(key, self._plan(*key))
        place = self._make_room(size, alignment)
        values = [place - offset - fields[name] if offset else fields[name] for name, offset in stored]
        self._chunks.append(pack(vtable - place, *values))
        return place

    def shared_table(self, layout: Layout, **fields: Any) -> int:
        key = layout, *fields.items()
        return self._shared.get(key) or self._shared.setdefault(key, self.table(layout, **fields))

    def finish(self, root: int, identifier: bytes) -> bytes:
        """The bytes, whose length is a multiple of ALIGNMENT."""
        padding = -(self._size + 8) % ALIGNMENT
        header = struct.pack(f"<I4s{padding}x", self._size + padding + 8 - root, identifier)
        return b"".join([header, *reversed(self._chunks)])

    def _plan(self, layout: Layout, *names: str) -> _Plan:
        # Widest first, so that no field needs padding.
        fields = sorted((layout.fields[name] for name in names), key=lambda field: -struct.calcsize(field.code))
        offsets = [0] * max((field.slot + 1 for field in fields), default=0)
        codes = "<i"
        for field in fields:
            offsets[field.slot] = struct.calcsize(codes)
            codes += field.code
        packer = struct.Struct(f"{codes}{-struct.calcsize(codes) % 4}x")
        vtable = struct.pack(f"<{2 + len(offsets)}H", 4 + 2 * len(offsets), packer.size, *offsets)
        if vtable not in self._shared:
            self._shared[vtable] = self._make_room(len(vtable), 4)
            self._chunks.append(vtable)
        stored = [(field.name, 0 if field.is_scalar else offsets[field.slot]) for field in fields]
        return _Plan(packer.pack, packer.size, 8 if "q" in codes.lower() else 4, self._shared[vtable], stored)

    def _counted(self, count: int, content: bytes, alignment: int = 4) -> int:
        place = self._make_room(4 + len(content), alignment)
        self._chunks.append(count.to_bytes(4, "little") + content)
        return place

    def _make_room(self, size: int, alignment: int) -> int:
        """The place of the next object, with what follows its first four bytes aligned."""
        if padding := -(self._size + size - 4) % alignment:
            self._chunks.append(bytes(padding))
        self._size += padding + size
        return self._size
