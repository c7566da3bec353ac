"""Corrects the shapes that a file stores for its activations. LiteRT works them out anew, so it never needed them.

Converters store 1 for each open axis, also where a batch of 1 makes it thousands, and TOCO may store no shape at all.
But costs, tasks and the layerwise executor all go by those shapes.
"""

from __future__ import annotations

from collections.abc import Sequence

from qtool.model import Graph, Model, Operator
from qtool.operators import Trait, has_trait, record_of
from qtool.transforms.canonicalize.infer_shapes import Fact, Inference, Probe
from qtool.transforms.editing import Shape, has_fixed_shape, has_open_length


def has_misleading_shapes(model: Model) -> bool:
    return any(map(_is_misleading, model.entry_graphs()))


def correct_stored_shapes(model: Model, probe: Probe) -> None:
    """To those that follow from the inputs' stored shapes. Open axes stay open."""
    for graph in filter(_is_misleading, model.entry_graphs()):
        inference = Inference(probe)
        inference.run(graph, [Fact(tensor.shape) for tensor in graph.inputs])
        has_fixed_inputs = all(map(has_fixed_shape, graph.inputs))
        for tensor in graph.producers():
            shape, signature = inference.facts[tensor].shape, tensor.shape_signature
            if shape and (len(shape) == len(signature) if signature else has_fixed_inputs):
                tensor.shape = shape


def note_sample_shapes(graph: Graph, inputs: Sequence[Shape], probe: Probe) -> None:
    """Where lengths are open, costs go by one sample's shapes. At the stored length of 1, attention would be free."""
    inference = Inference(probe)
    inference.run(graph, list(map(Fact, inputs)))
    for tensor, fact in inference.facts.items():
        tensor.sample_shape = None if has_fixed_shape(tensor) else fact.shape


def _is_misleading(graph: Graph) -> bool:
    return not has_open_length(graph) and any(map(_is_impossible, graph.operators))


def _is_impossible(op: Operator) -> bool:
    if has_trait(op, Trait.RESHAPES) or op.kind == "SPACE_TO_BATCH_ND":
        return op.outputs[0].size < op.operand(0).size
    return record_of(op).is_layer and not op.outputs[0].shape
