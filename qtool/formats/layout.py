"""Describes a FlatBuffers table, for the decoder and the encoder to follow.

The bindings take longer to import, and to walk, than a small model takes to quantize.
So a script copies what they know into `generated_schema.py`, and layouts are built from that.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

# The struct code of each type that a table holds in place. Any other type is an offset to its value:
# "string", "bytes", "data" (bytes left in the file), "table", "[table]", "[T]" (a tuple) or "<T>" (an array).
SCALARS = {
    "bool": "?",
    "int8": "b",
    "uint8": "B",
    "uint16": "H",
    "int32": "i",
    "uint32": "I",
    "int64": "q",
    "uint64": "Q",
    "float32": "f",
    "activation": "b",
    "dtype": "b",
    "padding": "b",
    "subgraph": "i",
}


class Field(NamedTuple):
    name: str
    type: str
    slot: int

    @property
    def is_scalar(self) -> bool:
        return self.type in SCALARS

    @property
    def code(self) -> str:
        """The struct code of what stands in the table."""
        return SCALARS.get(self.type, "I")

    @property
    def element(self) -> str:
        return self.type.strip("[]<>")


class Layout:
    """Built from each slot's `name:type=default`, or `-` for a deprecated one, which is not read.

    `read_as` gives another type to the fields that it lists as `name:type`.
    """

    def __init__(self, name: str, slots: Mapping[int, str], read_as: Mapping[str, str] | None = None) -> None:
        self.name, self.slots = name, len(slots)
        self.fields: dict[str, Field] = {}
        self.defaults: dict[str, Any] = {}  # None for what is not a scalar
        for slot, text in slots.items():
            if text != "-":
                declaration, _, default = text.partition("=")
                key, type_name = declaration.split(":")
                field = self.fields[key] = Field(key, (read_as or {}).get(declaration, type_name), slot)
                convert = {"bool": bool, "float32": float}.get(type_name, int)
                self.defaults[key] = convert(int(default or 0)) if field.is_scalar else None
