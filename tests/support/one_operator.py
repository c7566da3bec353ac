"""Models of one quantized operator, as the bytes of a file."""

import io

import numpy as np

from qtool import formats
from qtool.model import Graph, Model, Operator, Quantization, Tensor, constant


def quantized(name, shape, params=None):
    """A tensor with these QuantParams, or a float one."""
    if params is None:
        return Tensor(name, shape)
    return Tensor(name, shape, params.dtype, quantization=Quantization.per_tensor(params.scale, params.zero_point))


def one_operator(kind, source, target, constants=(), format="tflite"):
    graph = Graph("main", [source], [target], [Operator(kind, [source, *constants], [target])])
    graph.tidy()
    file = io.BytesIO()
    formats.write(Model([graph]), file, format)
    return file.getvalue()


def fully_connected(accumulators, scales, zero_point, dtype):
    """With an input of zeros, it requantizes the accumulators, which are its bias."""
    channels = len(accumulators)
    per_channel = Quantization(scales, np.zeros(channels, np.int64))
    weights = constant("w", np.ones((channels, 4)), "int8").replace(quantization=per_channel)
    bias = constant("b", accumulators, "int32" if dtype == "int8" else "int64").replace(quantization=per_channel)
    source = Tensor("x", (1, 4), dtype, quantization=Quantization.per_tensor(1))
    target = Tensor("y", (1, channels), dtype, quantization=Quantization.per_tensor(1, zero_point))
    return one_operator("FULLY_CONNECTED", source, target, [weights, bias])
