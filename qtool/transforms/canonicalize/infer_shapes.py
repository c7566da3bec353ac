"""Works out the shapes that follow from those of a model's inputs, and the values that follow from shapes."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from qtool.model import Array, ArrayBuffer, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.transforms.editing import Shape, has_fixed_shape

# A larger result stays an operator, or the file would grow. A larger constant is not copied to find a shape.
MAX_FOLDED = 1 << 14
_LIST_PREFIX = "FlexTensorList"


@dataclass(eq=False)
class TensorList:
    """One of TensorFlow's lists, through all its versions. Its element's shape may come from a later write."""

    length: int
    element: Shape | None = None
    dtype: str | None = None
    is_ragged: bool = False

    def hold(self, element: Shape | None, dtype: str) -> None:
        self.is_ragged |= element is None or self.element not in (None, element)
        self.element, self.dtype = element, dtype

    def as_tensor(self) -> tuple[str, Shape] | None:
        """The type and shape of its elements when stacked."""
        if self.is_ragged or self.dtype is None or self.element is None:
            return None
        return self.dtype, (self.length, *self.element)


class Fact(NamedTuple):
    """What is known of a tensor before any run."""

    shape: Shape | None = None
    values: Array | None = None
    items: TensorList | None = None


# The facts about each output of an operator whose operands have fixed shapes. It returns too few if it cannot tell.
Probe = Callable[[Operator], Sequence[Fact]]


def list_action(op: Operator) -> str | None:
    """Such as "Reserve" for FlexTensorListReserve."""
    return op.custom_code.removeprefix(_LIST_PREFIX) if op.custom_code.startswith(_LIST_PREFIX) else None


def _declared(tensor: Tensor) -> Fact:
    """Files give a tensor of unknown rank the shape of a scalar."""
    is_known = has_fixed_shape(tensor) and (tensor.shape or tensor.has_rank or tensor.is_constant)
    return Fact(tensor.shape if is_known and tensor.dtype != "variant" else None)


class Inference:
    """Follows graphs operator by operator, and gathers `facts`."""

    def __init__(self, probe: Probe) -> None:
        self._probe = probe
        self.facts: dict[Tensor, Fact] = {}

    def run(self, graph: Graph, inputs: Sequence[Fact]) -> list[Fact]:
        self._note(graph.inputs, inputs)
        for op in graph.operators:
            self._note(op.outputs, self._results(op, [self._fact(tensor) for tensor in op.operands]))
        return [self._fact(tensor) for tensor in graph.outputs]

    def _note(self, tensors: Sequence[Tensor], facts: Sequence[Fact]) -> None:
        for tensor, fact in zip(tensors, facts if len(facts) == len(tensors) else [Fact()] * len(tensors), strict=True):
            self.facts[tensor] = fact if fact.shape is not None or fact.items else _declared(tensor)

    def _fact(self, tensor: Tensor) -> Fact:
        is_plain_array = tensor.dtype not in ("string", "variant", "resource") and not tensor.sparsity
        if tensor.is_constant and tensor.size <= MAX_FOLDED and is_plain_array:
            return Fact(tensor.shape, tensor.array())
        return self.facts.get(tensor) or _declared(tensor)

    def _results(self, op: Operator, operands: list[Fact]) -> Sequence[Fact]:
        if op.kind == "WHILE":
            return self._loop(op, operands)
        if op.kind == "IF":
            first, second = (self.run(graph, operands[1:]) for graph in op.subgraphs.values())
            return list(map(_common, first, second))
        if action := list_action(op):
            return _list_results(op, action, operands)
        if op.subgraphs or has_trait(op, Trait.OPAQUE | Trait.STATEFUL) or any(f.shape is None for f in operands):
            return []
        if op.kind in ("SHAPE", "ZEROS_LIKE"):
            shape, dtype = operands[0].shape or (), op.outputs[0].dtype
            values = np.array(shape, dtype) if op.kind == "SHAPE" else np.zeros(shape, dtype)
            return [Fact(values.shape, values if values.size <= MAX_FOLDED else None)]
        folds = all(fact.values is not None for fact in operands) and not has_trait(op, Trait.RANDOM | Trait.CONVERTS)
        as_stored = all(fact.shape == tensor.shape for tensor, fact in zip(op.operands, operands, strict=True))
        if as_stored and not folds and all(_declared(tensor).shape is not None for tensor in op.outputs):
            return []
        return [
            fact if folds and math.prod(fact.shape or ()) <= MAX_FOLDED else Fact(fact.shape)
            for fact in self._probe(self._standing_alone(op))
        ]

    def _standing_alone(self, op: Operator) -> Operator:
        def fixed(tensor: Tensor) -> Tensor:
            shape, values, _ = self._fact(tensor)
            data = tensor.data if tensor.is_constant or values is None else ArrayBuffer(values)
            return tensor.replace(shape=shape, shape_signature=None, data=None if values is None else data)

        return op.replace(inputs=[tensor and fixed(tensor) for tensor in op.inputs])

    def _loop(self, op: Operator, operands: list[Fact]) -> list[Fact]:
        """Starts from what is known of the operands, and forgets whatever an iteration changes."""
        body = op.subgraphs["body_subgraph_index"]
        slots = [
            fact if given is returned else fact._replace(values=None)
            for fact, given, returned in zip(operands, body.inputs, body.outputs, strict=True)
        ]
        while True:
            kept = list(map(_common, slots, self.run(body, slots)))
            if all((a.shape, a.items) == (b.shape, b.items) for a, b in zip(slots, kept, strict=True)):
                self.run(op.subgraphs["cond_subgraph_index"], slots)
                return kept
            slots = kept


def _common(first: Fact, second: Fact) -> Fact:
    shape = first.shape if first.shape == second.shape else None
    return Fact(shape, None, first.items if first.items is second.items else None)


def _list_results(op: Operator, action: str, operands: list[Fact]) -> list[Fact]:
    first = operands[0]
    if action == "Reserve" and operands[1].values is not None:
        is_whole = first.values is not None and first.values.ndim == 1 and (first.values >= 0).all()
        element = tuple(first.values.tolist()) if first.values is not None and is_whole else None
        return [Fact(items=TensorList(int(operands[1].values.item()), element))]
    if action == "FromTensor" and first.shape:
        return [Fact(items=TensorList(first.shape[0], first.shape[1:], op.operand(0).dtype))]
    if not (items := first.items):
        return []
    if action == "SetItem":
        items.hold(operands[2].shape, op.operand(2).dtype)
        return [first]
    if action == "Length":
        return [Fact((), np.array(items.length, np.int32))]
    if action in ("GetItem", "Stack") and items.element is not None:
        return [Fact(items.element if action == "GetItem" else (items.length, *items.element))]
    return []
