"""Decides which shapes a model is written with."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from qtool.data.options import DataOptions
from qtool.data.ports import entries
from qtool.errors import UsageError
from qtool.model import Model, Tensor
from qtool.options.rules import picks
from qtool.options.settings import Settings
from qtool.transforms.canonicalize.tensor_lists import has_tensor_lists
from qtool.transforms.editing import Shape, has_fixed_shape

GivenShapes = Mapping[str, Sequence[int]]


def shapes_to_fix(model: Model, given: GivenShapes, settings: Settings | None) -> dict[Tensor, Shape] | None:
    """The inputs that get a fixed shape; None to leave the model as it is.

    An open batch is fixed unasked for a target with static memory, and where TensorLists stand in the way of a run.
    Without `settings` the model is only to be calibrated, and its ranges must serve for any shape.
    """
    is_static = settings is not None and settings.target.static_memory
    blocks_a_run = has_tensor_lists(model) and (settings is None or settings.is_static)
    if not (is_static or blocks_a_run or (settings and (given or _has_needless_open_axes(model, settings)))):
        return None
    shapes = {}
    for entry in entries(model, DataOptions(input_shapes=given)):
        open_batches = [port for port in entry.ports if port.tensor.declared_shape[:1] == (-1,)]
        batch = max([1, *(port.shape[0] for port in open_batches)])
        for port in entry.ports:
            shape = port.shape
            if shape[:1] == (-1,) and (is_static or blocks_a_run):
                shape = (batch, *shape[1:])
            if -1 not in shape:
                shapes[port.tensor] = shape
            elif settings and is_static and entry.graph_index == 0:
                raise UsageError(
                    f"{settings.target.title} needs fixed shapes, but {port} of {model.path} is {list(port.shape)}. "
                    f"Give each length with --input-shape {port.names[0]}=N,N,..."
                )
    return shapes


def _has_needless_open_axes(model: Model, settings: Settings) -> bool:
    """onnx2tf loses track of lengths that follow from fixed inputs, and then computes them in each run.

    Another converter may compute them so that an application can resize the inputs.
    """
    if "onnx2tf" not in model.description:
        return False
    if any(op.kind.startswith("NON_MAX") for op in model.operators()):
        return False  # a detector's list of boxes is known by its open axis
    if any(picks(rule, op) for op in model.operators() if op.kind == "SHAPE" for rule in settings.rules):
        return False  # a stored recipe must still apply
    graphs = model.entry_graphs()
    has_fixed_inputs = all(has_fixed_shape(tensor) for graph in graphs for tensor in graph.inputs)
    return has_fixed_inputs and not all(has_fixed_shape(tensor) for graph in graphs for tensor in graph.tensors)
