"""Cuts a decoder's caches down to the slots that a passage fills. The rest are masked, so the logits stay the same.

A cache may be as long as the model is wide, so its axis is followed from operator to operator, and never told by its
size. If it reaches an operator that has no rule here, the caches stay as they are.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qtool.model import Model, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.editing import derived, integers, resized
from qtool.workloads.language.ports import Ports


class _NoRule(Exception):
    pass


def sequence_axes(ports: Ports) -> dict[Tensor, int]:
    """Of each cache that a call writes a few slots of. A recurrent state has none."""
    axes = {}
    for op in ports.graph.operators:
        if op.kind == "DYNAMIC_UPDATE_SLICE" and (cache := op.operand(0)) in ports.caches:
            longer = np.flatnonzero(np.not_equal(cache.shape, op.operand(1).shape))
            if len(longer) == 1:
                axes[cache] = int(longer[0])
    return axes


def shorten_caches(model: Model, signatures: Sequence[Ports], context: int, kept: int) -> None:
    """Those of `context` slots get `kept`, in all these signatures or in none."""
    if context <= kept:
        return
    inline_composites(model, lambda op: any(len(t.shape) > 3 and max(t.shape) >= context for t in op.operands))
    try:
        cuts = [_Cut(ports, context, kept) for ports in signatures]
    except _NoRule:
        return
    if all(cut.caches == cuts[0].caches for cut in cuts):
        for cut in cuts:
            cut.apply()


class _Cut:
    """A long axis begins with the cache's slots. A call's own tokens may follow them."""

    def __init__(self, ports: Ports, context: int, kept: int) -> None:
        self._graph, self._context, self._kept = ports.graph, context, kept
        self._axes = {cache: axis for cache, axis in sequence_axes(ports).items() if cache.shape[axis] == context}
        self.caches = {name for name, tensor in ports.signature.inputs.items() if tensor in self._axes}
        if not self.caches:
            raise _NoRule
        for mask in ports.masks.values():
            if mask.tensor.shape[-1] - mask.is_appended * ports.length == context:
                self._axes[mask.tensor] = len(mask.tensor.shape) - 1
        self._shortened: dict[tuple[Tensor, int], Tensor] = {}
        self._steps: list[tuple[Operator, list[Tensor | None]]] = []  # each operator, with its new inputs
        for op in ports.graph.operators:
            inputs = list(op.inputs)
            if any(tensor in self._axes for tensor in op.operands) and (axis := self._follow(op, inputs)) is not None:
                self._axes[op.outputs[0]] = axis
            self._steps.append((op, inputs))
        if any(self._axes.get(cache) != self._axes.get(written) for cache, written in ports.caches.items()):
            raise _NoRule

    def apply(self) -> None:
        for op, inputs in self._steps:
            op.inputs = inputs
            if op.kind == "RESHAPE" and op.outputs[0] in self._axes:
                op.options.pop("new_shape", None)
        for tensor, axis in self._axes.items():
            tensor.shape, tensor.shape_signature = self._short_shape(tensor, axis), None
        self._graph.operators = [op for op, _ in self._steps]
        self._graph.tidy()

    def _short_shape(self, tensor: Tensor, axis: int) -> tuple[int, ...]:
        return resized(tensor.shape, axis, tensor.shape[axis] - self._context + self._kept)

    def _follow(self, op: Operator, inputs: list[Tensor | None]) -> int | None:
        """The long axis of the result, if it has one. `inputs` are edited to suit."""
        position, long = next((at, tensor) for at, tensor in enumerate(op.inputs) if tensor in self._axes)
        assert long is not None
        axis, result = self._axes[long], op.outputs[0]
        is_only_first = position == 0 and self._axes.keys().isdisjoint(op.operands[1:])
        if op.kind == "BATCH_MATMUL":
            return self._product(op, inputs)
        if op.kind == "CONCATENATION" and op.options.get("axis", 0) % len(result.shape) == axis:
            if is_only_first:
                return axis
        elif _is_aligned(op):
            from_end = axis - len(long.shape)
            for at, tensor in enumerate(op.operands):
                if tensor in self._axes or (len(tensor.shape) >= -from_end and tensor.shape[from_end] > 1):
                    inputs[at] = self._short(tensor, len(tensor.shape) + from_end)
            return len(result.shape) + from_end
        elif is_only_first and op.kind == "DYNAMIC_UPDATE_SLICE" and op.operand(1).shape[axis] <= self._kept:
            return axis
        elif is_only_first and all(tensor.is_constant for tensor in op.operands[1:]):
            return self._moved(op, inputs, axis)
        raise _NoRule

    def _moved(self, op: Operator, inputs: list[Tensor | None], axis: int) -> int | None:
        source, result = op.operand(0), op.outputs[0]
        if op.kind == "TRANSPOSE":
            return list(op.operand(1).array() % len(source.shape)).index(axis)
        if op.kind == "RESHAPE":
            for new, size in enumerate(result.shape):
                if size == source.shape[axis] and math.prod(result.shape[:new]) == math.prod(source.shape[:axis]):
                    inputs[1:] = [integers(f"{op.name}/shape", self._short_shape(result, new))]
                    return new
        if op.kind == "SLICE":
            begin = tuple(op.operand(1).array())
            if begin[axis] == 0 and result.shape[axis] >= self._context:
                inputs[1:] = integers(f"{op.name}/begin", begin), integers(op.name, self._short_shape(result, axis))
                return axis
            if begin[axis] >= self._context:
                begin = resized(begin, axis, begin[axis] - self._context + self._kept)
                inputs[1:] = integers(f"{op.name}/begin", begin), integers(op.name, result.shape)
                return None
        raise _NoRule

    def _product(self, op: Operator, inputs: list[Tensor | None]) -> int | None:
        (left, right), rank = op.operands, len(op.outputs[0].shape)
        summed = (
            len(left.shape) - 1 - bool(op.options.get("adj_x")),
            len(right.shape) - 2 + bool(op.options.get("adj_y")),
        )
        axes = self._axes.get(left), self._axes.get(right)
        if axes[0] == summed[0] or axes[1] == summed[1]:
            inputs[:] = map(self._short, op.operands, summed)
            return None
        if axes[0] is None and axes[1] in (len(right.shape) - 2, len(right.shape) - 1):
            return rank - 1
        if axes[1] is None and axes[0] in (len(left.shape) - 2, len(left.shape) - 1):
            return rank - 2
        raise _NoRule

    def _short(self, tensor: Tensor, axis: int) -> Tensor:
        """What does not follow from a cache, such as a mask that the graph computes, is cut where it meets one."""
        if tensor in self._axes:
            if self._axes[tensor] != axis:
                raise _NoRule
            return tensor
        if (tensor, axis) not in self._shortened:
            slots = integers(f"{tensor.name}/slots", [*range(self._kept), *range(self._context, tensor.shape[axis])])
            short = self._shortened[tensor, axis] = derived(tensor, "short", self._short_shape(tensor, axis))
            self._steps.append((Operator("GATHER", [tensor, slots], [short], {"axis": axis}), [tensor, slots]))
        return self._shortened[tensor, axis]


def _is_aligned(op: Operator) -> bool:
    """Whether the last axes of each operand are those of the result."""
    others = ("SOFTMAX", "CAST", "SELECT_V2", "LOGICAL_AND", "LOGICAL_OR", "LOGICAL_NOT", "DIV", "CONCATENATION")
    return op.kind in others or has_trait(op, Trait.ARITHMETIC | Trait.ACTIVATION | Trait.COMPARES)
