"""What a model's TFLITE_METADATA says about its inputs."""

from __future__ import annotations

import math
import struct
from typing import NamedTuple

from qtool.data.ports import Entry

# Field numbers of the metadata schema.
_MODEL_SUBGRAPHS, _SUBGRAPH_INPUTS = 3, 2
_TENSOR_PROCESS_UNITS, _TENSOR_STATS = 4, 5
_UNIT_TYPE, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1
_MAX, _MIN = 0, 1

_MAX_ITEMS = 256


class Described(NamedTuple):
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    range: tuple[float, float] | None  # of real values


class _Table(NamedTuple):
    """The little of FlatBuffers that is needed here: importing that library takes longer than reading the samples."""

    blob: bytes
    position: int  # 0 for an absent table, all of whose fields are absent

    def _read(self, code: str, position: int) -> int:
        return int(struct.unpack_from("<" + code, self.blob, position)[0])

    def _follow(self, position: int) -> int:
        return position and position + self._read("I", position)

    def _field(self, number: int) -> int:
        vtable, slot = self.position - self._read("i", self.position), 4 + 2 * number
        offset = self._read("H", vtable + slot) if self.position and slot < self._read("H", vtable) else 0
        return offset and self.position + offset

    def _items(self, number: int) -> range:
        """The positions of a vector's four-byte items."""
        start = self._follow(self._field(number))
        return range(start + 4, start + 4 + 4 * min(start and self._read("I", start), _MAX_ITEMS), 4)

    def byte(self, number: int) -> int:
        return (position := self._field(number)) and self._read("B", position)

    def table(self, number: int) -> _Table:
        return _Table(self.blob, self._follow(self._field(number)))

    def tables(self, number: int) -> list[_Table]:
        return [_Table(self.blob, self._follow(position)) for position in self._items(number)]

    def floats(self, number: int) -> tuple[float, ...]:
        values = tuple(struct.unpack_from("<f", self.blob, position)[0] for position in self._items(number))
        return values if all(map(math.isfinite, values)) else ()


def described_inputs(entry: Entry) -> dict[int, Described]:
    """By input position. Metadata is advisory, so what is missing or damaged describes nothing."""
    try:
        blob = entry.model.metadata["TFLITE_METADATA"]
        root = _Table(blob, struct.unpack_from("<I", blob)[0])
        inputs = root.tables(_MODEL_SUBGRAPHS)[entry.graph_index].tables(_SUBGRAPH_INPUTS)
        return {
            position: _describe(table, port.is_quantized)
            for position, (table, port) in enumerate(zip(inputs, entry.ports, strict=True))
        }
    except (struct.error, LookupError, ValueError):
        return {}


def _describe(tensor: _Table, quantized: bool) -> Described:
    for unit in tensor.tables(_TENSOR_PROCESS_UNITS):
        if unit.byte(_UNIT_TYPE) == _NORMALIZATION:
            mean, std = unit.table(_UNIT_OPTIONS).floats(_MEAN), unit.table(_UNIT_OPTIONS).floats(_STD)
            if mean and std and min(std) > 0:
                return Described(mean, std, (-max(mean) / min(std), (255 - min(mean)) / min(std)))
    low, high = tensor.table(_TENSOR_STATS).floats(_MIN), tensor.table(_TENSOR_STATS).floats(_MAX)
    # A quantized input's statistics are codes.
    return Described(None, None, (min(low), max(high)) if low and high and not quantized else None)
