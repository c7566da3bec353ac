"""Makes sure that a written model works, before it gets its name."""

from __future__ import annotations

import itertools
from collections import Counter
from pathlib import Path
from typing import NamedTuple

from qtool import formats
from qtool.errors import GateError, MissingExtraError
from qtool.evaluation.evaluator import Evaluator, Score
from qtool.evaluation.goals import Goal
from qtool.model import Array, Model
from qtool.model.names import readable
from qtool.operators import POST_PROCESSOR
from qtool.options.settings import Settings
from qtool.runtime import RunError
from qtool.runtime.litert import Program
from qtool.runtime.runtimes import Runtime
from qtool.runtime.steps import run_samples
from qtool.runtime.subsets import SampleId
from qtool.search.constraints import CLEARLY, DESTROYED, margin_loss
from qtool.targets.finding import Finding
from qtool.targets.float16_arithmetic import arithmetic_of
from qtool.targets.rules import findings
from qtool.transforms.cut import before_opaque_operators, has_opaque_operators, is_opaque

# A device that is this far below LiteRT on the same file does more than round differently. Under the second figure
# that makes the model useless; a smaller loss is worth a warning while the result is under the third.
_FAULT_DB, _USELESS_DB = 10.0, 20.0
_NOTABLE_DB, _AMPLE_DB = 3.0, 40.0
_REMEDY = "Nothing was written. If `qtool check` passes the float model, name that operator with --keep-float."
_FIX_SHAPES = "Use --input-shape to give the inputs fixed shapes"


class Verification(NamedTuple):
    method: str  # run, simulated, loaded or validated
    score: Score | None
    size: int
    warnings: list[str]
    runtime: str | None = None  # that ran the result
    step_ms: float | None = None  # of a language model, for each token
    continuation: str | None = None  # of LiteRT-LM's prompt


def verify(
    model: Model, path: Path, settings: Settings, evaluator: Evaluator | None, earlier: Score | None = None
) -> Verification:
    """`path` holds `model`. Raises if it breaks a rule of the target, or does not work on LiteRT or on the target."""
    verification = _on_litert(model, path, settings, evaluator, earlier)
    runtime = settings.runner or settings.target.runtime
    if runtime is None or runtime.is_litert:
        return verification
    if not settings.runner and (own := [op for op in model.operators() if op.custom_code and not is_opaque(op)]):
        warning = f"The result was not run on {runtime.title}, which lacks {own[0].label} until you register it."
        return verification._replace(warnings=[*verification.warnings, warning])
    try:
        runtime.require_installed()
        if model.is_bundled:
            return verification  # LiteRT-LM runs the whole
        for index in _unjudged(model, evaluator) if settings.target.calls_any_signature else ():
            if index or evaluator:  # the trial loads the first
                runtime.open(Program(model), index)
        if evaluator:
            return _measured_on(runtime, model, path, settings, evaluator, verification)
        if settings.runner or settings.target.static_memory:  # the others may be far too large to run on a whim
            return _tried_on(runtime, model, path, settings, verification)
    except MissingExtraError as error:
        return verification._replace(
            warnings=[*verification.warnings, f"The result was not run on {runtime.title}. {error}"]
        )
    except RunError as error:
        remedy = _device_remedy(model, settings)
        raise RunError(model.path, f"the quantized model does not work: {error.cause}", remedy) from None
    return verification


def _device_remedy(model: Model, settings: Settings) -> str:
    if _has_open_inputs(model):
        return f"Nothing was written. {_FIX_SHAPES}, which devices handle better than open ones."
    if settings.runner:
        return (
            "Nothing was written. Try the runner on a model that works, with `qtool check MODEL --runner COMMAND`. "
            "If it passes, see that --target names its runtime."
        )
    return _REMEDY


def _has_open_inputs(model: Model) -> bool:
    return any(-1 in tensor.declared_shape for tensor in model.graphs[0].inputs)


def _on_litert(
    model: Model, path: Path, settings: Settings, evaluator: Evaluator | None, earlier: Score | None
) -> Verification:
    opaque = [op for op in model.operators() if is_opaque(op)]
    simulate = settings.target.needs_simulation(model)
    is_for_gpu = bool(settings.target.runtime and settings.target.runtime.is_gpu)
    runs_on_cpu = not simulate or is_for_gpu
    loadable = runs_on_cpu and all(op.custom_code == POST_PROCESSOR for op in opaque)
    try:
        if not loadable or model.format != "tflite":
            formats.load(path)
        if loadable:
            _load(model, path, evaluator, partly_run=bool(opaque))
        score = evaluator.score(model, path, earlier) if evaluator else None
    except RunError as error:
        raise RunError(model.path, f"the quantized model does not work: {error.cause}", _REMEDY) from None
    simulate |= bool(settings.target.costs) and arithmetic_of(model) == "float16"
    method = ("simulated" if simulate else "run") if score else "loaded" if loadable else "validated"
    warnings = _require_runnable(model, settings)
    if evaluator and score and simulate and is_for_gpu:
        warnings += _loss_on_fallback(evaluator.score_on_cpu(model, path), score)
    return Verification(method, score, path.stat().st_size, warnings, "litert" if method == "run" else None)


