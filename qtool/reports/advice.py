"""Warns of a result that is slow or poor, and names flags that `quantize` accepts for this model and target."""

from __future__ import annotations

from qtool.evaluation.evaluator import Evaluator, Score
from qtool.evaluation.latency import Latency, slowness
from qtool.evaluation.tasks.task import POOR_DB, Task
from qtool.model import Graph, Model
from qtool.options.settings import Settings
from qtool.plan.raw_inputs import normalizes_an_input

_LONGEST_NAME = 40
_BROKEN_DB = 6.0  # no way of reading the outputs survives an error of half


def slow_result(quantized: Graph, settings: Settings, latency: Latency) -> str | None:
    costs = settings.target.costs
    return slowness(latency, quantized, costs, _faster_flags(settings)) if costs else None


def _faster_flags(settings: Settings) -> str:
    if settings.mode == "int16":
        return "For a CPU, use --mode int8."
    if settings.weights == "int4":
        return "For speed, use --weights int8."
    if settings.prefer != "speed":
        return f"For a CPU, {'leave out --strict and ' if settings.strict else ''}use --prefer speed."
    if settings.keeps_layers and settings.is_static:
        return "Leave out --mode, so that layers too can be chosen for speed."
    return "--mode weight-only runs as fast as float, and is as small."


def poor_result(model: Model, settings: Settings, score: Score | None, evaluator: Evaluator | None) -> list[str]:
    """By the task's figure where there is one. Where the outputs call for task flags, SQNR is no judge."""
    if score is None or evaluator is None:
        return []
    suggestions, task = evaluator.suggestions(), score.task
    if task and (check := task.failed_check()) and not task.is_headline_poor():
        return [f"The result is poor. {check.message}"]
    is_poor = task.is_headline_poor() if task else None
    if is_poor is None:
        is_poor = score.sqnr < (_BROKEN_DB if suggestions else POOR_DB)
    if not is_poor:
        return []
    remedies = remedies_for(model, settings, score, evaluator.reference)
    explore = "`qtool explore` measures the other forms, and `qtool compare` shows which tensor is to blame."
    return [
        f"The result is poor: {finding_of(score)}. Try {remedies}. {explore}",
    ]


def remedies_for(model: Model, settings: Settings, score: Score, original: Model) -> str:
    return ", or ".join(_remedies(model, settings, score, original))


def _finding_of_task(task: Task) -> str:
    figure, value = task.figures[task.headline], task.result()[task.headline]
    unit = figure.unit if figure.unit in ("%", "") else f" {figure.unit}"
    return f"{task.headline} is {value:.4g}{unit} against the {'labels' if task.is_against_labels else 'float model'}"


def finding_of(score: Score) -> str:
    """The figure that speaks against a result."""
    if score.task and score.task.is_headline_poor() is not None:
        return _finding_of_task(score.task)
    if not score.errors:
        return ""
    worst = min(score.errors, key=lambda error: error.sqnr)
    name = worst.part.name
    if len(name) > _LONGEST_NAME:
        name = f"{'' if worst.part.is_whole else 'a part of '}output {worst.part.output}"
    return f"{name} has an SQNR of {worst.sqnr:.1f} dB"


def _remedies(model: Model, settings: Settings, score: Score, original: Model) -> list[str]:
    remedies = [] if settings.effort.refines else ["--effort normal"]
    goal, wider = _modest_goal(score), settings.target.wider_types
    is_part = not min(score.errors, key=lambda error: error.sqnr).part.is_whole
    if is_part and settings.output_type in ("int8", "uint8"):
        remedies += [] if settings.split_outputs else ["--split-outputs"]
        if "float32" in wider:
            remedies.append("--output-type float32")
        elif "int16" in wider:
            return [*remedies, f"--output-type int16 with {goal}"]
    if any(port.dtype in ("int8", "uint8") for port in model.graphs[0].inputs) and normalizes_an_input(original):
        remedy = "--input-type float32" if "float32" in wider else "an export that takes its input already normalized"
        remedies.append(f"{remedy} (the model normalizes raw features)")
    if settings.weights == "int4":
        if settings.mode in settings.target.block_modes and not (settings.block_size or settings.max_bytes):
            remedies.append("--block-size 32")
        remedies.append("--weights int8")
    if settings.max_bytes:
        remedies.append("a larger --max-bytes")
    if settings.target.integer_only:
        return [*remedies, "quantization-aware training"]
    return [*remedies, "leaving out --strict" if settings.strict else goal]


def _modest_goal(score: Score) -> str:
    task = score.task
    if task and task.is_headline_poor() and task.figures[task.headline].poor and not task.is_against_labels:
        return f"--goal {task.headline}={task.figures[task.headline].poor:g}"
    return f"--min-sqnr {max(POOR_DB, round(score.sqnr + 6)) if score.sqnr >= POOR_DB else POOR_DB:g}"
