"""Whether a quantized model is good. `quantize`, `compare` and `explore` all ask `judge`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple, TypedDict

from qtool.evaluation.evidence import unmeasured_outputs
from qtool.evaluation.intervals import task_interval
from qtool.evaluation.output_error import PartError
from qtool.evaluation.postprocessing import tail
from qtool.evaluation.sqnr import BEST_DB
from qtool.evaluation.tasks.task import POOR_DB, Task
from qtool.model import Graph, Model, Operator
from qtool.operators import record_of
from qtool.search.constraints import MARGIN_DB
from qtool.transforms.cut import before_opaque_operators, has_opaque_operators

Grade = Literal["good", "fair", "poor", "unknown"]

_LONGEST_NAME = 40
_FEW_SAMPLES = 16  # the estimated loss was checked against counts down to this many
_HOPELESS_DB = 6.0  # no way of reading the outputs survives an error of half


class Verdict(TypedDict):
    grade: Grade
    reason: str


class Evidence(NamedTuple):
    task: Task | None
    errors: Sequence[PartError]  # of each output, and of each part of one
    has_raw_logits: bool = False  # outputs look like logits, and no flag says how they are read
    picks_rows: bool = False
    lacks_signatures: bool = False  # some had no data


def judge(evidence: Evidence | None) -> Verdict:
    """A loss that was seen is poor whatever else is unknown. Good needs all to be measured, and within the margin."""
    if evidence is None or not (evidence.task or evidence.errors):
        return Verdict(grade="unknown", reason="accuracy was not measured")
    task = evidence.task
    is_silent = bool(task and task.silence())
    if task and (check := task.failed_check()) and not task.is_headline_poor():
        verdict = Verdict(grade="poor", reason=check.message.rstrip("."))
    else:
        verdict = _by_task(task, evidence.errors) if task and not is_silent else _by_sqnr(evidence)
    count = len(task.records) if task else len(evidence.errors[0].noises)
    if count < _FEW_SAMPLES and verdict["grade"] != "unknown":
        verdict["reason"] += f"; but that rests on only {count} sample{'s' * (count != 1)}"
    if verdict["grade"] == "poor":
        return verdict
    if is_silent or any(unmeasured_outputs(evidence.errors, task)):
        return Verdict(grade="unknown", reason="these samples do not exercise every output")
    if evidence.lacks_signatures:
        return Verdict(grade="unknown", reason=f"a signature had no data; in the rest, {verdict['reason']}")
    return verdict


def _by_task(task: Task, errors: Sequence[PartError]) -> Verdict:
    """A count over a few samples moves by chance, so the smooth loss has a say in both directions."""
    loss, figure = task.loss(), task.figures[task.headline]
    poor_loss = 1 - figure.poor / figure.whole if figure.poor and figure.whole else None
    if task.is_headline_poor() and not (poor_loss and loss < poor_loss / 2 and _may_reach(task, figure.poor)):
        return Verdict(grade="poor", reason=finding(task, ()))
    digits = 2 if abs(loss - task.margin) < 0.001 else 1  # or it would read as the margin itself
    estimate = f"the estimated loss is {100 * loss:.{digits}f} points"
    if poor_loss and loss > poor_loss:
        return Verdict(grade="poor", reason=f"{estimate} of {task.headline}")
    if loss > task.margin:
        return Verdict(grade="fair", reason=f"{estimate}, which is over the margin of {100 * task.margin:g}")
    if task.is_headline_poor():
        return Verdict(grade="fair", reason=f"{finding(task, ())}, which may be chance: {estimate}")
    if moved := [e for e in errors if e.part.is_whole and e.part.output in task.read and e.sqnr < task.least_db]:
        return Verdict(grade="fair", reason=f"the answers hold, but not their scores: {finding(None, moved)}")
    unread = [error for error in task.other_errors if any(error.signals)]
    if any(error.sqnr < MARGIN_DB for error in unread):
        return Verdict(grade="fair", reason=f"outside the task, {finding(None, unread)}; the margin is {MARGIN_DB:g}")
    reason = f"{estimate}, within the margin of {100 * task.margin:g}"
    least = (1 - task.margin) * figure.whole if figure.whole and not task.is_against_labels else None
    if least is None or task.result().get(task.headline, least) >= least:
        return Verdict(grade="good", reason=reason)
    if _may_reach(task, least):
        return Verdict(grade="good", reason=f"{reason}; {finding(task, ())}, which may be chance")
    return Verdict(
        grade="fair", reason=f"{finding(task, ())}, which loses more than the margin of {100 * task.margin:g}"
    )


def _may_reach(task: Task, value: float | None) -> bool:
    """Whether the headline could be so high on more data."""
    interval = None if task.is_against_labels else task_interval(task)
    return interval is not None and interval[1] >= (value or 0)


def _by_sqnr(evidence: Evidence) -> Verdict:
    errors = [error for error in evidence.errors if not error.is_silent_in_both]
    sqnr, found = min((error.sqnr for error in errors), default=BEST_DB), finding(None, errors)
    is_sorted = evidence.task.sorts_rows if evidence.task else evidence.picks_rows
    if is_sorted and sqnr < MARGIN_DB:
        return Verdict(grade="unknown", reason=f"{found}, but qtool cannot read the rows that the model picks")
    if sqnr < (_HOPELESS_DB if evidence.has_raw_logits else POOR_DB):
        unread = "" if evidence.task else "; qtool cannot read the outputs as a task"
        return Verdict(grade="poor", reason=found + unread)
    if evidence.has_raw_logits:
        return Verdict(grade="unknown", reason="qtool cannot read the outputs, and SQNR says little about logits")
    grade: Grade = "good" if sqnr >= MARGIN_DB else "fair"
    level = f"{'at least' if grade == 'good' else 'under'} the margin of {MARGIN_DB:g} dB"
    return Verdict(grade=grade, reason=f"by SQNR alone, which is {level}; qtool cannot read the outputs as a task")


def finding(task: Task | None, errors: Sequence[PartError]) -> str:
    """The figure that speaks against a result."""
    if task and task.is_headline_poor() is not None:
        figure, value = task.figures[task.headline], task.result()[task.headline]
        unit = figure.unit if figure.unit in ("%", "") else f" {figure.unit}"
        truth = "labels" if task.is_against_labels else "float model"
        return f"{task.headline} is {value:.4g}{unit} against the {truth}"
    if not errors:
        return ""
    worst = min(errors, key=lambda error: error.sqnr)
    name = worst.part.name
    if len(name) > _LONGEST_NAME:
        name = f"{'' if worst.part.is_whole else 'a part of '}output {worst.part.output}"
    digits = 2 if round(worst.sqnr, 1) in (MARGIN_DB, POOR_DB) else 1  # or it would read as the limit itself
    return f"{name} has an SQNR of {worst.sqnr:.{digits}f} dB"


def worst_of(verdicts: Mapping[str, Verdict]) -> Verdict:
    """For a bundle, from those of its models by their names."""
    name = min(verdicts, key=lambda name: ("poor", "unknown", "fair", "good").index(verdicts[name]["grade"]))
    return Verdict(grade=verdicts[name]["grade"], reason=f"in {name}, {verdicts[name]['reason']}")


def in_words(verdict: Verdict) -> str:
    return f"{verdict['grade']}: {verdict['reason']}"


def picks_rows(model: Model, errors: Sequence[PartError]) -> bool:
    """As a top-k, an argmax and a suppression do, which find indices by the values.

    So does a comparison, as for a tree's mask of leaves, if only the outputs that it decides are poor.
    """
    if any(map(_finds_indices_by_values, before_opaque_operators(model).graphs)):
        return True
    graph, *others = model.entry_graphs()
    if others or has_opaque_operators(model):  # the errors are then not all of this graph's outputs
        return False
    poor = {graph.outputs[error.part.output] for error in errors if error.sqnr < POOR_DB}
    return bool(poor) and all(any(_compares_values(graph, op) for op in tail(graph, output)) for output in poor)


def _compares_values(graph: Graph, op: Operator) -> bool:
    """Those of a layer, and not a mask that is an input."""
    if not any(tensor.dtype == "bool" for tensor in op.outputs):
        return False
    return any(record_of(source).is_layer for source in tail(graph, op.outputs[0]))


def _finds_indices_by_values(graph: Graph) -> bool:
    """By values that quantizing changes. A text model also selects among its ids and positions, and those are exact."""
    inexact = {tensor for tensor in graph.inputs if tensor.dtype == "float32" or tensor.quantization}
    for op in graph.operators:
        is_reached = op.kind != "SHAPE" and not inexact.isdisjoint(op.operands)
        finds_indices = any(tensor.dtype in ("int32", "int64") for tensor in op.outputs)
        if is_reached and finds_indices and not op.subgraphs and op.kind != "CAST":
            return True
        if is_reached or record_of(op).weight_positions:
            inexact.update(tensor for tensor in op.outputs if tensor.dtype not in ("int32", "int64"))
    return False
