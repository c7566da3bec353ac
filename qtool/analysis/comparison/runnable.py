"""Makes a float model with TensorLists runnable, in the way that its quantized copy was."""

from __future__ import annotations

from qtool.model import Model
from qtool.runtime.probe import probe
from qtool.transforms.canonicalize.fix_shapes import fix_shapes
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
