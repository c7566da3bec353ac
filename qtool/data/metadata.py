"""What a model's TFLITE_METADATA says about its inputs."""

from __future__ import annotations

import math
import struct
from functools import partial
from typing import Any, NamedTuple

from qtool.data.ports import Entry

# The slots of the fields that are needed. No package that qtool depends on has bindings for the metadata's schema.
_MODEL_SUBGRAPHS = 3
_SUBGRAPH_INPUTS = 2
_TENSOR_PROCESS_UNITS, _TENSOR_STATS = 4, 5
_UNIT_OPTIONS_TYPE, _UNIT_OPTIONS = 0, 1
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1
_STATS_MAX, _STATS_MIN = 0, 1

_NORMALIZATION_TYPE = 1
# In all the lists together. Offsets may all point at one long list, so that a few bytes stand for a great many.
_MAX_ITEMS = 100_000


class Described(NamedTuple):
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    range: tuple[float, float] | None  # of real values


def described_inputs(entry: Entry) -> dict[int, Described]:
    """By input position. Metadata is advisory, so what is missing or damaged describes nothing."""
    if "TFLITE_METADATA" not in entry.model.metadata:
        return {}
    try:
        file = _Reader(entry.model.metadata["TFLITE_METADATA"])
        subgraph = file.tables(file.root(), _MODEL_SUBGRAPHS)[entry.graph_index]
        inputs = zip(file.tables(subgraph, _SUBGRAPH_INPUTS), entry.ports, strict=True)
        return {position: _describe(file, tensor, port.is_quantized) for position, (tensor, port) in enumerate(inputs)}
    except (struct.error, LookupError, TypeError, ValueError):  # the library raises TypeError for a wild offset
        return {}


def _describe(file: _Reader, tensor: Any, quantized: bool) -> Described:
    for unit in file.tables(tensor, _TENSOR_PROCESS_UNITS):
        if file.byte(unit, _UNIT_OPTIONS_TYPE) == _NORMALIZATION_TYPE and (options := file.table(unit, _UNIT_OPTIONS)):
            mean, std = file.floats(options, _NORMALIZATION_MEAN), file.floats(options, _NORMALIZATION_STD)
            if mean and std and min(std) > 0:
                return Described(mean, std, (-max(mean) / min(std), (255 - min(mean)) / min(std)))
    # A quantized input's statistics are codes.
    if not quantized and (stats := file.table(tensor, _TENSOR_STATS)):
        low, high = file.floats(stats, _STATS_MIN), file.floats(stats, _STATS_MAX)
        if low and high:
            return Described(None, None, (min(low), max(high)))
    return Described(None, None, None)


class _Reader:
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

    def floats(self, parent: Any, slot: int) -> tuple[float, ...]:
        """Empty where they are absent or not finite."""
        values = tuple(parent.Get(self._types.Float32Flags, position) for position in self._items(parent, slot))
        return values if all(map(math.isfinite, values)) else ()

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
