"""Builds the model again with other settings and slightly other scales, and keeps the best.

Rounding errors are not independent: where an input is flat, a whole region shares one. So two nearly equal sets of
scales can differ by a decibel, and mostly by the same decibel on other data.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from qtool.model import Model, Operator, Tensor, constant
from qtool.quantizer.candidates import Candidate, Workshop
from qtool.quantizer.judge import Judge, outputs_of
from qtool.quantizer.selection import at_most, sample_ids
from qtool.quantizer.walker import products

_MAX_ATTEMPTS = 32
_PRODUCTS = 1.2e11  # the work allowed, counted so that every machine stops at the same point
_SAMPLES = 256
_OTHER_SETTINGS: list[dict[str, Any]] = [{"balance": 0.5}, {"clipping_weight": 10.0}, {"ridge": 0.5}, {"ridge": 20.0}]
_MAX_STRETCH = 0.03
_TEMPERATURE = 3.0
_DEPTH = 6.0  # below the lowest winning logit, every candidate still has codes


def best_of_restarts(workshop: Workshop, best: Candidate) -> Candidate:
    draft, picks = workshop.draft, at_most(workshop.picks, _SAMPLES)
    work = len(sample_ids(picks)) * sum(products(op) for op in workshop.operators if op.outputs)
    attempts = int(min(_MAX_ATTEMPTS, _PRODUCTS // max(work, 1)))
    if not attempts:
        return best
    floors = {tensor.origin[:2]: floor for tensor, floor in draft.seen.floors.items() if tensor.origin}
    reference = _softened(draft.model, floors)
    judge = Judge(reference, picks, draft.settings, outputs_of(reference, picks, draft.settings.threads))
    highest, random = judge.score(_softened(best.model, floors)).sqnr, np.random.default_rng(0)
    changes = [*_OTHER_SETTINGS, *[{}] * attempts][:attempts]
    for done, change in enumerate(changes):
        workshop.progress("Trying other scales", done, attempts)
        # The first layers matter most, and changing one changes the rounding of all after it. So they settle first.
        settled = int(len(workshop.operators) * (done / attempts) ** 3 / 2)
        stretches = [*best.style.stretches, *[1.0] * settled][:settled]
        stretches += (1 + _MAX_STRETCH * random.random(len(workshop.operators) - settled)).tolist()
        style = best.style._replace(**change or {"stretches": tuple(stretches)})
        candidate = workshop.build(best.widening, best.techniques, style)
        if (sqnr := judge.score(_softened(candidate.model, floors)).sqnr) > highest:
            best, highest = candidate, sqnr
    return best


def _softened(model: Model, floors: dict[tuple[int, int], float]) -> Model:
    """Ends a classifier in a flatter float softmax. The real one hides the error on every sample that it is sure of."""
    twin = model.copy()
    for graph in twin.entry_graphs():
        producers = graph.producers()
        for position, output in enumerate(graph.outputs):
            op = producers.get(output)
            op = producers.get(op.operand(0)) if op and op.kind in ("QUANTIZE", "DEQUANTIZE") else op
            if op and op.kind == "SOFTMAX" and output.origin and output.origin[:2] in floors:
                graph.operators += _flatter(op, floors[output.origin[:2]])
                graph.outputs[position] = graph.operators[-1].outputs[0]
        graph.tidy()
    twin.signatures = []
    return twin


def _flatter(softmax: Operator, floor: float) -> list[Operator]:
    logits, beta = softmax.operand(0), softmax.options.get("beta", 1.0)
    real, bounded, scores = (Tensor(name, logits.shape) for name in ("real", "bounded", "scores"))
    steps = [Operator("DEQUANTIZE", [logits], [real])] if logits.quantization else []
    return [
        *steps,
        Operator("MAXIMUM", [real if steps else logits, constant("floor", floor - _DEPTH / (beta or 1))], [bounded]),
        Operator("SOFTMAX", [bounded], [scores], {"beta": beta / _TEMPERATURE}),
    ]
