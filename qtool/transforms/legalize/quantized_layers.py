"""Other spellings of layers whose weights are quantized already. They keep the codes, and any open axes."""

from __future__ import annotations

import itertools
import zlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from qtool.model import ArrayBuffer, Operator, Quantization, Tensor, constant
from qtool.model.dtypes import pack_int4
from qtool.transforms.editing import Shape, integers, resized
from qtool.transforms.layers import conv_groups
from qtool.transforms.legalize.pieces import split_axis
from qtool.transforms.legalize.windows import POINTWISE, strides

Producers = Mapping[Tensor, Operator]  # of the tensors that something reads

_MOST_SLICED_AXES = 5
UNFINISHED = "/unfinished"  # ends the names of the tensors between a layer and its result


def layer_behind(op: Operator, producers: Producers) -> Operator:
    """The layer whose result this operator finishes, or else the operator itself."""
    while (source := op.input(0)) and source.name.endswith(UNFINISHED) and source in producers:
        op = producers[source]
    return op


def unpacked_codes(tensor: Tensor, producers: Producers) -> Tensor | None:
    """The integer constant that a DEQUANTIZE turns into this tensor."""
    source = producers.get(tensor)
    codes = source.operand(0) if source and source.kind == "DEQUANTIZE" else None
    return codes if codes and codes.is_constant and codes.quantization else None


def stride_as_slice(op: Operator, _: Producers) -> list[Operator]:
    """For a 1x1 CONV_2D, which never pads."""
    x, (down, across) = op.operand(0), strides(op)
    picked = resized_like(op.outputs[0], "picked", x.shape[-1], x)
    limits = [[0] * 4, [0] * 4, [1, down, across, 1]]
    pick = _slice(x, limits, picked, whole_axes=0b1111)
    return [pick, op.replace(inputs=[picked, *op.inputs[1:]], options=op.options | {"stride_h": 1, "stride_w": 1})]


def convolution_for_each_group(op: Operator, producers: Producers) -> list[Operator]:
    x, weights, result = op.operand(0), op.operand(1), op.outputs[0]
    groups, width = conv_groups(op), weights.shape[-1]
    count, steps, parts = weights.shape[0] // groups, list[Operator](), list[Tensor]()

    def share(tensor: Tensor | None, group: int) -> Tensor | None:
        if tensor is None:
            return None
        stored = tensor if tensor.is_constant else producers[tensor].operand(0)
        rows = _rows(stored, group * count, count)
        return rows if stored is tensor else _dequantize(rows, steps)

    for group in range(groups):
        channels = resized_like(x, f"{op.name}/channels_{group}", width)
        steps.append(slice_along(x, 3, group * width, channels))
        parts.append(resized_like(result, f"group_{group}", count))
        inputs = [channels, share(weights, group), share(op.input(2), group)]
        steps.append(op.replace(inputs=inputs, outputs=parts[-1:]))
    # An exporter's names run to a kilobyte, and in hundreds of groups they would outweigh the weights.
    added = dict.fromkeys(tensor for step in steps for tensor in step.operands + step.outputs if tensor is not x)
    for number, tensor in enumerate(added):
        tensor.name = f"groups_{zlib.crc32(result.name.encode(errors='replace')):08x}/{number}"
    return [*steps, Operator("CONCATENATION", list(parts), [result], {"axis": 3})]


