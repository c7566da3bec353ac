"""Spells out Circle's own float operators in builtin ones, so that LiteRT can run them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.transforms.editing import reduced_shape


def lower_circle_operators(model: Model) -> None:
    """Each operator's inputs and output stay the same objects; new tensors go to the end of `Graph.tensors`."""
    for graph in model.graphs:
        graph.operators = [step for op in graph.operators for step in _lowered(graph, op)]


def _lowered(graph: Graph, op: Operator) -> list[Operator]:
    if op.kind not in _LOWERINGS or any(tensor.dtype != "float32" for tensor in (*op.operands, *op.outputs)):
        return [op]
    steps = _Steps(graph, op.name)
    _LOWERINGS[op.kind](steps, op)
    graph.tensors.pop()  # the last step computes the operator's own output instead
    steps.operators[-1].outputs = list(op.outputs)
    return steps.operators


class _Steps:
    """The operators that stand in for one."""

    def __init__(self, graph: Graph, name: str) -> None:
        self.operators: list[Operator] = []
        self._graph, self._name = graph, name

    def constant(self, values: Any, dtype: str = "float32") -> Tensor:
        return self._listed(constant(self._new_name("constant"), values, dtype))

    def op(self, kind: str, inputs: list[Tensor | None], shape: tuple[int, ...], **options: Any) -> Tensor:
        output = self._listed(Tensor(self._new_name(kind.lower()), shape, has_rank=True))
        self.operators.append(Operator(kind, inputs, [output], options))
        return output

    def each(self, kind: str, *inputs: Tensor, **options: Any) -> Tensor:
        """An elementwise operator."""
        return self.op(kind, list(inputs), np.broadcast_shapes(*(tensor.shape for tensor in inputs)), **options)

    def mean(self, x: Tensor, axes: tuple[int, ...]) -> Tensor:
        return self.op("MEAN", [x, self.constant(axes, "int32")], reduced_shape(x.shape, axes), keep_dims=True)

    def reshape(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self.op("RESHAPE", [x, self.constant(shape, "int32")], shape)

    def take(self, x: Tensor, indices: Any, axis: int) -> Tensor:
        picks = self.constant(indices, "int32")
        return self.op("GATHER", [x, picks], x.shape[:axis] + picks.shape + x.shape[axis + 1 :], axis=axis)

    def divide_by_rms(self, x: Tensor, axes: tuple[int, ...], epsilon: float) -> Tensor:
        mean_square = self.mean(self.each("MUL", x, x), axes)
        return self.each("MUL", x, self.each("RSQRT", self.each("ADD", mean_square, self.constant(epsilon))))

    def _new_name(self, role: str) -> str:
        return f"{self._name}/{role}_{len(self._graph.tensors)}"

    def _listed(self, tensor: Tensor) -> Tensor:
        self._graph.tensors.append(tensor)
        return tensor


def _rms_norm(steps: _Steps, op: Operator) -> None:
    x = op.operand(0)
    normalized = steps.divide_by_rms(x, (len(x.shape) - 1,), op.options.get("epsilon", 0.0))
    scaled = steps.each("MUL", normalized, op.operand(1))
    if beta := op.input(2):  # only an early revision has one
        steps.each("ADD", scaled, beta)


def _instance_norm(steps: _Steps, op: Operator) -> None:
    x, gamma, beta = op.operands
    axes: tuple[int, ...] = (1, 2)
    if len(x.shape) == 3:  # ONE reads this rank as [batch, channels, length]
        axes, (gamma, beta) = (2,), (steps.reshape(tensor, (tensor.size, 1)) for tensor in (gamma, beta))
    centred = steps.each("SUB", x, steps.mean(x, axes))
    normalized = steps.divide_by_rms(centred, axes, op.options.get("epsilon", 0.0))
    steps.each("ADD", steps.each("MUL", normalized, gamma), beta, fused_activation_function=op.activation)


def _rope(steps: _Steps, op: Operator) -> None:
    """Rotates pairs of features: one from each half (mode 0, GPT-NeoX), or neighbours (mode 1, GPT-J)."""
    x, sin, cos = op.operands
    features = np.arange(x.shape[-1])
    partners = features ^ 1 if op.options.get("mode") else np.roll(features, features.size // 2)
    signs = steps.constant(np.sign(features - partners))
    turned = steps.each("MUL", steps.take(x, partners, len(x.shape) - 1), signs)
    steps.each("ADD", steps.each("MUL", x, cos), steps.each("MUL", turned, sin))


def _gru(steps: _Steps, op: Operator) -> None:
    """Unrolled, so that calibration sees every step."""
    has_biases = len(op.inputs) == 6  # a draft of the operator had four inputs
    x, input_weights, state_weights, first_state = map(op.operand, (0, 1, 3, 5) if has_biases else range(4))
    input_bias, state_bias = (op.inputs[2], op.inputs[4]) if has_biases else (None, None)
    units = state_weights.shape[1]
    batch = first_state.size // units
    # ONE writes [steps, 1, features] without setting time_major.
    time_axis = 0 if op.options.get("time_major") or x.shape[0] != batch else 1

    def gates(values: Tensor, weights: Tensor, bias: Tensor | None) -> list[Tensor]:
        products = steps.op("FULLY_CONNECTED", [values, weights, bias], (batch, 3 * units))
        return [steps.take(products, indices, 1) for indices in np.arange(3 * units).reshape(3, units)]

    states = [steps.reshape(first_state, (batch, units))]
    for step in range(x.shape[time_axis]):
        x_update, x_reset, x_new = gates(steps.take(x, step, time_axis), input_weights, input_bias)
        h_update, h_reset, h_new = gates(states[-1], state_weights, state_bias)
        update = steps.each("LOGISTIC", steps.each("ADD", x_update, h_update))
        reset = steps.each("LOGISTIC", steps.each("ADD", x_reset, h_reset))
        new = steps.each("TANH", steps.each("ADD", x_new, steps.each("MUL", reset, h_new)))
        states.append(steps.each("ADD", new, steps.each("MUL", update, steps.each("SUB", states[-1], new))))
    result = states[-1]
    if op.options.get("return_sequences"):
        result = steps.op("PACK", [*states[1:]], (*x.shape[:2], units), values_count=len(states) - 1, axis=time_axis)
    steps.reshape(result, op.outputs[0].shape)


_LOWERINGS: dict[str, Callable[[_Steps, Operator], None]] = {
    "GRU": _gru,
    "INSTANCE_NORM": _instance_norm,
    "RMS_NORM": _rms_norm,
    "ROPE": _rope,
}
