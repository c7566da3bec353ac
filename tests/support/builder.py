"""Builds small float models that a reader can follow."""

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor, constant


class Builder:
    def __init__(self, seed=0, name="main"):
        self.random = np.random.default_rng(seed)
        self.graph = Graph(name, [], [], [])
        self._constants = 0

    def input(self, shape, dtype="float32", name=None):
        tensor = Tensor(name or f"x{len(self.graph.inputs)}", tuple(shape), dtype)
        self.graph.inputs.append(tensor)
        return tensor

    def constant(self, values, dtype="float32"):
        self._constants += 1
        return constant(f"c{self._constants}", values, dtype)

    def weights(self, *shape):
        """Random values that keep a layer's output near its input's size."""
        return self.random.normal(size=shape) / np.sqrt(np.prod(shape[1:]))

    def op(self, kind, inputs, shape=None, dtype="float32", name=None, **options):
        """Adds an operator with one output. Inputs that are not tensors become float32 or int32 constants."""
        operands = [self._operand(value) for value in inputs]
        if shape is None:
            shape = np.broadcast_shapes(*(tensor.shape for tensor in operands))
        output = Tensor(name or f"{kind.lower()}{len(self.graph.operators)}", tuple(shape), dtype)
        self.graph.operators.append(Operator(kind, operands, [output], options))
        return output

    def dense(self, x, units, activation="NONE", weights=None, bias=None, name=None):
        weights = self.weights(units, x.shape[-1]) if weights is None else weights
        bias = self.random.normal(size=units) / 10 if bias is None else bias
        options = {"fused_activation_function": activation, "keep_num_dims": True}
        return self.op("FULLY_CONNECTED", [x, weights, bias], (*x.shape[:-1], units), name=name, **options)

    def conv(self, x, channels, size=3, activation="NONE", weights=None, bias=None):
        weights = self.weights(channels, size, size, x.shape[-1]) if weights is None else weights
        return self._window("CONV_2D", x, weights, bias, channels, activation)

    def depthwise(self, x, activation="NONE", weights=None, bias=None):
        weights = self.random.normal(size=(1, 3, 3, x.shape[-1])) / 3 if weights is None else weights
        return self._window("DEPTHWISE_CONV_2D", x, weights, bias, x.shape[-1], activation, depth_multiplier=1)

    def lstm(self, x, units):
        inward = [self.weights(units, x.shape[-1]) for _ in range(4)]
        recurrent = [self.weights(units, units) for _ in range(4)]
        biases = [self.random.normal(size=units) / 10 for _ in range(4)]
        states = [Tensor(name, (x.shape[0], units), is_variable=True) for name in ("output_state", "cell_state")]
        inputs = [x, *inward, *recurrent, None, None, None, *biases, None, None, *states, None, None, None, None]
        return self.op("UNIDIRECTIONAL_SEQUENCE_LSTM", inputs, (*x.shape[:2], units), fused_activation_function="TANH")

    def finish(self, *outputs):
        self.graph.outputs = list(outputs)
        self.graph.tidy()
        return self.graph

    def model(self, *outputs, callees=()):
        return Model([self.finish(*outputs), *callees])

    def samples(self, count=64):
        """Normal noise for each input, with samples in place of the batch axis."""
        return [self.random.normal(size=(count, *x.shape[1:])).astype(x.dtype) for x in self.graph.inputs]

    def _window(self, kind, x, weights, bias, channels, activation, **options):
        bias = self.random.normal(size=channels) / 10 if bias is None else bias
        options |= {"padding": "SAME", "stride_w": 1, "stride_h": 1, "fused_activation_function": activation}
        return self.op(kind, [x, weights, bias], (*x.shape[:-1], channels), **options)

    def _operand(self, value):
        if value is None or isinstance(value, Tensor):
            return value
        values = np.asarray(value)
        return self.constant(values, {"f": "float32", "b": "bool"}.get(values.dtype.kind, "int32"))