def depthwise_on_copies(op: Operator, producers: Producers) -> list[Operator]:
    """For a depth multiplier. A float filter of ones repeats each channel, so that every filter has its own."""
    x, channels = op.operand(0), op.operand(1).shape[-1]
    if x.shape[-1] == 1 and (codes := unpacked_codes(op.operand(1), producers)) and codes.dtype == "int8":
        return _depthwise_as_convolution(op, codes)
    copies = resized_like(x, f"{op.name}/copies", channels)
    ones = constant(f"{op.name}/ones", np.ones((1, 1, 1, channels)))
    zeros = constant(f"{op.name}/zeros", np.zeros(channels))
    options = POINTWISE | {"depth_multiplier": channels // x.shape[-1]}
    repeat = Operator(op.kind, [x, ones, zeros], [copies], options)
    return [repeat, op.replace(inputs=[copies, *op.inputs[1:]], options=op.options | {"depth_multiplier": 1})]


def _depthwise_as_convolution(op: Operator, codes: Tensor) -> list[Operator]:
    """On one channel they are the same, and TOCO wrote every such CONV_2D so. Copies can take ten times as long."""
    values, steps = codes.array().transpose(3, 1, 2, 0).copy(), list[Operator]()
    params = _params(codes)._replace(axis=0)
    filters = codes.replace(shape=values.shape, shape_signature=None, data=ArrayBuffer(values), quantization=params)
    bias = op.input(2) or constant(f"{op.name}/bias", np.zeros(len(values)))
    options = {name: value for name, value in op.options.items() if name != "depth_multiplier"}
    unpacked = _dequantize(filters, steps)
    return [*steps, Operator("CONV_2D", [op.operand(0), unpacked, bias], op.outputs, options)]


def slices_for_split(op: Operator, producers: Producers) -> list[Operator] | None:
    """For a SPLIT or SPLIT_V. Only the parts that something reads are cut."""
    x, axis = op.operand(1 if op.kind == "SPLIT" else 0), split_axis(op)
    if axis is None or not _can_slice(x, axis):
        return None
    starts = itertools.accumulate((part.shape[axis] for part in op.outputs[:-1]), initial=0)
    parts = zip(starts, op.outputs, strict=True)
    return [slice_along(x, axis, start, part) for start, part in parts if part in producers]


def slices_for_unpack(op: Operator, producers: Producers) -> list[Operator] | None:
    """Likewise, and a RESHAPE drops the axis. That can infer only one length."""
    x, axis, steps = op.operand(0), op.options.get("axis", 0), []
    if not _can_slice(x, axis) or x.declared_shape.count(-1) > 1:
        return None
    for index, part in enumerate(op.outputs):
        if part in producers:
            piece = resized_like(x, f"slice_{index}", 1, part, axis)
            steps += [slice_along(x, axis, index, piece), open_reshape(piece, part)]
    return steps


def dense_on_rows(op: Operator, _: Producers) -> list[Operator]:
    """A RESHAPE does the flattening that FULLY_CONNECTED would do itself."""
    x, features = op.operand(0), op.operand(1).shape[-1]
    rows = regrouped(x, f"{op.name}/rows", (x.size // features, features))
    return [open_reshape(x, rows), op.replace(inputs=[rows, *op.inputs[1:]])]


def with_equal_ranks(op: Operator, _: Producers) -> list[Operator] | None:
    """A RESHAPE adds the leading axes that broadcasting would. One axis is left open, as in `open_reshape`."""
    small = min(op.operands, key=lambda tensor: len(tensor.shape))
    if small.declared_shape.count(-1) > 1:
        return None
    ones = (1,) * (len(op.outputs[0].shape) - len(small.shape))
    signature = small.shape_signature and ones + small.shape_signature
    lifted = small.replace(name=f"{op.name}/lifted", shape=ones + small.shape, shape_signature=signature, origin=None)
    shape = small.declared_shape if -1 in small.declared_shape else (-1, *small.shape[1:])
    reshape = Operator("RESHAPE", [small, integers(f"{lifted.name}/shape", ones + shape)], [lifted])
    return [reshape, op.replace(inputs=[lifted if tensor is small else tensor for tensor in op.operands])]


def dense_as_convolution(op: Operator, producers: Producers) -> list[Operator] | None:
    """For weights behind a DEQUANTIZE. XNNPACK unpacks them once, and multiplies as fast, either way."""
    x, codes, result = op.operand(0), producers[op.operand(1)].operand(0), op.outputs[0]
    if result.declared_shape.count(-1) > 1:
        return None
    (units, features), count = codes.shape, x.size // codes.shape[1]
    pixels = regrouped(x, f"{op.name}/pixels", (count, 1, 1, features))
    products = regrouped(result, op.name + UNFINISHED, (count, 1, 1, units))
    steps = [open_reshape(x, pixels)]
    filters = _dequantize(codes.replace(shape=(units, 1, 1, features), shape_signature=None), steps)
    bias = op.input(2) or constant(f"{op.name}/bias", np.zeros(units))
    options = POINTWISE | {"fused_activation_function": op.activation}
    return [*steps, Operator("CONV_2D", [pixels, filters, bias], [products], options), open_reshape(products, result)]


def unpack_on_four_axes(op: Operator, producers: Producers) -> list[Operator]:
    steps, twin = list[Operator](), op.replace()
    for position, tensor in enumerate(op.inputs):
        if tensor and (codes := unpacked_codes(tensor, producers)) and (added := 4 - len(codes.shape)) > 0:
            params = _params(codes)
            params = params._replace(axis=params.axis + added * params.per_channel)
            padded = codes.replace(shape=(1,) * added + codes.shape, shape_signature=None, quantization=params)
            twin.inputs[position] = restored = tensor.replace()
            unpacked = _dequantize(padded, steps)
            steps.append(open_reshape(unpacked, restored))
    return [*steps, twin]


def lookup_of_codes(op: Operator, producers: Producers) -> list[Operator] | None:
    """EMBEDDING_LOOKUP unpacks just the rows that it reads, if each starts on a whole byte."""
    codes = producers[op.operand(1)].operand(0)
    if _params(codes).zero_point.any() or (codes.dtype == "int4" and codes.shape[-1] % 2):
        return unpack_on_four_axes(op, producers)
    return [op.replace(inputs=[op.operand(0), codes])]


def lookup_as_gather(op: Operator, _: Producers) -> list[Operator]:
    """For an int8 table of one scale."""
    (ids, table), result = op.operands, op.outputs[0]
    if result.quantization:
        return [Operator("GATHER", [table, ids], [result])]
    codes = result.replace(name=op.name + UNFINISHED, dtype=table.dtype, quantization=table.quantization, origin=None)
    return [Operator("GATHER", [table, ids], [codes]), Operator("DEQUANTIZE", [codes], [result])]


def scale_for_each_row(op: Operator, _: Producers) -> list[Operator]:
    """For an EMBEDDING_LOOKUP whose table has one scale."""
    table = op.operand(1)
    return [op.replace(inputs=[op.operand(0), _with_row_scales(table, _params(table).scale)])]


def scales_in_a_second_lookup(op: Operator, _: Producers) -> list[Operator]:
    """For an EMBEDDING_LOOKUP in blocks: one reads the codes and one the scales, and a MUL joins them."""
    (ids, table), result = op.operands, op.outputs[0]
    params, count = _params(table), ids.size
    blocks = table.shape[-1] // params.block_size
    scales = constant(f"{table.name}/scales", params.scale.reshape(table.shape[0], -1))
    codes, factors = resized_like(result, "codes", table.shape[-1]), resized_like(result, "scales", blocks)
    code_blocks = regrouped(result, f"{op.name}/code_blocks", (count, 1, blocks, params.block_size))
    factor_blocks = regrouped(result, f"{op.name}/scale_blocks", (count, 1, blocks, 1))
    products = code_blocks.replace(name=f"{op.name}/products")
    return [
        op.replace(inputs=[ids, _with_row_scales(table, 1)], outputs=[codes]),
        op.replace(inputs=[ids, scales], outputs=[factors], version=1),
        open_reshape(codes, code_blocks),
        open_reshape(factors, factor_blocks),
        Operator("MUL", [code_blocks, factor_blocks], [products]),
        open_reshape(products, result),
    ]


def _params(codes: Tensor) -> Quantization:
    assert codes.quantization is not None
    return codes.quantization


def _with_row_scales(table: Tensor, scale: Any) -> Tensor:
    rows = table.shape[0]
    return table.replace(quantization=Quantization(np.full(rows, scale, np.float32), np.zeros(rows, np.int64)))


def resized_like(tensor: Tensor, name: str, channels: int, values: Tensor | None = None, axis: int = -1) -> Tensor:
    """An activation of this one's shape but for one axis, in the encoding of `values` if that is given."""
    return (values or tensor).replace(
        name=f"{tensor.name}/{name}",
        shape=resized(tensor.shape, axis, channels),
        shape_signature=tensor.shape_signature and resized(tensor.shape_signature, axis, channels),
        data=None,
        origin=None,
    )


def regrouped(tensor: Tensor, name: str, shape: Shape) -> Tensor:
    """An activation of as many values. Its first axis is open if any of this one's is."""
    signature = (-1, *shape[1:]) if -1 in tensor.declared_shape else None
    return tensor.replace(name=name, shape=shape, shape_signature=signature, data=None, is_variable=False, origin=None)


def open_reshape(x: Tensor, result: Tensor) -> Operator:
    """One axis is left to the runtime, since applications also resize batches that the file does not call open."""
    shape = result.declared_shape if -1 in result.declared_shape else (-1, *result.shape[1:])
    return Operator("RESHAPE", [x, integers(f"{result.name}/shape", shape)], [result])


def _can_slice(x: Tensor, axis: int) -> bool:
    return x.declared_shape[axis] >= 0 and len(x.shape) <= _MOST_SLICED_AXES


def slice_along(x: Tensor, axis: int, start: int, result: Tensor) -> Operator:
    rank = len(x.shape)
    begin, end = (resized((0,) * rank, axis, bound) for bound in (start, start + result.shape[axis]))
    return _slice(x, [begin, end, [1] * rank], result, whole_axes=(1 << rank) - 1 - (1 << axis % rank))


def _slice(x: Tensor, limits: Sequence[Sequence[int]], result: Tensor, whole_axes: int) -> Operator:
    names = ("begin", "end", "strides")
    operands = [integers(f"{result.name}/{name}", values) for name, values in zip(names, limits, strict=True)]
    return Operator("STRIDED_SLICE", [x, *operands], [result], {"begin_mask": whole_axes, "end_mask": whole_axes})


def _dequantize(codes: Tensor, steps: list[Operator]) -> Tensor:
    values = Tensor(f"{codes.name}/float32", codes.shape, has_rank=True)
    steps.append(Operator("DEQUANTIZE", [codes], [values]))
    return values


def _rows(tensor: Tensor, start: int, count: int) -> Tensor:
    """Of a constant, along its first axis."""
    values = tensor.array()[start : start + count]
    return tensor.replace(
        name=f"{tensor.name}/from_{start}",
        shape=values.shape,
        shape_signature=None,
        data=ArrayBuffer(pack_int4(values) if tensor.dtype == "int4" else values.copy()),
        quantization=tensor.quantization and tensor.quantization.of_slab(start, values.shape, tensor.shape),
    )
