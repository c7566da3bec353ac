"""Which inputs of a text encoder take the tokens, the mask, their types and their positions."""

from __future__ import annotations

import re
from collections.abc import Sequence

import numpy as np

from qtool.model import Array, Graph, Model, Tensor

IDS, MASK, TYPES, POSITIONS = "ids", "mask", "types", "positions"

# The first that fits wins, since token_type_ids and position_ids are ids too.
_NAMES = ((MASK, "mask"), (TYPES, "type|segment"), (POSITIONS, "position"), (IDS, "ids|token|word"))
_MOST_TYPES = 16  # BERT's default; models use one or two


def takes_sentences(model: Model) -> bool:
    """Whether it reads a whole text in one call. A decoder hands its caches on to the next."""
    graphs = model.entry_graphs()
    outputs = {tensor.shape for graph in graphs for tensor in graph.outputs}
    inputs = [tensor for graph in graphs for tensor in graph.inputs]
    has_caches = any(len(tensor.shape) > 2 and tensor.shape in outputs for tensor in inputs)
    return not has_caches and any(_is_token_row(tensor) and not tensor.quantization for tensor in inputs)


def _is_token_row(tensor: Tensor) -> bool:
    shape = tensor.declared_shape
    return tensor.dtype in ("int32", "int64") and len(shape) in (1, 2) and shape[-1] != 1


def role_of(graph: Graph, tensor: Tensor, names: Sequence[str]) -> str | None:
    """By its name or, since PyTorch's exports only number their inputs, by the table that it looks up."""
    if len(tensor.shape) not in (1, 2):
        return None
    for name in names:
        if role := next((role for role, pattern in _NAMES if re.search(pattern, name, re.IGNORECASE)), None):
            return role
    if not (rows := table_rows(graph, tensor)):
        return MASK
    if rows == max(table_rows(graph, other) for other in graph.inputs):
        return IDS
    return TYPES if rows <= _MOST_TYPES else POSITIONS


def is_for_each_token(graph: Graph, tensor: Tensor) -> bool:
    texts = (port for port in graph.inputs if port.declared_shape[-1:] != (1,) and table_rows(graph, port))
    return len(tensor.shape) == 3 and any(port.shape == tensor.shape[:2] for port in texts)


def real_tokens(ids: Array, mask: Array) -> Array | None:
    """Which positions hold a text, if the rest is padding: one run of one id, where the mask is 0."""
    if ids.shape != mask.shape or ids.ndim != 2 or not np.isin(mask, (0, 1)).all() or not mask.any():
        return None
    is_padding = len(np.unique(ids[mask == 0])) == 1 and (np.count_nonzero(np.diff(mask), axis=1) <= 1).all()
    return mask == 1 if is_padding else None


def table_rows(graph: Graph, tensor: Tensor) -> int:
    """Of the largest table of embeddings that this input indexes, or 0."""
    indices, rows = {tensor}, 0
    varying = set(graph.inputs)
    for op in graph.operators:
        operands = [each for each in op.inputs if each]
        if op.kind.startswith(("GATHER", "EMBEDDING_LOOKUP")) and indices.intersection(operands):
            tables = (each for each in operands if each not in varying and len(each.shape) == 2)
            rows = max([rows, *(table.shape[0] for table in tables)])
        if varying.intersection(operands):
            varying.update(op.outputs)
        # A running sum of the mask is positions, and a shape is no token.
        if indices.intersection(operands) and op.kind not in ("CUMSUM", "SHAPE"):
            indices.update(each for each in op.outputs if "int" in each.dtype and not each.quantization)
    return rows
