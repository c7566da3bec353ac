"""Makes an original run, and run correctly, in the way that its quantized copy was made to."""

from __future__ import annotations

from qtool.model import Model, Operator
from qtool.runtime.probe import probe
from qtool.targets.litert import LITERT
from qtool.targets.view import OperatorView
from qtool.targets.weight_rules import stored_form
from qtool.transforms.canonicalize.fix_shapes import fix_shapes
from qtool.transforms.canonicalize.fold_constants import dequantized, is_hybrid
from qtool.transforms.canonicalize.tensor_lists import has_tensor_lists
from qtool.transforms.editing import has_fixed_shape


def without_tensor_lists(original: Model, quantized: Model) -> Model:
    """With the input shapes of `quantized`, and each tensor in its place. Itself if there is nothing to replace."""
    if not has_tensor_lists(original) or has_tensor_lists(quantized):
        return original
    shapes = {t.name: t.shape for graph in quantized.entry_graphs() for t in graph.inputs if has_fixed_shape(t)}
    model = original.copy()
    inputs = [tensor for graph in model.entry_graphs() for tensor in graph.inputs]
    fix_shapes(model, {tensor: shapes[tensor.name] for tensor in inputs if tensor.name in shapes}, probe)
    return model


def without_misread_weights(original: Model) -> tuple[Model, list[str]]:
    """With float32 weights where LiteRT misreads the stored ones, and each tensor in its place. Also a warning."""
    faults = [fault for op in original.operators() if (fault := _misreading(op))]
    if not faults:
        return original, []
    model = original.copy()
    for op in filter(_misreading, model.operators()):
        weights = OperatorView(op, LITERT).weights
        op.inputs, op.version = [dequantized(t) if t and t in weights else t for t in op.inputs], 1
    for graph in model.graphs:
        graph.list_new_tensors()
    return model, [
        f"LiteRT does not compute the original, {original.path}, correctly in {len(faults)} of its operators. "
        f"{faults[0]} The figures are against the original with those weights in float32."
    ]


def _misreading(op: Operator) -> str | None:
    if not is_hybrid(op) or (view := OperatorView(op, LITERT)).precision != "dynamic":
        return None
    return next((fault.message for weights in view.weights for fault in stored_form(view, weights, "dynamic")), None)
