"""Other spellings of a quantized layer whose weights have a scale for each channel. The codes stay as they are."""

from __future__ import annotations

import numpy as np

from qtool.model import Array, ArrayBuffer, Operator, Quantization, Tensor, constant
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import with_versions
from qtool.transforms.legalize.quantized_layers import UNFINISHED, lookup_as_gather, open_reshape, regrouped
from qtool.transforms.legalize.windows import POINTWISE, strides

# A bias is divided by its channel's factor only while the quotient and the factor stay well within float16, in which
# a GPU computes them. Otherwise it costs an ADD.
_LARGEST_QUOTIENT = 2.0**12


def scaled_afterwards(op: Operator) -> list[Operator]:
    """In dynamic range: the weights get one scale, and a MUL gives each channel its own again."""
    weights, bias, result = op.operand(1), op.input(2), op.outputs[0]
    assert weights.quantization is not None
    common = weights.quantization.scale.mean(dtype=np.float64).astype(np.float32)
    factors = weights.quantization.scale / common
    levelled = weights.replace(quantization=Quantization.per_tensor(float(common)))
    if op.kind == "EMBEDDING_LOOKUP":
        return _rows_times_factors(op.operand(0), levelled, factors, result)
    layer = op.replace(outputs=[_unfinished(result)], version=1)
    layer.inputs[1] = levelled
    activation = {"fused_activation_function": layer.options.pop("fused_activation_function", "NONE")}
    product = Operator("MUL", [layer.outputs[0], _beside(weights, "factors", factors)], [result], activation)
    if bias is None:
        return [layer, product]
    if bias.is_constant and (np.maximum(np.abs(bias.real()), 1) <= _LARGEST_QUOTIENT * factors).all():
        layer.inputs[2] = _beside(bias, "divided", bias.real() / factors)
        return [layer, product]
    layer.inputs[2], unbiased = None, _unfinished(layer.outputs[0])
    product.outputs, product.options = [unbiased], {}
    return [layer, product, Operator("ADD", [unbiased, bias], [result], activation)]


def _rows_times_factors(ids: Tensor, table: Tensor, factors: Array, result: Tensor) -> list[Operator]:
    """By GATHER, since the GPU accelerator miscomputes an EMBEDDING_LOOKUP in a table of one scale."""
    rows, ones = _unfinished(result), (1,) * (len(result.shape) - 1)
    chosen = regrouped(result, f"{result.name}/factors", (rows.shape[0], *ones))
    return [
        *lookup_as_gather(Operator("EMBEDDING_LOOKUP", [ids, table], [rows]), {}),
        Operator("EMBEDDING_LOOKUP", [ids, _beside(table, "factors", factors.reshape(-1, *ones))], [chosen]),
        Operator("MUL", [rows, chosen], [result]),
    ]


def pointwise_as_dense(op: Operator) -> Operator | None:
    """A 1x1 CONV_2D in dynamic range as a FULLY_CONNECTED, if it reads all of each pixel."""
    source, filters, result = op.operand(0), op.operand(1), op.outputs[0]
    if op.kind != "CONV_2D" or filters.shape[1:] != (1, 1, *source.shape[-1:]) or strides(op) != (1, 1):
        return None
    if op.activation != "NONE" and not has_trait(op.activation, Trait.FUSIBLE):
        return None  # such as a TANH, which only the dense layer would apply
    matrix = filters.replace(shape=(filters.shape[0], filters.shape[-1]), shape_signature=None)
    options = {"fused_activation_function": op.activation, "keep_num_dims": True, "asymmetric_quantize_inputs": True}
    return with_versions([Operator("FULLY_CONNECTED", [source, matrix, op.input(2)], [result], options)])[0]


def on_rows(op: Operator) -> list[Operator] | None:
    """A FULLY_CONNECTED from one matrix to another."""
    return _between_reshapes(op.replace(options=op.options | {"keep_num_dims": False}), ())


def as_convolution(op: Operator) -> list[Operator] | None:
    """A full-integer FULLY_CONNECTED as a 1x1 CONV_2D, which had a scale for each channel from the start."""
    source, weights = op.operand(0), op.operand(1)
    units, depth = weights.shape
    options = POINTWISE | {"fused_activation_function": op.activation}
    filters = weights.replace(shape=(units, 1, 1, depth), shape_signature=None)
    inputs = [source, filters, op.input(2) or _zero_bias(source, weights)]
    return _between_reshapes(Operator("CONV_2D", list(inputs), list(op.outputs), options), (1, 1))


def _between_reshapes(layer: Operator, unit_axes: tuple[int, ...]) -> list[Operator] | None:
    """None if the result has more open axes than a RESHAPE can infer."""
    source, result, (units, *_, depth) = layer.operand(0), layer.outputs[0], layer.operand(1).shape
    if result.declared_shape.count(-1) > 1:
        return None
    leading = (source.size // depth, *unit_axes)
    rows = regrouped(source, f"{result.name}/rows", (*leading, depth))
    products = regrouped(result, result.name + UNFINISHED, (*leading, units))
    layer.inputs[0], layer.outputs = rows, [products]
    return [open_reshape(source, rows), layer, open_reshape(products, result)]


def _zero_bias(source: Tensor, weights: Tensor) -> Tensor:
    assert source.quantization is not None
    assert weights.quantization is not None
    dtype = "int64" if source.dtype == "int16" else "int32"
    params = weights.quantization._replace(scale=weights.quantization.scale * source.quantization.scale)
    return constant(f"{weights.name}/bias", np.zeros(weights.shape[0]), dtype).replace(quantization=params)


def _unfinished(result: Tensor) -> Tensor:
    return result.replace(name=result.name + UNFINISHED, origin=None)


def _beside(owner: Tensor, name: str, values: Array) -> Tensor:
    """A float constant that is stored once for all who share the owner's buffer."""
    assert owner.data is not None
    tensor = constant(f"{owner.name}/{name}", values)
    return tensor.replace(data=owner.data.edited((name, values.tobytes()), lambda: ArrayBuffer(tensor.array())))
