"""Removes casts to the same type, resizes to the same size, a ReLU behind another, and factors that cancel or are one.

In integers each would round again, and they hide the activation from the passes that know it.
"""

from __future__ import annotations

from collections.abc import Set
from functools import reduce

from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.operators import EVERYTHING, Range, Trait, has_trait, record_of
from qtool.transforms.canonicalize.fuse import affine_step
from qtool.transforms.editing import has_fixed_shape, prune, redirect_readers
from qtool.transforms.layers import holds_only
from qtool.transforms.legalize.steps import MOST_AXES
from qtool.transforms.useful_ranges import clamp, hull, keeps_values, possible_outputs


def drop_loop_casts(model: Model, keep: Set[Tensor]) -> None:
    """Some of TensorFlow's exports return a recurrent layer's buffer through such a cast, in every iteration."""
    for body in (op.subgraphs["body_subgraph_index"] for op in list(model.operators()) if op.kind == "WHILE"):
        producers = body.producers()
        for position, result in enumerate(body.outputs):
            if (op := producers.get(result)) and op.kind == "CAST" and result not in keep:
                source = op.operand(0)
                if source.dtype == result.dtype == "float32" and source in producers and source not in body.outputs:
                    body.outputs[position] = source
        prune(body)


def drop_identities(graph: Graph, keep: Set[Tensor] = frozenset()) -> None:
    multiples: dict[Tensor, dict[Tensor, Array]] = {}  # of which earlier tensors each is a multiple, and by how much
    substitutes: dict[Tensor, Tensor] = {}
    idle_clamps = _idle_clamps(graph)
    for op in graph.operators:
        is_idle = op in idle_clamps or _keeps_its_size(op) or _is_neutral(op)
        if is_idle and op.outputs[0] not in keep and op.outputs[0] not in graph.outputs:
            substitutes[op.outputs[0]] = substitutes.get(op.operand(0), op.operand(0))
        if not (step := affine_step(op)) or (result := op.outputs[0]) in keep:
            continue
        source, factor, offset = step
        if offset.any() or source.dtype != "float32" or source.is_variable:
            continue  # adding a large offset and taking it away again is a way to round
        multiples[result] = {each: by * factor for each, by in multiples.get(source, {}).items()} | {source: factor}
        same = next((each for each, by in multiples[result].items() if (by == 1).all()), None)
        if same and result not in graph.outputs:
            substitutes[result] = substitutes.get(same, same)
    if substitutes:
        redirect_readers(graph, substitutes)
        prune(graph)


def drop_idle_broadcasts(graph: Graph, keep: Set[Tensor]) -> None:
    """onnx2tf expands a tensor by a product with stored ones, even for an operator that would broadcast it."""
    sources = {op.outputs[0]: x for op in graph.operators if (x := _expanded(op)) and op.outputs[0] not in keep}
    if not sources:
        return
    for op in (op for op in graph.operators if op.kind in ("ADD", "SUB", "MUL", "DIV") and op.operand(1) in sources):
        if op.operand(0).declared_shape == op.outputs[0].declared_shape:
            op.inputs[1] = sources[op.operand(1)]
    prune(graph)


def _expanded(op: Operator) -> Tensor | None:
    if op.kind != "MUL" or op.activation != "NONE" or op.operand(0).size >= op.outputs[0].size:
        return None
    x, ones = op.operands
    is_plain = not x.is_constant and len(op.outputs[0].shape) <= MOST_AXES
    return x if is_plain and has_fixed_shape(op.outputs[0]) and holds_only(ones, 1) else None


def _idle_clamps(graph: Graph) -> set[Operator]:
    """Those whose input an earlier clamp holds within their limits, whatever the data."""
    bounds: dict[Tensor, Range] = {}
    idle = set()
    for op in graph.operators:
        reach = EVERYTHING
        if keeps_values(op) or has_trait(op, Trait.CLAMPS):
            sources = (bounds.get(op.operand(position), EVERYTHING) for position in record_of(op).data_inputs(op))
            reach = reduce(hull, sources, (0.0, 0.0))
        result = clamp(reach, possible_outputs(op)) if has_trait(op, Trait.CLAMPS | Trait.FUSES_ACTIVATION) else reach
        if has_trait(op, Trait.CLAMPS) and result == reach:
            idle.add(op)
        bounds |= {tensor: result for tensor in op.outputs if tensor.dtype == "float32"}
    return idle


def _is_neutral(op: Operator) -> bool:
    """ONNX spells a group normalization as an instance normalization with factors of one and offsets of zero."""
    if op.kind == "CAST":
        return op.operand(0).dtype == op.outputs[0].dtype == "int32"  # it was from int64, until ids were narrowed
    if op.kind not in ("ADD", "MUL") or op.activation != "NONE":
        return False
    x, other = op.operands
    is_plain = not (x.is_constant or x.is_variable) and x.declared_shape == op.outputs[0].declared_shape
    return is_plain and has_fixed_shape(x) and holds_only(other, op.kind == "MUL")


def _keeps_its_size(op: Operator) -> bool:
    if op.kind not in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR") or op.outputs[0].dtype != "float32":
        return False
    if op.options.get("align_corners") and op.options.get("half_pixel_centers"):
        return False  # together they move the image by a pixel
    return op.operand(1).is_constant and list(op.operand(0).declared_shape[1:3]) == op.operand(1).array().tolist()
