"""Replaces custom operators that have an exact builtin equivalent."""

from __future__ import annotations

import struct

from qtool.model import Model, Operator, constant

# MediaPipe's Convolution2DTransposeBias stores padding (1 is SAME, 2 is VALID), then the strides: width, height.
_TRANSPOSE_OPTIONS = struct.Struct("<3i")


def is_replaceable(op: Operator) -> bool:
    return (
        op.custom_code == "Convolution2DTransposeBias"
        and len(op.custom_options) >= _TRANSPOSE_OPTIONS.size
        and [len(tensor.shape) for tensor in op.operands + op.outputs] == [4, 4, 1, 4]
    )


def replace_custom_operators(model: Model) -> None:
    for graph in model.graphs:
        graph.operators = [_transpose_conv(op) if is_replaceable(op) else op for op in graph.operators]
        graph.list_new_tensors()


def _transpose_conv(op: Operator) -> Operator:
    padding, stride_w, stride_h = _TRANSPOSE_OPTIONS.unpack_from(op.custom_options)
    image, weights, bias = op.inputs
    shape = constant(f"{op.name}/shape", op.outputs[0].shape, "int32")
    options = {"padding": "SAME" if padding == 1 else "VALID", "stride_w": stride_w, "stride_h": stride_h}
    return Operator("TRANSPOSE_CONV", [shape, weights, image, bias], op.outputs, options, version=3)
