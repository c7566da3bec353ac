"""A last layer that writes float spares an output its own rounding, and keeps its small weights.

That matters where one step must serve columns in unlike units, or a detector's few scores and its vast background.
"""

from __future__ import annotations

from qtool.model import Graph, Operator, Tensor
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan import speed
from qtool.quantizer.plan.precision import weight_positions
from qtool.quantizer.prepared import Prepared, Widening
from qtool.quantizer.techniques.candidates import CandidateBuilder
from qtool.quantizer.techniques.mixed_precision.hazards import may_widen
from qtool.quantizer.techniques.technique import Technique, may_widen_activations
from qtool.targets.costs import Kernel
from qtool.transforms.cut import before_opaque_operators

# For columns it takes a whole bit, since the layer is then lost to an NPU. For a focus, speed is preferred anyway.
_COLUMN_GAIN_DB = 6.0
_SOUND_DB = 36.0
_MOST_TIME = 0.08  # of the whole, that the heads may add


def _applies(prepared: Prepared) -> bool:
    settings = prepared.settings
    return (
        may_widen_activations(prepared)
        and settings.output_type == "float32"
        and "float32" in settings.target.wider_types
    )


def widen_heads(builder: CandidateBuilder, earlier: Widening) -> Widening:
    return {**_for_focus(builder), **_for_columns(builder, earlier)}


def _for_columns(builder: CandidateBuilder, earlier: Widening) -> Widening:
    small = builder.evaluator.small_columns()
    graphs = builder.prepared.model.graphs
    ops = [op for index, at in small for op in _head(graphs[index], graphs[index].outputs[at])]
    widening = _widening(builder, ops, "the columns of its output are in unlike units")
    if not widening or (narrow := builder.trial(earlier)) >= _SOUND_DB:
        return {}
    return widening if builder.trial({**earlier, **widening}) >= narrow + _COLUMN_GAIN_DB else {}


def _for_focus(builder: CandidateBuilder) -> Widening:
    """It cannot lose accuracy, so it is taken wherever the target's costs say that it is cheap."""
    prepared, chosen = builder.prepared, list[Operator]()
    costs, mode = prepared.settings.costs, prepared.settings.mode
    if costs is None or prepared.settings.keeps_layers or not builder.context.focuses:
        return {}
    spare = _MOST_TIME * sum(
        costs.nanoseconds(speed.kernel_for(prepared, op, d.precision)) for op, d in builder.decisions.items()
    )
    for index, focus in builder.context.focuses.items():
        graph = before_opaque_operators(prepared.model).graphs[index]
        for at in focus.outputs:
            head = [op for op in _head(graph, graph.outputs[at]) if may_widen(builder, op) and op not in chosen]
            extra = sum(costs.nanoseconds(Kernel(op, "float32")) - costs.nanoseconds(Kernel(op, mode)) for op in head)
            if extra <= spare:
                chosen, spare = chosen + head, spare - extra
    return _widening(
        builder, chosen, "a few values of its output decide the result, and one step would drown them", for_speed=True
    )


def _head(graph: Graph, output: Tensor) -> list[Operator]:
    """The last layers ahead of an output, and all that follows them."""
    needed, head = {output}, []
    for op in reversed(graph.operators):
        if needed.intersection(op.outputs):
            head.append(op)
            needed.update(() if weight_positions(op) else op.operands)
    return head


def _widening(builder: CandidateBuilder, ops: list[Operator], reason: str, for_speed: bool = False) -> Widening:
    settings, chosen = builder.prepared.settings, set(ops)
    layers = "weight-only" if "weight-only" in settings.target.modes else "float32"
    return {
        position: Choice(layers if weight_positions(op) else "float32", reason, measured=True, for_speed=for_speed)
        for position, op in enumerate(builder.operators)
        if op in chosen and may_widen(builder, op) and not settings.target.refusal(op, "float32")
    }


FLOAT_HEADS = Technique("float-heads", _applies, widen=widen_heads)
