"""Widens a recurrent step whose state runs away: a cell that hardly forgets adds up the rounding of every step."""

from __future__ import annotations

from collections.abc import Iterator

from qtool.model import Operator
from qtool.quantizer.plan.precision import weight_positions
from qtool.quantizer.prepared import Widening
from qtool.quantizer.techniques.candidates import CandidateBuilder
from qtool.quantizer.techniques.mixed_precision.hazards import may_widen, widened, wider_types
from qtool.quantizer.techniques.technique import Technique, may_widen_activations
from qtool.runtime.subsets import feedback_of
from qtool.transforms.cut import needed_for

# Sound recurrent models reach 25 to 35 dB in int8, and should not pay for wider kernels. Runaway cells give under 15.
_SOUND_DB = 24.0
_MIN_GAIN_DB = 4.0


def widen_state(builder: CandidateBuilder, earlier: Widening) -> Widening:
    settings, recurrent = builder.prepared.settings, set(_recurrent_operators(builder))
    positions = [p for p, op in enumerate(builder.operators) if op in recurrent and may_widen(builder, op)]
    if not positions:
        return {}

    def sqnr(widening: Widening) -> float:
        return builder.trial({**earlier, **widening})

    if (narrow := sqnr({})) >= _SOUND_DB:
        return {}
    layers = [position for position in positions if weight_positions(builder.operators[position])]
    others = sorted(set(positions) - set(layers))
    types = wider_types(builder)
    # The cheapest first. Layers never go float, so their weights stay small.
    tries = [widened(builder, others, dtype, "") for dtype in types]
    tries += [{**each, **widened(builder, layers, "int16", "")} for each in tries if "int16" in types]
    figures = list(map(sqnr, tries))
    if max(figures, default=narrow) < narrow + _MIN_GAIN_DB:
        return {}
    enough = max(figures) - settings.effort.widening_tolerance_db
    chosen, wide = next((each, figure) for each, figure in zip(tries, figures, strict=True) if figure >= enough)
    reason = f"its error adds up in the state: {narrow:.1f} dB in {settings.mode}, {wide:.1f} dB widened"
    return {position: choice._replace(reason=reason) for position, choice in chosen.items()}


def _recurrent_operators(builder: CandidateBuilder) -> Iterator[Operator]:
    graphs = builder.prepared.model.graphs
    for index, output, _ in feedback_of([subset.samples for subset in builder.context.calibration]):
        path = needed_for(graphs[index], [graphs[index].outputs[output]])
        results = {tensor for op in path for tensor in op.outputs}
        # One scale does not suit the cells for those that only read them either, such as the tanh before the output.
        yield from path + [
            op for op in graphs[index].operators if results.intersection(op.operands) and not weight_positions(op)
        ]
    for op in builder.operators:
        if op.kind == "WHILE":
            yield from (op, *op.subgraphs["body_subgraph_index"].operators)


WIDE_STATE = Technique("wide-state", may_widen_activations, widen=widen_state)
