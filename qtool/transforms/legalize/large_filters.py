"""Splits a depthwise filter that is too large for XNNPACK's depthwise kernels, such as ConvNeXt's 7x7.

XNNPACK would take it one channel at a time, which is four to seven times as slow as the sum of the parts. The even
taps of an axis and the odd ones are each a dilated filter with the same centre, so no part needs padding of its own.
"""

from __future__ import annotations

from collections.abc import Container

import numpy as np

from qtool.model import ArrayBuffer, Graph, Operator, Tensor, constant
from qtool.transforms.editing import replace_operators, with_versions
from qtool.transforms.legalize.windows import dilations, strides

MOST_DEPTHWISE_TAPS = 25
_DILATED = 2  # the version that has dilations

Taps = tuple[range, range]  # rows and columns


def parts_of(op: Operator) -> list[Taps]:
    """Empty if it needs no split, or has none."""
    if op.kind != "DEPTHWISE_CONV_2D" or op.options.get("padding", "SAME") != "SAME" or len(op.operand(1).shape) != 4:
        return []
    _, height, width, channels = op.operand(1).shape
    if height * width <= MOST_DEPTHWISE_TAPS or op.operand(0).shape[-1:] != (channels,):
        return []

    def halves(axis: int, across: int) -> list[range]:
        taps = range((height, width)[axis])
        # Padding is never negative, so a part that spans less than the stride would be off centre.
        is_centred = len(taps) % 2 and (len(taps) - 3) * dilations(op)[axis] + 1 >= strides(op)[axis]
        return [taps[::2], taps[1::2]] if is_centred and len(taps) * across > MOST_DEPTHWISE_TAPS else [taps]

    parts = [(rows, columns) for rows in halves(0, width) for columns in halves(1, len(rows))]
    return parts if all(len(rows) * len(columns) <= MOST_DEPTHWISE_TAPS for rows, columns in parts) else []


def split_filters(graph: Graph, layers: Container[Operator]) -> None:
    """Of those with float activations. Each part keeps its codes, so the sum is the same."""
    producers, replacements = graph.producers(), {}
    for op in (op for op in graph.operators if op in layers):
        unpacking = producers.get(op.operand(1))
        stored = unpacking.operand(0) if unpacking and unpacking.kind == "DEQUANTIZE" else op.operand(1)
        if stored.is_constant and stored.dtype != "int4" and (unpacking or stored.dtype == "float32"):
            replacements[op] = with_versions(in_parts(op, unpacking))
    replace_operators(graph, replacements)


def in_parts(op: Operator, unpacking: Operator | None = None) -> list[Operator]:
    """`unpacking` is the DEQUANTIZE of its filter, if it has one."""
    stored, steps = unpacking.operand(0) if unpacking else op.operand(1), list[Operator]()
    zeros, total = constant("zeros", np.zeros(stored.shape[-1])), None

    def add(step: Operator, like: Tensor) -> Tensor:
        step.outputs = [like.replace(name=f"{op.name}/{len(steps)}", data=None, origin=None)]
        steps.append(step)
        return step.outputs[0]

    for rows, columns in parts_of(op):
        values = np.ascontiguousarray(stored.array()[:, rows][:, :, columns])
        weights = stored.replace(shape=values.shape, shape_signature=None, data=ArrayBuffer(values), origin=None)
        if unpacking:
            weights = add(unpacking.replace(inputs=[weights]), Tensor("", values.shape, has_rank=True))
        down, across = (dilation * taps.step for dilation, taps in zip(dilations(op), (rows, columns), strict=True))
        options = {"dilation_h_factor": down, "dilation_w_factor": across, "fused_activation_function": "NONE"}
        bias = zeros if total else op.input(2) or zeros
        layer = op.replace(inputs=[op.operand(0), weights, bias], options=op.options | options, version=_DILATED)
        part = add(layer, op.outputs[0])
        total = add(Operator("ADD", [total, part], []), part) if total else part
    steps[-1].outputs, steps[-1].options = op.outputs, {"fused_activation_function": op.activation}
    return steps
