"""Spreads outlier channels over their neighbours, by turning a layer's input and weights with a Hadamard matrix."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection
from functools import cache

import numpy as np

from qtool.model import Array, Graph, LazyBuffer, Model, Operator, Tensor, constant
from qtool.model.names import readable
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import real_slabs
from qtool.transforms.editing import integers
from qtool.transforms.weight_groups import weight_groups

# On transformers, blocks of 8 gained three quarters of the decibels of 32. Those of 128 gained one more, in four times
# the time.
_BLOCKS = (8, 16, 32)
_KEEPS_CHANNELS_UNEVEN = Trait.ARITHMETIC | Trait.REORDERS | Trait.CUTS | Trait.JOINS | Trait.PADS


def hadamard(size: int) -> Array:
    """Orthonormal and symmetric, so it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def normalized_tensors(graph: Graph) -> set[Tensor]:
    """Those that follow from a normalization's root with no layer or activation in between."""
    found: set[Tensor] = set()
    for op in graph.operators:
        steps = (step for body in op.subgraphs.values() for step in body.operators)
        has_root = any(map(_takes_root, steps if op.kind == "STABLEHLO_COMPOSITE" else [op]))
        passes_on = (op.kind == "DIV" or has_trait(op, _KEEPS_CHANNELS_UNEVEN)) and op.activation == "NONE"
        if has_root or (passes_on and not found.isdisjoint(op.operands)):
            found.update(op.outputs)
    return found


def _takes_root(op: Operator) -> bool:
    return record_of(op).hazard == "a normalization" and op.kind != "DIV"


def turnable(model: Model, wanted: Callable[[Operator], bool]) -> list[Operator]:
    """Layers that share weights are turned together or not at all. Turning one a second time would undo it."""
    products = {op.outputs[0] for op in model.operators() if is_rotation(op)}
    turned = {op.outputs[0] for op in model.operators() if products.intersection(op.operands)}

    def can_turn(op: Operator) -> bool:
        source = op.operand(0)
        is_dense = op.kind == "FULLY_CONNECTED" and layers.reads_channels(op) and not is_rotation(op)
        fits = is_dense and _block(source) in _BLOCKS and source.declared_shape.count(-1) <= 1
        return fits and source not in turned and wanted(op)

    groups = (group for group in weight_groups(model) if group.is_editable and all(map(can_turn, group.layers)))
    return [op for group in groups for op in group.layers]


def rotate(model: Model, chosen: Collection[Operator]) -> list[Operator]:
    """Of layers that are `turnable`. Returns the new operators, which must stay float."""
    return [op for graph in model.graphs for op in _rotate(graph, set(chosen))]


def is_rotation(op: Operator) -> bool:
    """Also in a model that was read from a file."""
    if op.kind != "FULLY_CONNECTED" or not layers.is_float_constant(weights := op.operand(1)) or weights.sparsity:
        return False
    return any(weights.shape == (n, n) and np.array_equal(weights.array(), _matrix(n).array()) for n in _BLOCKS)


def turning(source: Tensor, matrix: Tensor | None = None) -> list[Operator]:
    """The blocks get an axis of their own behind the rows, and the batch stays first, as a GPU needs it."""
    block, name = _block(source), readable(source.name)
    batch_axis = 0 if len(source.shape) > 2 else 1  # a matrix's batch is its rows

    def in_blocks(shape: tuple[int, ...]) -> tuple[int, ...]:
        batch, rows = (shape[0], shape[1:-1]) if len(shape) > 2 else (1, shape[:-1])
        return batch, -1 if -1 in rows else math.prod(rows), shape[-1] // block, block

    blocks = Tensor(
        f"{name}/blocks",
        in_blocks(source.shape),
        shape_signature=source.shape_signature and in_blocks(source.shape_signature),
        sample_shape=source.sample_shape and in_blocks(source.as_sampled().shape),
    )
    product, turned = blocks.replace(name=f"{name}/turned_blocks"), source.replace(name=f"{name}/turned", origin=None)
    return [
        Operator("RESHAPE", [source, integers("blocks_shape", _resizable(blocks, batch_axis))], [blocks]),
        Operator("FULLY_CONNECTED", [blocks, matrix or _matrix(block), None], [product], {"keep_num_dims": True}, 6),
        Operator("RESHAPE", [product, integers("turned_shape", _resizable(source))], [turned]),
    ]


def _resizable(tensor: Tensor, batch_axis: int = 0) -> list[int]:
    """A RESHAPE can leave one axis open. If the file opens none, it is the batch, which applications often resize."""
    shape = list(tensor.declared_shape)
    if -1 not in shape and batch_axis < len(shape) - 1:
        shape[batch_axis] = -1
    return shape


def _block(tensor: Tensor) -> int:
    return math.gcd(tensor.shape[-1], max(_BLOCKS))


@cache
def _matrix(block: int) -> Tensor:
    return constant(f"hadamard{block}", hadamard(block))


def _turned(weights: Tensor) -> Tensor:
    """They are computed as they are read, so that memory stays flat."""
    assert weights.data is not None
    matrix = _matrix(_block(weights)).real()
    lazy = LazyBuffer(
        4 * weights.size, lambda: (each.reshape(-1, len(matrix)) @ matrix for _, each in real_slabs(weights))
    )
    return weights.replace(data=weights.data.edited((weights.shape, "rotated"), lambda: lazy), origin=None)


def _rotate(graph: Graph, chosen: set[Operator]) -> list[Operator]:
    matrices: dict[int, Tensor] = {}  # each graph needs tensors of its own
    turned: dict[Tensor, Tensor] = {}
    operators, added = [], []
    for op in graph.operators:
        if op in chosen:
            source, block = op.operand(0), _block(op.operand(0))
            if source not in turned:
                steps = turning(source, matrices.setdefault(block, _matrix(block).replace()))
                turned[source] = steps[-1].outputs[0]
                operators += steps
                added += steps
            op.inputs[0] = turned[source]
            layers.set_weights(op, _turned(op.operand(1)))
        operators.append(op)
    graph.operators = operators
    graph.tidy()
    return added
