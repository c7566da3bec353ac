"""Reads a model's TFLITE_METADATA. No package that qtool depends on has bindings for its schema."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import Any

KEY = "TFLITE_METADATA"
DAMAGE = (struct.error, LookupError, TypeError, ValueError)  # the library raises TypeError for a wild offset

# The slots of fields.
MODEL_SUBGRAPHS = 3
SUBGRAPH_INPUTS, SUBGRAPH_OUTPUTS, SUBGRAPH_OUTPUT_GROUPS = 2, 3, 8
TENSOR_NAME, TENSOR_STATS = 0, 5
STATS_MAX, STATS_MIN = 0, 1

# In all the lists together. Offsets may all point at one long list, so that a few bytes stand for a great many.
_MAX_ITEMS = 100_000


class Reader:
    """Reads fields by slot from the tables of the `flatbuffers` library."""

    def __init__(self, content: bytes) -> None:
        from flatbuffers import number_types, table

        self._types, self._table_at = number_types, partial(table.Table, content)
        self._allowance = _MAX_ITEMS

    def root(self) -> Any:
        return self._follow(self._table_at(0), 0)

    def table(self, parent: Any, slot: int) -> Any:
        """None where it is absent."""
        offset = _offset(parent, slot)
        return self._follow(parent, parent.Pos + offset) if offset else None

    def tables(self, parent: Any, slot: int) -> list[Any]:
        return [self._follow(parent, position) for position in self._items(parent, slot)]

    def byte(self, parent: Any, slot: int) -> int:
        offset = _offset(parent, slot)
        return int(parent.Get(self._types.Uint8Flags, parent.Pos + offset)) if offset else 0

    def uint32(self, parent: Any, slot: int) -> int:
        offset = _offset(parent, slot)
        return int(parent.Get(self._types.Uint32Flags, parent.Pos + offset)) if offset else 0

    def floats(self, parent: Any, slot: int) -> tuple[float, ...]:
        """Empty where they are absent or not finite."""
        values = tuple(parent.Get(self._types.Float32Flags, position) for position in self._items(parent, slot))
        return values if all(map(math.isfinite, values)) else ()

    def references(self, table: Any, slots: int) -> dict[int, int]:
        """Where each field points, by slot, in a table whose first so many fields are strings, lists or tables."""
        vtable = table.Pos - table.Get(self._types.SOffsetTFlags, table.Pos)
        present = [
            slot for slot in range(table.Get(self._types.VOffsetTFlags, vtable) // 2 - 2) if _offset(table, slot)
        ]
        if max(present, default=0) >= slots:
            raise ValueError("the metadata has fields of a later schema")
        return {slot: table.Indirect(table.Pos + _offset(table, slot)) for slot in present}

    def _follow(self, parent: Any, position: int) -> Any:
        return self._table_at(parent.Indirect(position))

    def _items(self, parent: Any, slot: int) -> range:
        """The positions in a list of offsets or floats, which both take four bytes."""
        if not (offset := _offset(parent, slot)):
            return range(0)
        start, count = parent.Vector(offset), parent.VectorLen(offset)
        self._allowance -= count
        if self._allowance < 0:
            raise ValueError("the metadata's lists are too long")
        return range(start, start + 4 * count, 4)


def _offset(table: Any, slot: int) -> int:
    """Where a field is within its table, or 0. A vtable has two sizes, and then two bytes for each slot."""
    return int(table.Offset(4 + 2 * slot))
