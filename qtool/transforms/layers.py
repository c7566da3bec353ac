"""Layers are the operators that multiply by constant weights and add a bias. These helpers edit them."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence

import numpy as np

from qtool.model import Array, ArrayBuffer, Model, Operator, Tensor, constant
from qtool.operators import RECORDS, Trait, WeightRole, has_trait, record_of


def is_float_constant(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.is_constant and tensor.dtype == "float32"


def with_values(tensor: Tensor, values: Array) -> Tensor:
    """A new constant of the same name and type; the old one may have other readers."""
    stored = values.astype(np.float32, copy=False) if tensor.dtype == "float32" else values
    return tensor.replace(shape=values.shape, data=ArrayBuffer(stored), shape_signature=None, origin=None)


def edited(
    tensor: Tensor, edit: Hashable, change: Callable[[Array], Array], shape: tuple[int, ...] | None = None
) -> Tensor:
    """As `with_values`, but all that make the same `edit` to one buffer get one buffer. The shape stays by default."""
    assert tensor.data is not None
    data = tensor.data.edited(
        (tensor.shape, edit), lambda: ArrayBuffer(change(tensor.real()).astype(np.float32, copy=False))
    )
    return tensor.replace(shape=tensor.shape if shape is None else shape, data=data, origin=None)


def multiplied(tensor: Tensor, factors: Array) -> Tensor:
    shape = np.broadcast_shapes(tensor.shape, factors.shape)
    return edited(tensor, ("multiplied", factors.shape, factors.tobytes()), lambda values: values * factors, shape)


def transposed(tensor: Tensor, order: Sequence[int]) -> Tensor:
    shape = tuple(tensor.shape[axis] for axis in order)
    return edited(tensor, ("transposed", *order), lambda values: values.transpose(order), shape)


def is_layer(op: Operator) -> bool:
    if not record_of(op).is_layer or op.options.get("weights_format"):
        return False
    bias = bias_of(op)
    takes_floats = input_of(op).dtype == "float32" and not input_of(op).is_constant
    return takes_floats and is_float_constant(weights_of(op)) and (bias is None or is_float_constant(bias))


def role_of(op: Operator) -> WeightRole:
    role = RECORDS[op.kind].weights
    assert role is not None
    return role


def input_position(op: Operator) -> int:
    return RECORDS[op.kind].data_inputs(op)[0]


def input_of(op: Operator) -> Tensor:
    return op.operand(input_position(op))


def weights_of(op: Operator) -> Tensor:
    return op.operand(role_of(op).position)


def bias_of(op: Operator) -> Tensor | None:
    return op.input(role_of(op).bias)


def input_channels(op: Operator) -> int:
    if op.kind != "DEPTHWISE_CONV_2D":
        return conv_groups(op) * weights_of(op).shape[-1]
    if shape := input_of(op).shape:
        return shape[-1]
    return output_channels(op) // max(int(op.options.get("depth_multiplier", 1)), 1)  # behind a custom operator


def output_channels(op: Operator) -> int:
    return weights_of(op).shape[role_of(op).axis(op)]


def macs(op: Operator) -> int:
    """About how many multiplications by float weights one run takes."""
    operands, result = map(op.input, record_of(op).weight_positions), op.outputs[0]
    weights = sum(tensor.size for tensor in operands if tensor and is_float_constant(tensor))
    return weights * result.size // max(result.shape[-1:] or (1,)) if result.size else 0


def set_weights(op: Operator, weights: Tensor) -> None:
    op.inputs[role_of(op).position] = weights


def set_bias(op: Operator, bias: Tensor) -> None:
    position = role_of(op).bias
    assert position is not None
    op.inputs += [None] * (position + 1 - len(op.inputs))
    op.inputs[position] = bias


def add_to_bias(op: Operator, offsets: Array) -> None:
    bias = bias_of(op) or constant(f"{op.name}/bias", np.zeros(output_channels(op)))
    set_bias(op, with_values(bias, bias.real() + offsets))


def scale_outputs(op: Operator, factors: Array) -> None:
    """Multiplies each output channel, ahead of the fused activation."""
    weights, axis = weights_of(op), role_of(op).axis(op)
    set_weights(op, multiplied(weights, factors.reshape([-1 if i == axis else 1 for i in range(len(weights.shape))])))
    if bias := bias_of(op):
        set_bias(op, multiplied(bias, factors))


def scale_inputs(op: Operator, factors: Array) -> None:
    """Multiplies the weights that read each input channel."""
    edit = "inputs scaled", op.kind, factors.tobytes()
    set_weights(op, edited(weights_of(op), edit, lambda weights: _times_inputs(op, weights, factors)))


def shift_inputs(op: Operator, offsets: Array) -> None:
    """Adds to the bias what an offset on each input channel would add to the result, if nothing is padded."""
    add_to_bias(op, by_output_channel(op, _times_inputs(op, weights_of(op).real(), offsets)).sum(axis=1))


def _times_inputs(op: Operator, weights: Array, factors: Array) -> Array:
    return (by_input_channel(op, weights) * factors.reshape(conv_groups(op), 1, -1, 1)).reshape(weights.shape)


def by_output_channel(op: Operator, weights: Array | None = None) -> Array:
    """The weights, or an array in their shape, with one row for each output channel."""
    weights = weights_of(op).real() if weights is None else weights
    return np.moveaxis(weights, role_of(op).axis(op), 0).reshape(output_channels(op), -1)


def by_input_channel(op: Operator, weights: Array) -> Array:
    """An array in the shape of the weights, as [groups, rows, a group's input channels, depth multiplier]."""
    multiplier = weights.shape[-1] // input_channels(op) if op.kind == "DEPTHWISE_CONV_2D" else 1
    return weights.reshape(conv_groups(op), -1, weights.shape[-1] // multiplier, multiplier)


def conv_groups(op: Operator) -> int:
    has_groups = op.kind == "CONV_2D" and input_of(op).shape  # behind a custom operator, no shape may be stored
    return max(input_of(op).shape[-1] // weights_of(op).shape[-1], 1) if has_groups else 1


def reads_channels(op: Operator) -> bool:
    """Whether the input's last axis holds the layer's channels. A dense layer may flatten its input first."""
    return input_of(op).shape[-1:] == (input_channels(op),)


def holds_only(tensor: Tensor, number: float) -> bool:
    return is_float_constant(tensor) and bool((tensor.real() == number).all())


def add_missing_biases(operators: Iterable[Operator]) -> None:
    """Gives bias correction somewhere to go."""
    for op in operators:
        if is_layer(op) and bias_of(op) is None:
            add_to_bias(op, np.zeros(1))


def flatten_biases(model: Model) -> None:
    """Exporters leave some as [1, 1, 1, N]. XNNPACK refuses that, and their scales lie along the first axis."""
    for op in filter(is_layer, model.operators()):
        if (bias := bias_of(op)) and len(bias.shape) != 1:
            set_bias(op, bias.replace(shape=(bias.size,), shape_signature=None, origin=None))


def activation_commutes(op: Operator) -> bool:
    """Whether a positive factor passes through its fused activation, short of any upper limit."""
    return op.activation == "NONE" or has_trait(op.activation, Trait.SCALE_COMMUTES)
