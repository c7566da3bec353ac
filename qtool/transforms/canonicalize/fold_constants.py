"""Turns float16 and already quantized weights back into float32 constants."""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Array, Graph, LazyBuffer, Model, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.layers import transposed


def real_slabs(tensor: Tensor) -> Iterator[tuple[int, Array]]:
    """As `Tensor.slabs`, with float32 real values."""
    for start, stored in tensor.slabs():
        if tensor.quantization:
            yield start, tensor.quantization.of_slab(start, stored.shape, tensor.shape).dequantize(stored)
        else:
            yield start, stored.astype(np.float32, copy=False)


def dequantized(tensor: Tensor) -> Tensor:
    """A float32 constant that is computed when it is read."""
    assert tensor.data is not None
    source = tensor.replace()
    edit = "dequantized", tensor.dtype, tensor.shape, tensor.quantization and tensor.quantization.key
    data = tensor.data.edited(
        edit, lambda: LazyBuffer(4 * source.size, lambda: (slab for _, slab in real_slabs(source)))
    )
    return tensor.replace(dtype="float32", quantization=None, data=data)


def is_hybrid(op: Operator) -> bool:
    floats_out = has_trait(op, Trait.HYBRID) and op.outputs[0].dtype == "float32"
    return floats_out and any(_is_packed(tensor) for tensor in op.operands)


def fold_constants(model: Model) -> None:
    for graph in model.graphs:
        _fold_dequantize(graph)
        floats: dict[Tensor, Tensor] = {}
        for op in filter(is_hybrid, graph.operators):
            for position, tensor in enumerate(op.inputs):
                if tensor and _is_packed(tensor):
                    op.inputs[position] = floats.setdefault(tensor, dequantized(tensor))
            op.version = 1
        graph.tidy()


def _is_packed(tensor: Tensor) -> bool:
    return tensor.is_constant and (tensor.dtype == "float16" or bool(tensor.quantization and "int" in tensor.dtype))


def _gathers_codes(op: Operator) -> bool:
    return op.kind == "GATHER" and _is_packed(op.operand(0))


def _fold_dequantize(graph: Graph) -> None:
    kept = []
    producers, readers = graph.producers(), graph.consumers()
    for op in graph.operators:
        source = producers.get(op.operand(0)) if op.kind == "DEQUANTIZE" else None
        if op.kind == "DEQUANTIZE" and _is_packed(op.operand(0)) and op.outputs[0] not in graph.outputs:
            op.outputs[0].data, op.outputs[0].shape = dequantized(op.operand(0)).data, op.operand(0).shape
            op.outputs[0].recorded_range = op.operand(0).recorded_range
        elif source and _gathers_codes(source) and readers[op.operand(0)] == [op] and op.inputs[0] not in graph.outputs:
            source.inputs[0], source.outputs, source.version = dequantized(source.operand(0)), op.outputs, 1
        else:
            kept.append(op)
    graph.operators = kept


def fold_reordered_constants(graph: Graph) -> None:
    """A converter transposes or reshapes at run time those weights that it does not take for constants."""
    kept = []
    for op in graph.operators:
        folds = has_trait(op, Trait.REORDERS) and all(tensor.is_constant for tensor in op.operands)
        if not folds or op.operand(0).dtype != "float32" or op.outputs[0] in graph.outputs:
            kept.append(op)
            continue
        source, result = op.operand(0), op.outputs[0]
        if op.kind == "TRANSPOSE":
            turned = transposed(source, op.operand(1).array().tolist())
            result.data, result.shape = turned.data, turned.shape
        elif result.size == source.size:
            result.data = source.data
        else:  # the file does not give its shape
            kept.append(op)
            continue
        result.shape_signature, result.recorded_range = None, source.recorded_range
    graph.operators = kept
