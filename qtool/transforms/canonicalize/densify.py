"""Turns sparse constants into dense ones."""

from __future__ import annotations

import numpy as np

from qtool.formats.sparsity import dense_positions
from qtool.model import ArrayBuffer, Model, Operator, Tensor
from qtool.model.dtypes import BITS, decode


def densify(model: Model) -> None:
    """Also folds DENSIFY operators, whose outputs become constants. Every tensor keeps its position."""
    for graph in model.graphs:
        for tensor in graph.tensors:
            if tensor.sparsity:
                tensor.data, tensor.sparsity = _dense_buffer(tensor), None
        for op in filter(_is_foldable, graph.operators):
            source, result = op.operand(0), op.outputs[0]
            result.data, result.quantization = source.data, source.quantization
            result.shape, result.dtype = source.shape, source.dtype
        graph.operators = [op for op in graph.operators if not _is_foldable(op)]


def _is_foldable(op: Operator) -> bool:
    return op.kind == "DENSIFY" and op.operand(0).is_constant


def _dense_buffer(tensor: Tensor) -> ArrayBuffer:
    """What is left out has the code 0, whatever the zero point, as in LiteRT's kernel."""
    assert tensor.data is not None
    positions, packed, bits = dense_positions(tensor), tensor.data.read(), BITS[tensor.dtype]
    if bits >= 8:
        rows = np.zeros((tensor.size, bits // 8), np.uint8)
        rows[positions] = packed[: positions.size * bits // 8].reshape(-1, bits // 8)
        return ArrayBuffer(rows)
    dense = np.zeros(-(-tensor.size * bits // 8), np.uint8)
    codes = decode(packed, tensor.dtype, positions.size).view(np.uint8) & (1 << bits) - 1
    np.bitwise_or.at(dense, positions * bits // 8, codes << (positions * bits % 8).astype(np.uint8))
    return ArrayBuffer(dense)
