"""Spreads outlier channels over their neighbours, by turning a layer's input and weights with a Hadamard matrix."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor, constant
from qtool.transforms import layers

_MAX_BLOCK, _MIN_BLOCK = 128, 32


def hadamard(size: int) -> Array:
    """Orthonormal and symmetric, so it is its own inverse."""
    matrix = np.ones((1, 1), np.float32)
    while len(matrix) < size:
        matrix = np.block([[matrix, matrix], [matrix, -matrix]])
    return matrix / np.float32(math.sqrt(size))


def rotate(graph: Graph, wanted: Callable[[Operator], bool]) -> list[Operator]:
    """Returns the new FULLY_CONNECTED operators that do the turning. They must stay float."""
    uses = Counter(tensor.data for op in graph.operators for tensor in op.operands)
    matrices: dict[int, Tensor] = {}
    turned: dict[Tensor, Tensor] = {}
    operators, rotations = [], []
    for op in graph.operators:
        if op.kind == "FULLY_CONNECTED" and layers.is_layer(op) and layers.reads_channels(op) and wanted(op):
            source, weights = op.operand(0), op.operand(1)
            block = math.gcd(weights.shape[1], _MAX_BLOCK)
            if block >= _MIN_BLOCK and uses[weights.data] == 1 and source.declared_shape.count(-1) <= 1:
                matrix = matrices.setdefault(block, constant(f"hadamard{block}", hadamard(block)))
                if source not in turned:
                    steps = _turn(source, matrix)
                    turned[source] = steps[-1].outputs[0]
                    operators += steps
                    rotations.append(steps[1])
                op.inputs[0] = turned[source]
                layers.set_weights(op, (weights.real().reshape(-1, block) @ matrix.real()).reshape(weights.shape))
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
