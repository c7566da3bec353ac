"""Brings TFLITE_METADATA up to date with a model's inputs and outputs.

The old bytes stay whole at the end of the new ones. Only the tables on the way to a change are written anew, and they
point into the old bytes for all else, so nothing is lost that qtool does not know of.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qtool.formats import metadata
from qtool.model import Graph, Model, Tensor
from qtool.model.dtypes import code_range

_MODEL_FIELDS, _SUBGRAPH_FIELDS, _TENSOR_FIELDS = 8, 10, 7
_IDENTIFIER = b"M001"


def updated_metadata(original: Model, model: Model) -> bytes | None:
    """The original's metadata, for the ports of `model`. None if it is damaged, or never fitted the original."""
    content = original.metadata[metadata.KEY]
    if _ports(original) == _ports(model):
        return content
    try:
        return _Writer(content).rewrite(original.graphs[0], model.graphs[0])
    except metadata.DAMAGE:
        return None


def _ports(model: Model) -> list[tuple[str, str]]:
    return [(tensor.name, tensor.dtype) for tensor in model.graphs[0].inputs + model.graphs[0].outputs]


class _Writer:
    def __init__(self, content: bytes) -> None:
        import flatbuffers

        self._file, self._size = metadata.Reader(content), len(content)
        self._builder = flatbuffers.Builder(2 * len(content))
        self._builder.Prep(8, len(content))  # the old bytes keep their alignment
        self._start = self._builder.CreateByteVector(content) - 4

    def rewrite(self, before: Graph, after: Graph) -> bytes:
        root = self._file.root()
        subgraph, *others = self._file.tables(root, metadata.MODEL_SUBGRAPHS)
        fields = self._fields(subgraph, _SUBGRAPH_FIELDS)
        for slot, old, new in (
            (metadata.SUBGRAPH_INPUTS, before.inputs, after.inputs),
            (metadata.SUBGRAPH_OUTPUTS, before.outputs, after.outputs),
        ):
            if tables := self._file.tables(subgraph, slot):
                described = list(zip(old, tables, strict=True))
                if [port.name for port in old] != [port.name for port in new]:  # after --cut-at
                    by_name = {port.name: (port, table) for port, table in described}
                    described = [by_name.get(port.name, (port, None)) for port in new]
                    fields.pop(metadata.SUBGRAPH_OUTPUT_GROUPS, None)
                fields[slot] = self._vector(
                    [self._tensor(port, *was) for port, was in zip(new, described, strict=True)]
                )
        subgraphs = self._vector([self._table(fields), *(self._old(other.Pos) for other in others)])
        top = self._table(self._fields(root, _MODEL_FIELDS) | {metadata.MODEL_SUBGRAPHS: subgraphs})
        self._builder.Finish(top, _IDENTIFIER)
        return bytes(self._builder.Output())

    def _tensor(self, port: Tensor, original: Tensor, table: Any) -> int:
        """An integer port's statistics are its codes. Mean and std still lead from pixels to real values."""
        if table is None:
            fields = {metadata.TENSOR_NAME: self._builder.CreateString(port.name)}
        else:
            fields = self._fields(table, _TENSOR_FIELDS)
        if port.quantization and (table is None or port.dtype != original.dtype):
            low, high = (self._builder.CreateNumpyVector(np.array([end], "<f4")) for end in code_range(port.dtype))
            fields[metadata.TENSOR_STATS] = self._table({metadata.STATS_MAX: high, metadata.STATS_MIN: low})
        return self._table(fields)

    def _old(self, position: int) -> int:
        """The builder counts from the end."""
        if not 0 <= position < self._size:
            raise ValueError("the metadata points beyond its end")
        return int(self._start - position)

    def _fields(self, table: Any, slots: int) -> dict[int, int]:
        return {slot: self._old(position) for slot, position in self._file.references(table, slots).items()}

    def _table(self, fields: Mapping[int, int]) -> int:
        self._builder.StartObject(max(fields, default=-1) + 1)
        for slot, offset in fields.items():
            self._builder.PrependUOffsetTRelativeSlot(slot, offset, 0)
        return int(self._builder.EndObject())

    def _vector(self, tables: Sequence[int]) -> int:
        self._builder.StartVector(4, len(tables), 4)
        for offset in reversed(tables):
            self._builder.PrependUOffsetTRelative(offset)
        return int(self._builder.EndVector())
