"""Writes a CONV_3D as a CONV_2D, which has integer kernels, and which XNNPACK and devices take.

Each frame becomes an image of the batch, with the frames that its filter spans joined as channels.
"""

from __future__ import annotations

from collections.abc import Sequence, Set
from typing import Any

import numpy as np

from qtool.model import Graph, Operator, Tensor, constant
from qtool.transforms.editing import Shape, derived, integers, reshape, splice
from qtool.transforms.layers import is_float_constant, transposed
from qtool.transforms.statistics import Statistics

_ALL_BUT_TIME = 0b1101  # of a STRIDED_SLICE's axes


def flatten_volumes(graph: Graph, stats: Statistics, keep: Set[Tensor]) -> dict[Tensor, Tensor]:
    """Returns the result of each new layer, with that of the CONV_3D which it stands in for."""
    sources = {}

    def spelled(op: Operator) -> list[Operator] | None:
        if op.kind != "CONV_3D" or op.outputs[0] in keep or not all(map(is_float_constant, op.operands[1:])):
            return None
        are_known = all(len(t.shape) == 5 and -1 not in t.declared_shape[1:] for t in (op.operand(0), op.outputs[0]))
        if not are_known or op.operand(0).is_constant:
            return None
        steps = _Spelling(op, stats).operators()
        sources[steps[-1].operand(0)] = op.outputs[0]
        return steps

    splice(graph, spelled)
    return sources


class _Spelling:
    """The batch may stay open."""

    def __init__(self, op: Operator, stats: Statistics) -> None:
        self._op, self._stats, self._steps = op, stats, list[Operator]()

    def operators(self) -> list[Operator]:
        op, x, result = self._op, self._op.operand(0), self._op.outputs[0]
        taps, rows, columns, channels, units = op.operand(1).shape
        joined = x if taps == 1 and op.options.get("stride_d", 1) == 1 else self._joined_frames(taps)
        count = result.shape[0] * result.shape[1]
        images = self._reshaped(joined, (count, *x.shape[2:4], taps * channels))
        weights = transposed(op.operand(1), (4, 1, 2, 0, 3))
        weights = weights.replace(shape=(units, rows, columns, taps * channels), shape_signature=None)
        options = {key: value for key, value in op.options.items() if key not in ("stride_d", "dilation_d_factor")}
        bias = op.input(2) or constant(f"{op.name}/bias", np.zeros(units))
        frames = self._tensor((count, *result.shape[2:]), result)
        return [*self._steps, Operator("CONV_2D", [images, weights, bias], [frames], options), reshape(frames, result)]

    def _joined_frames(self, taps: int) -> Tensor:
        x, options, kept = self._op.operand(0), self._op.options, self._op.outputs[0].shape[1]
        batch, frames, height, width, channels = x.shape
        stride, dilation = options.get("stride_d", 1), options.get("dilation_d_factor", 1)
        span, rest = (kept - 1) * stride + 1, (height * width, channels)
        clip = self._reshaped(x, (batch, frames, *rest))
        if (missing := span + (taps - 1) * dilation - frames) > 0:
            amounts = [[0, 0], [missing // 2, missing - missing // 2], [0, 0], [0, 0]]
            clip = self._add("PAD", [clip, integers("amounts", amounts)], (batch, frames + missing, *rest))

        def shifted(start: int) -> Tensor:
            limits = [0, start, 0, 0], [0, start + span, 0, 0], [1, stride, 1, 1]
            inputs = [clip, *(integers("limits", each) for each in limits)]
            return self._add("STRIDED_SLICE", inputs, (batch, kept, *rest), end_mask=_ALL_BUT_TIME)

        parts = [shifted(tap * dilation) for tap in range(taps)]
        shape = batch, kept, height * width, taps * channels
        return self._add("CONCATENATION", parts, shape, axis=3) if taps > 1 else parts[0]

    def _reshaped(self, x: Tensor, shape: Shape) -> Tensor:
        self._steps.append(reshape(x, self._tensor(shape, self._op.operand(0))))
        return self._steps[-1].outputs[0]

    def _add(self, kind: str, inputs: Sequence[Tensor], shape: Shape, **options: Any) -> Tensor:
        self._steps.append(Operator(kind, list(inputs), [self._tensor(shape, self._op.operand(0))], options))
        return self._steps[-1].outputs[0]

    def _tensor(self, shape: Shape, like: Tensor) -> Tensor:
        tensor = derived(self._op.outputs[0], f"frames{len(self._steps)}", shape)
        tensor.shape_signature = (-1, *shape[1:]) if like.declared_shape[0] == -1 else None
        self._stats.set_like(like, tensor, same_channels=shape[-1] == like.shape[-1])
        return tensor
