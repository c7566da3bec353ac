"""Spreads outlier channels over their neighbours, by turning a layer's input and weights with a Hadamard matrix."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cache, partial

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor, constant
from qtool.transforms import layers
from qtool.transforms.weight_groups import weight_groups

_MAX_BLOCK, _MIN_BLOCK = 128, 32


def hadamard(size: int) -> Array:
    """Orthonormal and symmetric, so it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def rotate(model: Model, wanted: Callable[[Operator], bool]) -> list[Operator]:
    """Returns the new FULLY_CONNECTED operators that do the turning. They must stay float."""

    def can_turn(op: Operator) -> bool:
        is_dense = op.kind == "FULLY_CONNECTED" and layers.reads_channels(op)
        return is_dense and wanted(op) and _block(op) >= _MIN_BLOCK and op.operand(0).declared_shape.count(-1) <= 1

    groups = (group for group in weight_groups(model) if group.is_editable and all(map(can_turn, group.layers)))
    chosen = {op for group in groups for op in group.layers}
    return [rotation for graph in model.graphs for rotation in _rotate(graph, chosen)]


def _block(op: Operator) -> int:
    return math.gcd(layers.input_channels(op), _MAX_BLOCK)


@cache
def _matrix(block: int) -> Tensor:
    return constant(f"hadamard{block}", hadamard(block))


def _turned_rows(weights: Array, block: int) -> Array:
    return np.asarray(weights.reshape(-1, block) @ _matrix(block).real()).reshape(weights.shape)


def _rotate(graph: Graph, chosen: set[Operator]) -> list[Operator]:
    matrices: dict[int, Tensor] = {}  # each graph needs tensors of its own
    turned: dict[Tensor, Tensor] = {}
    operators, rotations = [], []
    for op in graph.operators:
        if op in chosen:
            source, block = op.operand(0), _block(op)
            if source not in turned:
                steps = _turn(source, matrices.setdefault(block, _matrix(block).replace()))
                turned[source] = steps[-1].outputs[0]
                operators += steps
                rotations.append(steps[1])
            op.inputs[0] = turned[source]
            layers.set_weights(op, layers.edited(op.operand(1), "rotated", partial(_turned_rows, block=block)))
        operators.append(op)
    graph.operators = operators
    graph.tidy()
    return rotations


def _turn(source: Tensor, matrix: Tensor) -> list[Operator]:
    block, shape = matrix.shape[0], source.declared_shape
    signature = (-1, block) if -1 in shape else None
    blocks, product = (
        Tensor(f"{source.name}/{name}", (source.size // block, block), shape_signature=signature)
        for name in ("blocks", "turned_blocks")
    )
    turned = source.replace(name=f"{source.name}/turned", origin=None)
    return [
        Operator("RESHAPE", [source, constant(f"{blocks.name}/shape", [-1, block], "int32")], [blocks]),
        Operator("FULLY_CONNECTED", [blocks, matrix, None], [product], version=6),
        Operator("RESHAPE", [product, constant(f"{turned.name}/shape", shape, "int32")], [turned]),
    ]
