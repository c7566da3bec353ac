"""What a result's integer outputs cannot express. No figure on samples like the calibration data shows it."""

from __future__ import annotations

import math
from collections.abc import Iterator

from qtool.evaluation.evaluator import Score
from qtool.evaluation.parts import MOST_QUANTITIES
from qtool.evaluation.postprocessing import last_step
from qtool.model import Model
from qtool.operators import RECORDS, Trait, has_trait
from qtool.options.settings import Settings
from qtool.plan.encodings import Encoding
from qtool.reports.advice import for_ranking
from qtool.reports.results.quantize import OutputRange
from qtool.transforms.joins import head_of

_PASSES_ON = Trait.CONVERTS | Trait.REORDERS
_SIGMOID_STEP = 1 / 256


def output_ranges(model: Model) -> Iterator[OutputRange]:
    """Of the outputs that hold a few quantities in integers."""
    for graph in model.entry_graphs():
        producers = graph.producers()
        for position, output in enumerate(graph.outputs):
            codes = output
            while not codes.quantization and (op := producers.get(codes)) and has_trait(op, _PASSES_ON):
                codes = op.operand(0)
            is_few = 0 < math.prod(output.shape[1:]) <= MOST_QUANTITIES and -1 not in output.declared_shape[1:]
            is_bounded = (step := last_step(graph, output)) in RECORDS and RECORDS[step].scale_rule == "fixed"
            if is_few and not is_bounded and (encoding := Encoding.of(codes)).scale:
                low, high, scale = (float(f"{value:.4g}") for value in (*encoding.range, encoding.scale))
                yield {"name": output.name or str(position), "low": low, "high": high, "step": scale}


def tied_scores(model: Model, score: Score | None, settings: Settings) -> Iterator[str]:
    """The SQNR of a rare event's probability is that of its few high values."""
    sigmoids = (op for graph in model.entry_graphs() for op in head_of(graph) if op.kind == "LOGISTIC")
    if not (score and any(op.outputs[0].dtype in ("int8", "uint8") for op in sigmoids)):
        return
    for error in (error for error in score.errors if error.is_sigmoid and error.part.is_whole):
        pairs = zip(error.signals, error.noises, strict=True)
        zeros, count = sum(0 < signal <= noise < _SIGMOID_STEP**2 for signal, noise in pairs), len(error.signals)
        if 2 * zeros > count:
            tied = f"On {zeros} of {count} samples, {error.part.name} is under the 8-bit step of 1/256, and becomes 0."
            yield f"{tied} {for_ranking(settings)}".strip()
