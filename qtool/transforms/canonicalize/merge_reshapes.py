"""Makes one RESHAPE, or none, of operators in a row that leave every value in its place.

Converters spell one change of shape in several steps. Those between may have more axes than a device takes, and they
hide a layer's input from the passes that follow it.
"""

from __future__ import annotations

from collections.abc import Set

import numpy as np

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import has_constant_parameters, has_fixed_shape, prune, redirect_readers, reshape
from qtool.transforms.legalize.pieces import as_rows


def merge_reshapes(graph: Graph, keep: Set[Tensor]) -> None:
    """Only a row with an operator that fixes all lengths, since an application may resize a model that has none."""
    starts: dict[Tensor, tuple[Tensor, bool]] = {}  # of each one's row, and whether that has such an operator so far
    substitutes: dict[Tensor, Tensor] = {}
    is_changed = False
    for position, op in enumerate(graph.operators):
        if not _keeps_places(op) or (result := op.outputs[0]) in keep:
            continue
        start, is_fixed = starts.get(op.operand(0), (op.operand(0), False))
        if op.kind in ("GATHER", "SLICE") and not is_fixed:
            continue  # it would crop a larger input
        is_fixed |= _fixes_lengths(op)
        starts[result] = start, is_fixed
        if is_fixed and start.shape == result.shape and result not in graph.outputs:
            substitutes[result] = start
        elif is_fixed and (start is not op.operand(0) or op.kind == "GATHER_ND"):
            graph.operators[position], is_changed = reshape(start, result), True
    if substitutes or is_changed:
        redirect_readers(graph, substitutes)
        prune(graph)


def moves_only_unit_axes(op: Operator) -> bool:
    if op.kind != "TRANSPOSE" or not op.operand(1).is_constant:
        return False
    shape = op.operand(0).shape
    long_axes = [axis % len(shape) for axis in op.operand(1).array().tolist() if shape[axis] != 1]
    return long_axes == sorted(long_axes)


def _keeps_places(op: Operator) -> bool:
    if not (has_trait(op, Trait.REORDERS) or op.kind in ("GATHER", "GATHER_ND", "SLICE")):
        return False
    x, result = op.operand(0), op.outputs[0]
    has_shapes = all(tensor.shape and has_fixed_shape(tensor) for tensor in (x, result)) and x.size == result.size > 0
    if not (has_shapes and has_constant_parameters(op)) or x.is_constant or x.is_variable or x.quantization:
        return False
    if op.kind.startswith("GATHER"):
        return not op.options.get("batch_dims") and _takes_all_in_order(op)
    return op.kind == "SLICE" or has_trait(op, Trait.RESHAPES) or moves_only_unit_axes(op)


def _takes_all_in_order(gather: Operator) -> bool:
    _, rows = as_rows(gather)
    return np.array_equal(rows, np.arange(rows.size))


def _fixes_lengths(op: Operator) -> bool:
    if op.kind == "GATHER_ND":
        return op.operand(1).shape[-1] == len(op.operand(0).shape)
    return op.kind == "RESHAPE" and op.input(1) is not None and bool((op.operand(1).array() > 0).all())
