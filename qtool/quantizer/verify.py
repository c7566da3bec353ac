"""Makes sure that a written model works, before it gets its name."""

from __future__ import annotations

from collections import Counter
from pathlib import Path
from typing import NamedTuple

from qtool import formats
from qtool.errors import GateError
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.model import Model
from qtool.quantizer.options.settings import Settings
from qtool.runtime import RunError
from qtool.runtime.litert import Program
from qtool.targets.finding import Finding
from qtool.targets.rules import findings
from qtool.transforms.cut import is_opaque

# The custom operators that LiteRT has built in.
_KNOWN_CUSTOM = ("TFLite_Detection_PostProcess", "AudioSpectrogram", "Mfcc")


class Proof(NamedTuple):
    method: str  # run, simulated, loaded or validated
    score: Score | None
    size: int
    warnings: list[str]


def verify(model: Model, path: Path, settings: Settings, evaluator: Evaluator | None) -> Proof:
    """`path` holds `model`. Raises if it breaks a rule of the target, or if LiteRT should run it and does not."""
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
    method = ("simulated" if simulate else "run") if score else "loaded" if loadable else "validated"
    return Proof(method, score, path.stat().st_size, _require_runnable(model, settings))


_REMEDY = "Nothing was written. If `qtool check` passes the float model, name that operator with --keep-float."


def _load(model: Model, path: Path, evaluator: Evaluator | None, partly_run: bool) -> None:
    """Without delegates, which would copy all the weights. Graphs that the evaluator runs whole need no more proof."""
    judged = {samples.graph_index for samples, _ in evaluator.samples} if evaluator and not partly_run else set()
    with Program(model, path) as program:
        for index in map(model.graphs.index, model.entry_graphs()):
            if index not in judged:
                program.session(index, kernels="builtin")


def _grouped(found: list[Finding]) -> list[str]:
    """One line for each kind of finding."""
    counts = Counter((finding.message, finding.remedy) for finding in found)
    first = {(finding.message, finding.remedy): finding.tensor for finding in reversed(found)}
    return [f"{first[key]}{f' and {n - 1} more' if n > 1 else ''}: {' '.join(key)}" for key, n in counts.items()]


def _require_runnable(model: Model, settings: Settings) -> list[str]:
    """Returns the lesser findings, as warnings. A custom operator is one, since applications register their own."""
    custom = {op.name for op in model.operators() if op.kind == "CUSTOM"}
    found = findings(model, settings.target)
    if errors := [finding for finding in found if finding.severity == "error" and finding.tensor not in custom]:
        listed = "".join(f"\n  {line}" for line in _grouped(errors))
        dynamic = any(-1 in tensor.declared_shape for tensor in model.graphs[0].inputs)
        hint = "An export with fixed input shapes needs fewer kinds of operator. " if dynamic else ""
        raise GateError(
            f"{settings.target.title} would not run {model.path} correctly, so nothing was written.{listed}\n"
            f"{hint}You can also end the model before such an operator with --cut-at, or choose another --target."
        )
    return _grouped(found)
