"""Replaces TensorFlow's TensorList operators, which need the Flex delegate, by builtin ones on one tensor."""

from __future__ import annotations

from collections.abc import Mapping

import numpy as np

from qtool.model import Model, Operator, Tensor, constant
from qtool.operators import Trait, has_trait
from qtool.transforms.canonicalize.collected_steps import write_step
from qtool.transforms.canonicalize.infer_shapes import Fact, list_action
from qtool.transforms.editing import derived, has_fixed_shape, replace_operators, reshape

_REPLACEABLE = ("Reserve", "FromTensor", "SetItem", "GetItem", "Stack")


def has_tensor_lists(model: Model) -> bool:
    return any(map(list_action, model.operators()))


def replace_tensor_lists(model: Model, facts: Mapping[Tensor, Fact]) -> None:
    """All or none, since one that is left needs the delegate anyway."""
    lists = {t: facts.get(t, Fact()).items for g in model.graphs for t in g.used_tensors() if t.dtype == "variant"}
    users = [op for op in model.operators() if not lists.keys().isdisjoint(op.operands + op.outputs)]
    if not all(list_action(op) in _REPLACEABLE or has_trait(op, Trait.CONTROL_FLOW) for op in users):
        return
    forms = {tensor: form for tensor, items in lists.items() if items and (form := items.as_tensor())}
    if len(forms) < len(lists):
        return
    if not all(has_fixed_shape(op.outputs[0]) for op in users if list_action(op)):
        return
    for tensor, (dtype, shape) in forms.items():
        tensor.dtype, tensor.shape, tensor.shape_signature = dtype, shape, None
        # LiteRT's CompiledModel loads no file that still describes a list's items.
        tensor.extras = {key: value for key, value in tensor.extras.items() if key != "variant_tensors"}
    for graph in model.graphs:
        replace_operators(graph, {op: _builtins(op) for op in graph.operators if list_action(op)})


def _builtins(op: Operator) -> list[Operator]:
    action, source, result = list_action(op), op.operand(0), op.outputs[0]
    if action == "Reserve":
        result.data = constant(result.name, np.zeros(result.shape), result.dtype).data
        return []
    if action == "GetItem":
        return [Operator("GATHER", [source, op.operand(1)], [result])]
    if action != "SetItem":
        return [reshape(source, result)]
    if result.shape[0] == 1:  # a layer that returns only its last step
        return [reshape(op.operand(2), result)]
    step = derived(result, "step", (1, *result.shape[1:]))
    return [reshape(op.operand(2), step), *write_step(source, step, op.operand(1), result)]
