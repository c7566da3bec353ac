"""Makes sure that a written model works, before it gets its name."""

from __future__ import annotations

from pathlib import Path
from typing import NamedTuple

from qtool import formats
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.model import Model
from qtool.quantizer.options.settings import Settings
from qtool.runtime import RunError
from qtool.runtime.litert import Program
from qtool.transforms.cut import is_opaque

# The custom operators that LiteRT has built in.
_KNOWN_CUSTOM = ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc")


class Proof(NamedTuple):
    method: str  # run, simulated, loaded or validated
    score: Score | None


def verify(model: Model, path: Path, settings: Settings, evaluator: Evaluator | None) -> Proof:
    """`path` holds `model`. Raises if LiteRT should run it and does not."""
    opaque = [op for op in model.operators() if is_opaque(op)]
    simulate = settings.target.needs_simulation(model)
    loadable = not simulate and all(op.custom_code in _KNOWN_CUSTOM for op in opaque)
    try:
        if not loadable or model.format != "tflite":
            formats.load(path)
        if loadable:
            _load(model, path, evaluator, partly_run=bool(opaque))
        score = evaluator.score(model, path) if evaluator else None
    except RunError as error:
        raise RunError(model.path, f"the quantized model does not work: {error.cause}", _REMEDY) from None
    if score:
        return Proof("simulated" if simulate else "run", score)
    return Proof("loaded" if loadable else "validated", None)


_REMEDY = "Nothing was written. If `qtool check` passes the float model, name that operator with --keep-float."


def _load(model: Model, path: Path, evaluator: Evaluator | None, partly_run: bool) -> None:
    """Without delegates, which would copy all the weights. Graphs that the judge runs whole need no more proof."""
    judged = {samples.graph_index for samples, _ in evaluator.samples} if evaluator and not partly_run else set()
    with Program(model, path) as program:
        for index in map(model.graphs.index, model.entry_graphs()):
            if index not in judged:
                program.session(index, kernels="builtin")
