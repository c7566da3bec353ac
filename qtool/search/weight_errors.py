"""Measures what each matrix loses on its lowest rung, with the codes and the bias that a fit gives it.

A fit mends most of the rounding in some layers and little in others. Nothing else is rounded, so a few samples tell.
"""

from __future__ import annotations

from qtool.errors import RunError
from qtool.evaluation.evaluator import Evaluator
from qtool.model import Model
from qtool.plan.prepared import Overrides, merged
from qtool.search.candidates import CandidateBuilder
from qtool.search.constraints import finite_loss, margin_loss
from qtool.search.ladders import Ladder
from qtool.search.sensitivity import overrides_of
from qtool.transforms.canonicalize.fold_constants import dequantized
from qtool.workers import map_in_order


def weight_errors(builder: CandidateBuilder, evaluator: Evaluator, start: Overrides, ladder: Ladder) -> list[float]:
    prepared, plan = builder.fitted_apart(merged(start, overrides_of(ladder, [0] * len(ladder))))
    model, threads = prepared.model, builder.settings.threads
    exact = evaluator.against(evaluator.score_on_cpu(model, None).outputs or {})  # so that approximations drop out

    def with_fitted_weights(unit: int) -> Model:
        anchors, copy = {prepared.anchors[at] for at in ladder[unit][0].overrides}, model.copy()
        twins = zip(model.operators(), copy.operators(), strict=True)
        for op, twin in (pair for pair in twins if anchors.intersection(pair[0].outputs)):
            for position in range(len(op.inputs)):
                if fitted := plan.constants.get((op, position)):
                    twin.inputs[position] = dequantized(fitted) if fitted.quantization else fitted.replace()
        for graph in copy.graphs:
            graph.tidy()
        return copy

    def error(unit: int) -> float:
        builder.context.progress("Weighing layers", unit, len(ladder))
        try:
            return finite_loss(margin_loss, exact.score_on_cpu(with_fitted_weights(unit), None, threads=1))
        except RunError:  # such as an index that its error takes out of bounds
            return finite_loss(margin_loss, None)

    return map_in_order(error, range(len(ladder)), threads)
