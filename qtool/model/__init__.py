"""A model as plain data, the same for TFLite and Circle."""

from qtool.model.buffers import ArrayBuffer, Buffer, LazyBuffer, MappedBuffer
from qtool.model.graph import Graph, Model, Operator, Signature
from qtool.model.tensor import Array, Origin, Quantization, Tensor, constant

__all__ = [
    "Array",
    "ArrayBuffer",
    "Buffer",
    "Graph",
    "LazyBuffer",
    "MappedBuffer",
    "Model",
    "Operator",
    "Origin",
    "Quantization",
    "Signature",
    "Tensor",
    "constant",
]
