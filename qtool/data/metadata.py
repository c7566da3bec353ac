"""What a model's TFLITE_METADATA says about its inputs."""

from __future__ import annotations

import math
import struct
from typing import Any, NamedTuple

from qtool.data.ports import Entry

# Field numbers of the metadata schema.
_MODEL_SUBGRAPHS, _SUBGRAPH_INPUTS = 3, 2
_TENSOR_PROCESS_UNITS, _TENSOR_STATS = 4, 5
_UNIT_TYPE, _UNIT_OPTIONS, _NORMALIZATION = 0, 1, 1
_MEAN, _STD = 0, 1
_MAX, _MIN = 0, 1


class Described(NamedTuple):
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    range: tuple[float, float] | None  # of real values


def described_inputs(entry: Entry) -> dict[int, Described]:
    """By input position. Metadata is advisory, so what is damaged counts as absent."""
    blob = entry.model.metadata.get("TFLITE_METADATA")
    if not blob:
        return {}
    from flatbuffers.table import Table

    try:
        root = Table(blob, struct.unpack_from("<I", blob)[0])
        inputs = _tables(_tables(root, _MODEL_SUBGRAPHS)[entry.graph_index], _SUBGRAPH_INPUTS)
        return {
            position: _describe(table, port.is_quantized)
            for position, (table, port) in enumerate(zip(inputs, entry.ports, strict=True))
        }
    except (struct.error, IndexError, TypeError, ValueError):
        return {}


def _describe(tensor: Any, quantized: bool) -> Described:
    for unit in _tables(tensor, _TENSOR_PROCESS_UNITS):
        if (kind := _field(unit, _UNIT_TYPE)) and unit.Bytes[unit.Pos + kind] == _NORMALIZATION:
            options = _table(unit, _UNIT_OPTIONS)
            mean, std = _floats(options, _MEAN), _floats(options, _STD)
            if mean and std and min(std) > 0:
                return Described(mean, std, (-max(mean) / min(std), (255 - min(mean)) / min(std)))
    stats = _table(tensor, _TENSOR_STATS)
    low, high = _floats(stats, _MIN), _floats(stats, _MAX)
    # A quantized input's statistics are codes.
    return Described(None, None, (min(low), max(high)) if low and high and not quantized else None)


def _field(table: Any, number: int) -> int:
    return table.Offset(4 + 2 * number) if table else 0


def _table(table: Any, number: int) -> Any:
    offset = _field(table, number)
    return type(table)(table.Bytes, table.Indirect(table.Pos + offset)) if offset else None


def _tables(table: Any, number: int) -> list[Any]:
    if not (offset := _field(table, number)):
        return []
    start = table.Vector(offset)
    return [type(table)(table.Bytes, table.Indirect(start + 4 * i)) for i in range(table.VectorLen(offset))]


def _floats(table: Any, number: int) -> tuple[float, ...]:
    if not (offset := _field(table, number)):
        return ()
    values = struct.unpack_from(f"<{table.VectorLen(offset)}f", table.Bytes, table.Vector(offset))
    return values if all(map(math.isfinite, values)) else ()
