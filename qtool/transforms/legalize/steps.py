"""Builds the operators that stand in for one that a device would get wrong."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from qtool.model import Operator, Tensor, constant
from qtool.model.names import readable
from qtool.operators import Range, record_of
from qtool.transforms.editing import Shape, reduced_shape, resized
from qtool.transforms.layers import with_values
from qtool.transforms.statistics import Statistics

MOST_AXES = 4  # what every device takes


class Steps:
    """Each new tensor gets its range from the tensor that it is `like`, or has it given."""

    def __init__(self, op: Operator, stats: Statistics) -> None:
        self.op, self.stats = op, stats
        self.operators: list[Operator] = []

    def add(
        self, kind: str, inputs: Sequence[Tensor | None], shape: Shape, like: Tensor | Range | None, **options: Any
    ) -> Tensor:
        result = self._result(kind, shape, like)
        self.operators.append(Operator(kind, list(inputs), [result], options))
        return result

    def each(self, kind: str, *operands: Tensor | float) -> Tensor:
        """An elementwise operator whose result has no range."""
        name = f"{self.op.name}/number_{len(self.operators)}"
        inputs = [x if isinstance(x, Tensor) else constant(name, x) for x in operands]
        return self.add(kind, inputs, np.broadcast_shapes(*(x.shape for x in inputs)), None)

    def reduce(self, kind: str, x: Tensor, axes: Sequence[int], like: Tensor | Range | None = None) -> Tensor:
        return self.add(kind, [x, self.integers(axes)], reduced_shape(x.shape, axes), like, keep_dims=True)

    def again(self, inputs: Sequence[Tensor | None], shape: Shape, **options: Any) -> Tensor:
        """The operator itself, on other operands."""
        original = self.op.outputs[0]
        result = self._result(self.op.kind, shape, original)
        if original in self.stats.floors:
            self.stats.floors[result] = self.stats.floors[original]
        step = self.op.replace(inputs=list(inputs), outputs=[result], options=self.op.options | options)
        if result.dtype == "float32" and len(shape) <= MOST_AXES < len(original.shape) and not record_of(step).weights:
            step.version = 1  # its own stood for five axes, and a GPU goes by that
        self.operators.append(step)
        return result

    def integers(self, values: Any) -> Tensor:
        """Under a short name, since a few hundred long ones can outweigh the weights."""
        return constant(f"{readable(self.op.name)}/parameter_{len(self.operators)}", values, "int32")

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        if x.shape == shape:
            return x
        if x.is_constant:
            return with_values(x, x.array().reshape(shape))
        return self.add("RESHAPE", [x, self.integers(shape)], shape, x)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        if x.is_constant:
            return with_values(x, x.array().transpose(order))
        return self.add("TRANSPOSE", [x, self.integers(order)], tuple(x.shape[axis] for axis in order), x)

    def adjoint(self, x: Tensor) -> Tensor:
        """With its last two axes swapped."""
        *batch, rows, columns = range(len(x.shape))
        return self.transpose(x, [*batch, columns, rows])

    def join(self, parts: Sequence[Tensor], axis: int, like: Tensor) -> Tensor:
        shape = resized(parts[0].shape, axis, sum(part.shape[axis] for part in parts))
        return self.add("CONCATENATION", parts, shape, like, axis=axis) if len(parts) > 1 else parts[0]

    def cut(self, x: Tensor, spans: dict[int, range]) -> Tensor:
        """Keeps these indices of these axes."""
        spans = {axis: span for axis, span in spans.items() if span != range(x.shape[axis])}
        if len(x.shape) > MOST_AXES:
            for axis, span in spans.items():
                part = self.cut(self.reshape(x, around(x.shape, axis)), {1: span})
                x = self.reshape(part, resized(x.shape, axis, len(span)))
            return x
        if not spans:
            return x
        every = [spans.get(axis, range(size)) for axis, size in enumerate(x.shape)]
        limits = zip(*((span.start, span.stop, span.step) for span in every), strict=True)
        to_the_start = sum(1 << axis for axis, span in enumerate(every) if span.stop < 0)  # -1 would mean the last
        shape = tuple(map(len, every))
        return self.add("STRIDED_SLICE", [x, *map(self.integers, limits)], shape, x, end_mask=to_the_start)

    def take(self, x: Tensor, axis: int, indices: Sequence[int]) -> Tensor:
        """These indices of an axis, with one slice for each run of neighbours."""
        slices = {run: self.cut(x, {axis: run}) for run in dict.fromkeys(runs_of(indices))}
        return self.join([slices[run] for run in runs_of(indices)], axis, x)

    def repeat(self, x: Tensor, axis: int, count: int) -> Tensor:
        """By doubling, since devices join only a few tensors at once."""
        if count == 1:
            return x
        half = self.repeat(x, axis, count // 2)
        return self.join([half, half, *[x] * (count % 2)], axis, x)

    def finish(self, *results: Tensor) -> list[Operator]:
        """These hold the values of the operator's outputs, in any shape."""
        for result, output in zip(results, self.op.outputs, strict=True):
            is_read = any(result in step.inputs for step in self.operators)
            source = next((step for step in self.operators if result in step.outputs), None)
            if source and result.shape == output.shape and not is_read:
                source.outputs = [output]
            else:
                self.operators.append(Operator("RESHAPE", [result, self.integers(output.shape)], [output]))
        return self.operators

    def _result(self, kind: str, shape: Shape, like: Tensor | Range | None) -> Tensor:
        result = Tensor(f"{self.op.name}/{kind.lower()}_{len(self.operators)}", tuple(shape), has_rank=True)
        if isinstance(like, Tensor):
            result.dtype, result.quantization = like.dtype, like.quantization
            if like.dtype == "float32":
                self.stats.set_like(like, result, same_channels=False)
        else:
            self.stats.set_range(result, like)
        return result


# It returns None where it cannot help.
RewritePattern = Callable[[Steps, Operator], list[Operator] | None]


def runs_of(indices: Sequence[int]) -> list[range]:
    runs: list[range] = []
    for index in indices:
        runs.append(range(runs.pop().start if runs and runs[-1].stop == index else index, index + 1))
    return runs


def around(shape: Shape, axis: int) -> Shape:
    """Three axes: all those before this one, itself, and all those after."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])