def _loss_on_fallback(on_cpu: Score, simulated: Score) -> list[str]:
    """A CPU rounds the input of each layer in dynamic range, which the GPU does not."""
    if margin_loss(on_cpu) <= max(DESTROYED, CLEARLY * margin_loss(simulated)):
        return []
    return [
        f"On a CPU the result is less accurate than on the GPU: its SQNR is {on_cpu.sqnr:.1f} dB, against "
        f"{simulated.sqnr:.1f} dB. If your application may fall back on the CPU, add --mode float16."
    ]


def _measured_on(
    runtime: Runtime, model: Model, path: Path, settings: Settings, evaluator: Evaluator, verification: Verification
) -> Verification:
    """The same samples as on LiteRT, whose score is in `proof`."""
    assert verification.score is not None
    runnable, warnings = before_opaque_operators(model), list(verification.warnings)
    outputs: dict[SampleId, list[Array]] = {}
    for samples, ids in itertools.groupby(evaluator.samples, key=lambda sample: sample[0]):
        indices = [index for _, index in ids]
        session = runtime.open(Program(runnable), samples.graph_index, path if runnable is model else None)
        outputs |= zip(((samples, index) for index in indices), run_samples(session, samples, indices), strict=True)
    score = evaluator.score_outputs(evaluator.joined(model, outputs))
    if runnable is not model:
        warnings.append(f"Only the part ahead of the custom operators was run on {runtime.title}.")
    loss = verification.score.sqnr - score.sqnr
    stand_in = "in simulation" if verification.method == "simulated" else "on LiteRT"
    figures = f"{score.sqnr:.1f} dB on {runtime.title}, against {verification.score.sqnr:.1f} dB {stand_in}"
    if loss > _FAULT_DB and score.sqnr < _USELESS_DB:
        raise GateError(
            f"The result of {model.path} is computed wrongly: its SQNR is {figures}. Nothing was written. "
            "See that --target names this runtime. --cut-at finds the operator, and --keep-float may avoid it."
        )
    if missed := next((goal for goal in settings.goals if _is_lost(goal, verification.score, score)), None):
        figure = score.figures[missed.name]
        raise GateError(
            f"{missed} is met {stand_in}, but {runtime.title} gives {figure:.4g}. Nothing was written. "
            "The search stopped at the goal, so a slightly stricter one leaves room for that difference."
        )
    if loss > _NOTABLE_DB and score.sqnr < _AMPLE_DB:
        warnings.append(f"The SQNR is {figures}.")
    return Verification("run", score, verification.size, warnings, runtime.name)


def _is_lost(goal: Goal, before: Score, after: Score) -> bool:
    return goal.name in after.figures and goal.margin(after.figures) < min(goal.margin(before.figures), 0)


def _tried_on(
    runtime: Runtime, model: Model, path: Path, settings: Settings, verification: Verification
) -> Verification:
    """Without data, made-up samples at least show whether it computes what LiteRT does."""
    from qtool.analysis.trial import run_trial

    if not settings.runner and has_opaque_operators(model):
        return verification  # applications register those
    trial = run_trial(model, path, settings.target, runtime)
    if errors := [finding.message for finding in trial.findings if finding.severity == "error"]:
        raise RunError(model.path, " ".join(errors), _REMEDY)
    warnings = [*verification.warnings, *trial.warnings, *(finding.message for finding in trial.findings)]
    return verification._replace(warnings=warnings, runtime=runtime.name if trial.ran else None)


def _load(model: Model, path: Path, evaluator: Evaluator | None, partly_run: bool) -> None:
    """Without delegates, which would copy all the weights. Graphs that the evaluator runs whole need no more proof."""
    with Program(model, path) as program:
        for index in _unjudged(model, None if partly_run else evaluator):
            program.session(index, kernels="builtin")


def _unjudged(model: Model, evaluator: Evaluator | None) -> list[int]:
    """The indices of the entry graphs that no sample runs."""
    judged = {samples.graph_index for samples, _ in evaluator.samples} if evaluator else set()
    return [index for index in map(model.graphs.index, model.entry_graphs()) if index not in judged]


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
        hint = f"{_FIX_SHAPES}, which need fewer kinds of operator. " if _has_open_inputs(model) else ""
        if settings.target.integer_only and any(rule.precision == "float32" for rule in settings.rules):
            hint += f"--target {settings.target.name} runs no float operator, so leave out --keep-float. "
        raise GateError(
            f"{settings.target.title} would not run {model.path} correctly, so nothing was written.",
            *(f"  {line}" for line in _grouped(errors)),
            f"{hint}You can also end the model before such an operator with --cut-at, or choose another --target.",
        )
    return _grouped([finding._replace(tensor=finding.tensor and readable(finding.tensor)) for finding in found])
