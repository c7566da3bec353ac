"""A few operators of a model, as a model of their own."""

from __future__ import annotations

from collections.abc import Sequence

from qtool.model import Graph, Model, Operator, Tensor


def extract_subgraph(model: Model, operators: Sequence[Operator], outputs: Sequence[Tensor] | None = None) -> Model:
    """Its inputs are the activations that the operators read and do not write; by default all they write is output.

    It shares its tensors and operators with `model`, so it is for running, not for editing.
    """
    written = dict.fromkeys(tensor for op in operators for tensor in op.outputs)
    read = dict.fromkeys(tensor for op in operators for tensor in op.operands)
    inputs = [tensor for tensor in read if not (tensor in written or tensor.is_constant or tensor.is_variable)]
    graph = Graph("subgraph", inputs, list(written if outputs is None else outputs), list(operators))
    graph.tidy()
    return Model(graph.with_callees(), format=model.format, path=model.path)
