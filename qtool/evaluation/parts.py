"""The pieces of a model's result that are judged separately."""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of

MOST_QUANTITIES = 16  # more are features or classes, which are read together


class Step(NamedTuple):
    """From an operator's output to one of its inputs."""

    op: Operator
    where: tuple[Any, ...]  # a window, or the order of axes that undoes a transposition


class Part(NamedTuple):
    """An output, or what one input of a concatenation puts into it. A small part can die unnoticed in the whole."""

    name: str
    output: int
    steps: tuple[Step, ...] = ()  # from the output inwards
    column: int | None = None  # for one column of an output whose columns are in unlike units
    span: tuple[int, int] | None = None  # of its columns, where rows were picked after the concatenation

    @property
    def is_whole(self) -> bool:
        return not self.steps and self.column is None and self.span is None

    def of(self, outputs: list[Array]) -> Array:
        values = outputs[self.output]
        if self.column is not None and values.ndim and self.column < values.shape[-1]:
            return values[..., self.column]
        if self.span and values.ndim:
            return values[..., slice(*self.span)]
        for op, where in self.steps:
            shape = op.outputs[0].shape
            if values.shape != shape:
                # Only the batch axis may have grown; with other dynamic shapes the parts cannot be told apart.
                if not shape or not math.prod(shape[1:]) or values.size % math.prod(shape[1:]):
                    return values
                values = values.reshape(-1, *shape[1:])
            if op.kind == "TRANSPOSE":
                values = values.transpose(where)
            elif has_trait(op, Trait.JOINS):
                values = values[where]
            elif values.shape == shape:
                values = _as_input(op, where, values)
            else:
                return values
        return values


def output_parts(graph: Graph) -> list[Part]:
    """Each output, followed by its parts if it is a concatenation, however nested, reshaped, cut or padded."""
    producers = graph.producers()

    def parts_within(tensor: Tensor, whole: Part, depth: int) -> list[Part]:
        op = producers.get(tensor)
        while op and has_trait(op, Trait.RESHAPES | Trait.CONVERTS):
            op = producers.get(op.operand(0))
        if op and (where := _inverse_order(op) if op.kind == "TRANSPOSE" else cut_window(op)):
            return parts_within(op.operand(0), whole._replace(steps=(*whole.steps, Step(op, where))), depth)
        if not op or not has_trait(op, Trait.JOINS) or len(op.inputs) < 2 or not depth:
            return []
        shape = op.outputs[0].shape
        if not shape or any(len(t.shape) != len(shape) - (op.kind == "PACK") for t in op.operands):
            return []
        found, axis, end = [], op.options.get("axis", 0) % len(shape), 0
        for source in op.operands:
            start, end = end, end + (1 if op.kind == "PACK" else source.shape[axis])
            if source.size and not source.is_constant:
                step = Step(op, (slice(None),) * axis + (slice(start, end),))
                part = Part(source.name, whole.output, (*whole.steps, step))
                found += [part, *parts_within(source, part, depth - 1)]
        return found

    parts = []
    for position, tensor in enumerate(graph.outputs):
        whole = Part(tensor.name, position)
        parts += [whole, *(parts_within(tensor, whole, depth=3) or _parts_of_picked_rows(tensor, whole, producers))]
    return parts


def _parts_of_picked_rows(tensor: Tensor, whole: Part, producers: Mapping[Tensor, Operator]) -> list[Part]:
    """Where a computed GATHER or PAD hides the concatenation, its parts are still the output's columns."""
    widths, op = set[int](), producers.get(tensor)
    while op and has_trait(op, Trait.RESHAPES | Trait.CONVERTS | Trait.CUTS | Trait.PADS):
        if op.kind == "GATHER" and op.options.get("axis", 0) in (-1, len(op.operand(0).shape) - 1):
            return []
        widths.update(op.outputs[0].declared_shape[-1:])
        op = producers.get(op.operand(0))
    if not op or op.kind != "CONCATENATION" or not (shape := op.outputs[0].declared_shape):
        return []
    if op.options.get("axis", 0) not in (-1, len(shape) - 1) or shape[-1] < 0 or not widths <= {shape[-1], -1}:
        return []
    spans = itertools.pairwise(itertools.accumulate((source.shape[-1] for source in op.operands), initial=0))
    return [Part(t.name, whole.output, span=s) for t, s in zip(op.operands, spans, strict=True) if not t.is_constant]


def ends_in_linear_layer(graph: Graph, tensor: Tensor, moves: Trait = Trait.RESHAPES) -> bool:
    """Whether the values come from a layer with no activation, at most scaled and shifted since."""
    producers = graph.producers()
    op = producers.get(tensor)
    while op and op.activation == "NONE" and has_trait(op, moves | Trait.CONVERTS | Trait.ARITHMETIC):
        whole = [source for source in op.operands if source.size == op.outputs[0].size]
        op = next(filter(None, map(producers.get, op.operands[:1] if has_trait(op, moves) else whole)), None)
    return op is not None and record_of(op).is_layer and op.activation == "NONE"


def output_columns(graph: Graph, position: int) -> list[Part]:
    """The columns of an output that may be a table of quantities: a few, from a layer with no activation."""
    tensor = graph.outputs[position]
    width = tensor.declared_shape[-1] if tensor.shape and ends_in_linear_layer(graph, tensor) else 0
    return [
        Part(f"{tensor.name}[{at}]", position, column=at) for at in range(width if 1 < width <= MOST_QUANTITIES else 0)
    ]


def _inverse_order(transpose: Operator) -> tuple[int, ...] | None:
    order, rank = transpose.operand(1), len(transpose.outputs[0].shape)
    is_known = rank and order.is_constant and order.shape == (rank,)
    return tuple((order.array() % rank).argsort().tolist()) if is_known else None


def _as_input(op: Operator, window: tuple[Any, ...], values: Array) -> Array:
    """Undoes a cut or a padding. What was cut away comes back as zeros, which add neither signal nor error."""
    if has_trait(op, Trait.PADS):
        return np.asarray(values[window])
    whole = np.zeros(op.operand(0).shape, values.dtype)
    whole[window] = values.reshape(whole[window].shape)
    return whole


def cut_window(op: Operator) -> tuple[Any, ...] | None:
    """Where the output of a cut lies in its input, or the input of a padding in its output. None if that can vary."""
    if not has_trait(op, Trait.CUTS | Trait.PADS) or op.options.get("batch_dims") or op.options.get("offset"):
        return None
    inner, outer = op.outputs[0], op.operand(0)
    if has_trait(op, Trait.PADS):
        inner, outer = outer, inner
    if not (inner.size and outer.shape and all(tensor.is_constant for tensor in op.operands[1:])):
        return None
    first = op.operand(1).array().reshape(-1).tolist()
    window: list[Any]
    if op.kind == "GATHER":
        window = [slice(None)] * (op.options.get("axis", 0) % len(outer.shape)) + [first]
    elif op.kind == "STRIDED_SLICE":
        from qtool.transforms.channels.layouts import strided_indices

        window = strided_indices(op, len(outer.shape))
    else:
        starts = first if op.kind == "SLICE" else first[::2]
        window = [slice(start, start + size) for start, size in zip(starts, inner.shape, strict=False)]
    try:
        fits = np.broadcast_to(False, outer.shape)[tuple(window)].size == inner.size
    except (IndexError, TypeError, ValueError):  # the model is damaged, which LiteRT will say
        return None
    return tuple(window) if fits else None
