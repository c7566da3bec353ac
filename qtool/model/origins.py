"""The metadata entry that maps a quantized model's tensors back to those of the float model.

It is zlib-compressed JSON: {"version": 1, "graphs": [[entry, ...], ...]}, with one entry for each tensor.
An entry is null, [graph, tensor], or [graph, tensor, factors], where factors are hexadecimal little-endian float16.
"""

from __future__ import annotations

import json
import zlib
from typing import Any

import numpy as np

from qtool.model.graph import Model
from qtool.model.tensor import Origin, Tensor

METADATA_KEY = "qtool.origins"
VERSION = 1
_MAX_EXPANDED_BYTES = 1 << 28


def mark_origins(model: Model) -> None:
    """Makes each tensor its own origin, ahead of any transform."""
    for graph_index, graph in enumerate(model.graphs):
        for index, tensor in enumerate(graph.tensors):
            tensor.origin = Origin(graph_index, index)


def store_origins(model: Model) -> None:
    def entry(tensor: Tensor) -> list[Any] | None:
        if tensor.origin is None or tensor.is_constant:
            return None
        graph, index, factors = tensor.origin
        return [graph, index] if factors is None else [graph, index, factors.astype("<f2").tobytes().hex()]

    document = {"version": VERSION, "graphs": [list(map(entry, graph.tensors)) for graph in model.graphs]}
    model.metadata[METADATA_KEY] = zlib.compress(json.dumps(document, separators=(",", ":")).encode())


def stored_origins(model: Model) -> dict[Tensor, Origin] | None:
    """None if the model has no such entry, or one that another tool's edits have made stale."""

    def origin(graph: int, index: int, factors: str = "") -> Origin:
        values = np.frombuffer(bytes.fromhex(factors), "<f2").astype(np.float32) if factors else None
        return Origin(int(graph), int(index), values)

    try:
        document = json.loads(zlib.decompressobj().decompress(model.metadata[METADATA_KEY], _MAX_EXPANDED_BYTES))
        if document["version"] != VERSION:
            return None
        return {
            tensor: origin(*entry)
            for graph, entries in zip(model.graphs, document["graphs"], strict=True)
            for tensor, entry in zip(graph.tensors, entries, strict=True)
            if entry
        }
    except (KeyError, TypeError, ValueError, zlib.error):
        return None
