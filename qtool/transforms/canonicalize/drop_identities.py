"""Removes factors that cancel, such as the pairs of -1 that onnx2tf leaves within a swish.

In integers each would round again, and they hide the activation from the passes that know it.
"""

from __future__ import annotations

from collections.abc import Set

from qtool.model import Array, Graph, Operator, Tensor
from qtool.transforms.canonicalize.fuse import as_affine
from qtool.transforms.editing import prune, redirect_readers


def drop_identities(graph: Graph, keep: Set[Tensor] = frozenset()) -> None:
    multiples: dict[Tensor, dict[Tensor, Array]] = {}  # of which earlier tensors each is a multiple, and by how much
    substitutes: dict[Tensor, Tensor] = {}
    for op in graph.operators:
        if not (scaling := _scaling(op)) or (result := op.outputs[0]) in keep:
            continue
        source, factor = scaling
        multiples[result] = {each: by * factor for each, by in multiples.get(source, {}).items()} | {source: factor}
        same = next((each for each, by in multiples[result].items() if (by == 1).all()), None)
        if same and result not in graph.outputs:
            substitutes[result] = substitutes.get(same, same)
    if substitutes:
        redirect_readers(graph, substitutes)
        prune(graph)


def _scaling(op: Operator) -> tuple[Tensor, Array] | None:
    """Offsets are not followed: adding a large one and taking it away again is a way to round."""
    sources = [tensor for tensor in op.operands if not tensor.is_constant]
    if len(sources) != 1 or sources[0].dtype != "float32" or sources[0].is_variable or op.activation != "NONE":
        return None
    affine = as_affine(op, sources[0], len(sources[0].shape) - 1)
    return (sources[0], affine[0]) if affine and not affine[1].any() else None
