"""What must stay float because it depends on an input's open length. Calibration has seen only some lengths."""

from __future__ import annotations

from qtool.model import Graph, Operator, Tensor
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan.precision import weight_positions
from qtool.transforms.editing import has_open_length, reduced_axes

REASON = "its values depend on the input's length, which may be unlike any in the calibration data"


def length_choices(graph: Graph, settings: Settings) -> dict[Tensor, Choice]:
    """Each sum or softmax along an open axis, and what follows it up to the next layer."""
    if not (settings.is_static and settings.allows_float and has_open_length(graph)):
        return {}
    choices, reached = {}, set[Tensor]()
    for op in graph.operators:
        follows = not (reached.isdisjoint(op.operands) or weight_positions(op))
        if (follows or _spans_a_length(op)) and op.outputs and op.outputs[0].dtype == "float32" and not op.subgraphs:
            choices[op.outputs[0]] = Choice("float32", REASON)
            reached.update(op.outputs)
    return choices


def _spans_a_length(op: Operator) -> bool:
    axes = reduced_axes(op) if op.kind == "SUM" else [-1] if op.kind == "SOFTMAX" else []
    return any(axis and op.operand(0).declared_shape[axis:][:1] == (-1,) for axis in axes)
