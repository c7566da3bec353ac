"""Folds batch normalization and activation functions into the operator before them.

Each tensor that disappears is one rounding less, and a fused ReLU spends no codes on negative values.
"""

from __future__ import annotations

import math
from collections.abc import Set

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms import layers
from qtool.transforms.statistics import Statistics


def fuse(graph: Graph, stats: Statistics, keep: Set[Tensor] = frozenset()) -> None:
    """The tensors in `keep` stay as they are."""
    readers, visible = graph.consumers(), {*keep, *graph.outputs}
    absorbed: set[Operator] = set()

    def sole_reader(op: Operator) -> Operator | None:
        tensor = op.outputs[0]
        return readers[tensor][0] if len(readers[tensor]) == 1 and tensor not in visible else None

    for op in graph.operators:
        if (
            op in absorbed
            or not (has_trait(op, Trait.FUSES_ACTIVATION) or record_of(op).is_layer)
            or op.outputs[0].dtype != "float32"
        ):
            continue
        # Exporters put transposes and reshapes between a convolution and its normalization.
        chain, channel_axis = [op], len(op.outputs[0].shape) - 1
        while op.activation == "NONE" and (follower := sole_reader(chain[-1])):
            if (moved := _axis_after(follower, channel_axis)) is not None:
                chain, channel_axis = [*chain, follower], moved
            elif _absorb(op, follower, chain[-1].outputs[0], channel_axis):
                absorbed.add(follower)
                chain[-1].outputs = follower.outputs
                same_channels = all(link.outputs[0].shape[-1:] == op.outputs[0].shape[-1:] for link in chain)
                same_channels &= all(link.kind != "TRANSPOSE" for link in chain)
                for link in chain[:-1]:
                    link.outputs[0].origin = None
                    stats.set_like(follower.outputs[0], link.outputs[0], same_channels)
            else:
                break
    graph.operators = [op for op in graph.operators if op not in absorbed]
    graph.tidy()


def _axis_after(op: Operator, axis: int) -> int | None:
    """Where an operator that only moves values puts an axis, if it keeps it whole."""
    if axis < 0 or not has_trait(op, Trait.REORDERS):
        return None
    if op.kind == "TRANSPOSE":
        order = op.operand(1)
        return int(np.argmax(order.array() % order.size == axis)) if order.is_constant else None
    # A dynamic size is -1 here, so it matches nothing.
    before, after = (tensor.declared_shape for tensor in (op.operand(0), op.outputs[0]))
    wanted = before[axis], math.prod(before[axis + 1 :])
    fitting = (i for i in reversed(range(len(after))) if (after[i], math.prod(after[i + 1 :])) == wanted)
    return next(fitting, None) if min(before[axis:]) > 0 else None


def _absorb(op: Operator, follower: Operator, tensor: Tensor, channel_axis: int) -> bool:
    activation = follower.kind if has_trait(follower, Trait.FUSIBLE) else follower.activation
    if activation != "NONE" and (not has_trait(activation, Trait.FUSIBLE) or not has_trait(op, Trait.FUSES_ACTIVATION)):
        return False
    if not has_trait(follower, Trait.FUSIBLE):
        affine = as_affine(follower, tensor, channel_axis) if layers.is_layer(op) else None
        if affine is None:
            return False
        if (affine[0] != 1).any():
            layers.scale_outputs(op, affine[0].astype(np.float32))
        if affine[1].any():
            layers.add_to_bias(op, affine[1])
    if activation != "NONE":
        op.options["fused_activation_function"] = activation
    return True


def as_affine(op: Operator, tensor: Tensor, axis: int) -> tuple[Array, Array] | None:
    """(factor, offset), each of one value or one for each index of `axis`, if that is all `op` does to `tensor`."""
    if op.kind == "NEG":
        return -np.ones(1), np.zeros(1)
    if op.kind not in ("ADD", "SUB", "MUL", "DIV") or op.outputs[0].shape != tensor.shape:
        return None
    comes_first = op.inputs[0] is tensor
    other = op.operand(1 if comes_first else 0)
    if not layers.is_float_constant(other):
        return None
    position = axis - len(tensor.shape) + len(other.shape)
    if other.size != 1 and (position < 0 or other.size != math.prod(other.shape[position : position + 1])):
        return None
    values, one, zero = other.real().astype(np.float64).reshape(-1), np.ones(1), np.zeros(1)
    if not np.isfinite(values).all() or (op.kind == "DIV" and not (comes_first and values.all())):
        return None
    if op.kind in ("MUL", "DIV"):
        return (values if op.kind == "MUL" else 1 / values), zero
    if op.kind == "ADD":
        return one, values
    return (one, -values) if comes_first else (-one, values)
