"""Lets what lies between two one-dimensional convolutions keep their four axes.

PyTorch's exports transpose and squeeze each result, apply its activation, and undo both. With four axes throughout,
the pass for channels last removes those steps.
"""

from __future__ import annotations

from collections.abc import Set
from dataclasses import replace

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait
from qtool.operators.pointwise import can_apply
from qtool.transforms.canonicalize.channels_last import adopt_if_fewer_moves, use_channels_last
from qtool.transforms.canonicalize.merge_reshapes import merge_reshapes
from qtool.transforms.editing import derived, has_constant_parameters, has_fixed_shape
from qtool.transforms.layers import with_values
from qtool.transforms.statistics import Statistics


def sequences_as_images(graph: Graph, stats: Statistics, keep: Set[Tensor], named: Set[str]) -> None:
    """Call it once activations are recognized, since it may move only some steps of one."""
    if len(operators := _ahead_of_squeezes(graph, stats, keep)) > len(graph.operators):
        result = replace(graph, operators=[op.replace() for op in operators])
        result.tidy()
        merge_reshapes(result, keep)
        use_channels_last(result, stats, keep, named)
        adopt_if_fewer_moves(graph, result, named)


def _ahead_of_squeezes(graph: Graph, stats: Statistics, keep: Set[Tensor]) -> list[Operator]:
    """The graph's operators, with those that work on each value of a squeezed image moved ahead of the squeeze."""
    images: dict[Tensor, Tensor] = {}  # of [batch, channels, length], with an axis of one before or behind the length
    squeezes: dict[tuple[int, ...], Operator] = {}  # by the image's shape; unlike a RESHAPE, they may suit any length
    operators = []
    for op in graph.operators:
        if _squeezes(op):
            images[op.outputs[0]], squeezes[op.operand(0).shape] = op.operand(0), op
        elif (shape := _shape_as_image(op, images)) and (result := op.outputs[0]) not in keep:
            inputs = [_with_four_axes(x, shape) if x.is_constant else images[x] for x in op.operands]
            images[result] = derived(result, "image", shape)
            stats.set_like(result, images[result], same_channels=False)
            operators.append(op.replace(inputs=list(inputs), outputs=[images[result]]))
            op = squeezes[shape].replace(inputs=[images[result], *squeezes[shape].inputs[1:]], outputs=[result])
        operators.append(op)
    return operators


def _squeezes(op: Operator) -> bool:
    if not (has_trait(op, Trait.RESHAPES) and has_constant_parameters(op)):
        return False
    x, result = op.operand(0), op.outputs[0]
    is_plain = x.dtype == "float32" and not x.is_constant and has_fixed_shape(x) and has_fixed_shape(result)
    has_ranks = len(x.shape) == 4 and len(result.shape) == 3
    return is_plain and has_ranks and 1 in x.shape[2:] and x.shape[:2] == result.shape[:2]


def _shape_as_image(op: Operator, images: dict[Tensor, Tensor]) -> tuple[int, ...] | None:
    computed = [x for x in op.operands if not x.is_constant]
    if not (can_apply(op.kind) and computed and all(x in images for x in computed)) or op.kind == "SELECT":
        return None
    shapes = {images[x].shape for x in computed}
    is_same = op.outputs[0].dtype == "float32" and op.outputs[0].declared_shape == computed[0].shape
    return shapes.pop() if len(shapes) == 1 and is_same else None


def _with_four_axes(values: Tensor, image: tuple[int, ...]) -> Tensor:
    if values.size == 1:
        return values
    batch, channels, length = (1, 1, *values.shape)[-3:]
    sides = (1, length) if image[2] == 1 else (length, 1)
    return with_values(values, values.array().reshape(batch, channels, *sides))
