"""Gives a model fixed input shapes, and with them every shape and value that follows."""

from __future__ import annotations

from collections.abc import Mapping

from qtool.model import Graph, Model, Tensor, constant
from qtool.transforms.canonicalize.collected_steps import write_steps_in_place
from qtool.transforms.canonicalize.infer_shapes import Fact, Inference, Probe
from qtool.transforms.canonicalize.tensor_lists import replace_tensor_lists
from qtool.transforms.editing import (
    Shape,
    has_fixed_shape,
    prune,
    redirect_readers,
    separate_callees,
)


def has_open_shapes(model: Model) -> bool:
    computes_shapes = any(op.kind == "SHAPE" for op in model.operators())
    return computes_shapes or any(t.dtype == "variant" or not has_fixed_shape(t) for t in model.tensors())


def fix_shapes(model: Model, inputs: Mapping[Tensor, Shape], probe: Probe) -> None:
    """A shape that depends on values stays open. Tensors keep their places until `Graph.tidy`."""
    separate_callees(model)  # each graph's facts follow from its one caller
    listed = {graph: graph.tensors for graph in model.graphs}
    for graph in model.graphs:
        write_steps_in_place(graph)
    inference = Inference(probe)
    for graph in model.entry_graphs():
        inference.run(graph, [Fact(inputs.get(tensor)) for tensor in graph.inputs])
    for graph in model.graphs:
        _apply_facts(graph, inference.facts)
    replace_tensor_lists(model, inference.facts)
    for graph in model.graphs:
        graph.tensors = list(dict.fromkeys(listed[graph] + graph.tensors))


def _apply_facts(graph: Graph, facts: Mapping[Tensor, Fact]) -> None:
    known = {}
    for tensor in dict.fromkeys(graph.used_tensors()):
        shape, values, _ = facts.get(tensor, Fact())
        if shape is not None:
            tensor.shape, tensor.shape_signature, tensor.has_rank = shape, None, True
        if values is not None and not tensor.quantization:
            known[tensor] = constant(tensor.name, values, tensor.dtype)
    folded = known.keys() - graph.outputs
    graph.operators = [op for op in graph.operators if not (op.outputs and folded.issuperset(op.outputs))]
    redirect_readers(graph, known)
    for op in graph.operators:
        if op.kind == "RESHAPE" and op.outputs[0] in facts and facts[op.outputs[0]].shape is not None:
            op.inputs[1:] = [constant(f"{op.name}/shape", op.outputs[0].shape, "int32")]  # some compilers refuse a -1
            op.options.pop("new_shape", None)
    prune(graph)
