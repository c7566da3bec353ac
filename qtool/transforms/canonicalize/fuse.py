"""Folds batch normalization and activation functions into the operator before them.

Each tensor that disappears is one rounding less, and a fused ReLU spends no codes on negative values.
"""

from __future__ import annotations

import math
from collections.abc import Set
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Model, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms import layers
from qtool.transforms.editing import sole_readers
from qtool.transforms.statistics import Statistics
from qtool.transforms.weight_groups import weight_groups

_IDENTITY = np.ones(1), np.zeros(1)


class _Fusion(NamedTuple):
    """An operator to fold into an earlier one."""

    follower: Operator
    between: list[Operator]  # these only move values
    factors: Array
    offsets: Array
    activation: str


def fuse(model: Model, stats: Statistics, keep: Set[Tensor] = frozenset()) -> None:
    """The tensors in `keep` stay as they are. Shared weights take a factor only if all their users have the same."""
    only_reader = {tensor: op for graph in model.graphs for tensor, op in sole_readers(graph, keep).items()}
    fixed: set[Operator] = set()
    for group in weight_groups(model):
        wanted = {tuple(f.factors.tobytes() for f in _fusions(op, only_reader) if _scales(f)) for op in group.layers}
        if len(wanted) > 1 or not group.is_editable:
            fixed.update(group.layers)
    for graph in model.graphs:
        absorbed: set[Operator] = set()
        for op in graph.operators:
            for fusion in [] if op in absorbed else _fusions(op, only_reader):
                if op in fixed and _scales(fusion):
                    break
                _absorb(op, fusion, stats)
                absorbed.add(fusion.follower)
        graph.operators = [op for op in graph.operators if op not in absorbed]
        graph.tidy()


def _scales(fusion: _Fusion) -> bool:
    return bool((fusion.factors != 1).any())


def _fusions(op: Operator, only_reader: dict[Tensor, Operator]) -> list[_Fusion]:
    """What can be folded into it, in order."""
    can_fuse = has_trait(op, Trait.FUSES_ACTIVATION) or record_of(op).is_layer
    if not can_fuse or op.outputs[0].dtype != "float32":
        return []
    tensor, activation = op.outputs[0], op.activation
    # Exporters put transposes and reshapes between a convolution and its normalization.
    between, channel_axis, fusions = list[Operator](), len(tensor.shape) - 1, []
    while activation == "NONE" and (follower := only_reader.get(tensor)):
        if (moved := _axis_after(follower, channel_axis)) is not None:
            between, channel_axis = [*between, follower], moved
        else:
            affine = as_affine(follower, tensor, channel_axis) if layers.is_layer(op) else None
            activation = follower.activation
            if has_trait(follower, Trait.FUSIBLE):
                activation, affine = follower.kind, _IDENTITY
            takes_it = activation == "NONE" or (
                has_trait(activation, Trait.FUSIBLE) and has_trait(op, Trait.FUSES_ACTIVATION)
            )
            if affine is None or not takes_it:
                break
            fusions.append(_Fusion(follower, between, *affine, activation))
        tensor = follower.outputs[0]
    return fusions


def _absorb(op: Operator, fusion: _Fusion, stats: Statistics) -> None:
    if _scales(fusion):
        layers.scale_outputs(op, fusion.factors.astype(np.float32))
    if fusion.offsets.any():
        layers.add_to_bias(op, fusion.offsets)
    if fusion.activation != "NONE":
        op.options["fused_activation_function"] = fusion.activation
    chain = [op, *fusion.between]
    chain[-1].outputs = fusion.follower.outputs
    same_channels = all(link.outputs[0].shape[-1:] == op.outputs[0].shape[-1:] for link in chain)
    same_channels &= all(link.kind != "TRANSPOSE" for link in chain)
    for link in chain[:-1]:
        link.outputs[0].origin = None
        stats.set_like(fusion.follower.outputs[0], link.outputs[0], same_channels)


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


def affine_step(op: Operator) -> tuple[Tensor, Array, Array] | None:
    """(input, factor, offset), if the operator is only arithmetic of one activation with a constant."""
    sources = [tensor for tensor in op.operands if not tensor.is_constant]
    affine = as_affine(op, sources[0]) if len(sources) == 1 and op.activation == "NONE" else None
    return (sources[0], *affine) if affine else None


def scalar_step(op: Operator | None) -> tuple[Tensor, float, float] | None:
    """(input, factor, offset), if the operator does arithmetic with one constant number."""
    step = affine_step(op) if op else None
    return (step[0], step[1].item(), step[2].item()) if step and step[1].size == step[2].size == 1 else None


def as_affine(op: Operator, tensor: Tensor, axis: int = -1) -> tuple[Array, Array] | None:
    """(factor, offset), each of one value or one for each index of `axis`, if that is all `op` does to `tensor`."""
    if op.kind == "NEG":
        return -np.ones(1), np.zeros(1)
    if op.kind not in ("ADD", "SUB", "MUL", "DIV") or op.outputs[0].shape != tensor.shape:
        return None
    comes_first = op.inputs[0] is tensor
    other = op.operand(1 if comes_first else 0)
    if not layers.is_float_constant(other):
        return None
    position = len(other.shape) + (axis if axis < 0 else axis - len(tensor.shape))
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
