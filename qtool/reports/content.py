"""What every form of the report says, as plain text and tables."""

from __future__ import annotations

import shlex
from typing import TYPE_CHECKING, NamedTuple

from qtool.evaluation.latency import Latency
from qtool.evaluation.output_error import OutputReport, PartReport
from qtool.evaluation.sqnr import BEST_DB
from qtool.evaluation.tasks import TASKS
from qtool.evaluation.tasks.classify import Accuracy
from qtool.evaluation.tasks.task import TaskReport
from qtool.reports.verdict import in_words
from qtool.text import printable

if TYPE_CHECKING:
    from qtool.reports.results.compare import ChangedSample, CompareReport, Suspect, TensorError


class Cell(NamedTuple):
    text: str
    value: float | None = None  # what the column sorts by, if not the text


class Table(NamedTuple):
    """The first column holds names, and those after `text_columns` hold numbers."""

    headers: list[str]
    rows: list[list[Cell]]
    text_columns: int = 1


def latency_facts(latency: Latency) -> dict[str, str]:
    found = {}
    if (ratio := latency["estimated_ratio"]) is not None:
        found["Estimate"] = f"{ratio:.2f} times float's time, by the costs of --cpu {latency['cpu']}"
    if latency["ratio"] is not None:
        times = f"{latency['float_ms']:.3g} -> {latency['quantized_ms']:.3g} ms"
        found["Latency"] = f"{times} ({latency['ratio']:.2f} times float), on one thread of this machine"
    return found


def title_of(entry: OutputReport) -> str:
    return _after_signature(entry["signature"], entry["name"])


def layer_title(entry: TensorError | Suspect) -> str:
    return _after_signature(entry["signature"], entry["short_name"])


def _after_signature(signature: str | None, name: str) -> str:
    """There is one only where the model has several."""
    return printable(name if signature is None else f"{signature}: {name}")


def in_decibels(value: float) -> str:
    return "exact" if value >= BEST_DB else f"{value:.1f} dB"


def gate_count(report: CompareReport) -> str:
    gates, failed = report["gates"], sum(not gate["ok"] for gate in report["gates"])
    if not gates:
        return "No gates set"
    return f"{failed} of {len(gates)} gates failed" if failed else f"{len(gates)} of {len(gates)} gates passed"


def facts(report: CompareReport) -> dict[str, str]:
    original, quantized = report["models"]["float"], report["models"]["quantized"]
    runtime = "a simulation in float" if report["simulated"] else report["settings"]["runtime"]
    found = {
        "Verdict": printable(in_words(report["verdict"])),
        "Float": f"{printable(original['path'])}, {original['bytes']:,} bytes",
        "Quantized": f"{printable(quantized['path'])}, {quantized['bytes']:,} bytes "
        f"({quantized['bytes'] / original['bytes']:.0%})",
        "Data": f"{report['samples']:,} sample{'s' * (report['samples'] != 1)}, run on {runtime}",
    }
    if task := report["task"]:
        found["Task"] = f"{task['name']}, against {truth_of(task)}: {task_figures(task)}"
    else:
        found["Task"] = "none that qtool recognizes, so the outputs are judged by SQNR alone. --task names one"
    found["SQNR"] = f"{in_decibels(report['sqnr_db'])} (worst output or part)"
    if accuracy := report["accuracy"]:
        low, high = accuracy["drop_interval"]
        found["Top-1"] = f"{accuracy['top1']:.2f}% quantized, {accuracy['float_top1']:.2f}% float"
        found["Drop"] = (
            f"{accuracy['drop']:.2f} points (95% interval {low:.2f} to {high:.2f}): {significance(accuracy)}"
        )
    found |= latency_facts(report["latency"])
    if report["metric"] is not None:
        found["Metric"] = f"{report['metric']:.6g}"
    return found


def truth_of(task: TaskReport) -> str:
    return "the labels" if task["headline"] in (task["float_figures"] or ()) else "the float model"


def task_figures(task: TaskReport) -> str:
    def described(name: str, value: float) -> str:
        figure, before = TASKS[task["name"]].figures[name], (task["float_figures"] or {}).get(name)
        own = "" if before is None else f" (float {with_unit(before, figure.unit)})"
        if own and figure.ignores_labels:
            own = " with the float model"
        return f"{name} {with_unit(value, figure.unit)}{own}"

    return ", ".join(described(*figure) for figure in task["figures"].items()) or "nothing to measure"


def with_unit(value: float, unit: str) -> str:
    return f"{value:.1f}%" if unit == "%" else in_decibels(value) if unit == "dB" else f"{value:.4g}"


def change(sample: ChangedSample) -> str:
    """Of one of the samples that changed most."""
    differs = sample["float"] != sample["quantized"]
    return printable(sample["name"] + f": {sample['float']} -> {sample['quantized']}" * differs)


def significance(accuracy: Accuracy) -> str:
    return "more than noise" if accuracy["significant"] else "within noise"


def outputs_table(report: CompareReport) -> Table:
    def row(name: str, entry: PartReport, agreement: float | None = None) -> list[Cell]:
        return [
            Cell(name),
            _decibels(entry["sqnr_db"]),
            _number(entry["cosine"], "{:.5f}"),
            _number(entry["max_error"], "{:.3g}"),
            _number(agreement, "{:.2f}%"),
        ]

    rows = []
    for output in report["outputs"]:
        rows.append(row(title_of(output), output, output["top1_agreement"]))
        rows += [row(f"part {printable(part.get('short_name', part['name']))}", part) for part in output["parts"]]
    count = 5 if report["task"] and TASKS[report["task"]["name"]].has_classes else 4
    return Table(["Output", "SQNR", "Cosine", "Max error", "Same top-1"][:count], [row[:count] for row in rows])


def tensors_table(tensors: list[TensorError]) -> Table:
    rows = [
        [
            Cell(layer_title(tensor)),
            Cell(printable(tensor["operator"])),
            Cell(tensor["dtype"]),
            *(_decibels(tensor[key]) for key in ("sqnr_db", "own_sqnr_db", "effect_db")),
            *(_number(tensor[key], "{:.1f}%") for key in ("clipped_percent", "codes_used_percent")),
        ]
        for tensor in tensors
    ]
    return Table(["Tensor", "Operator", "Type", "So far", "Own", "Effect", "Clipped", "Codes"], rows, text_columns=3)


EXPLORE = (
    "Add the flags to your own command, but not --keep-float for an NPU, which has no float operators. "
    "To see what other forms cost in size and time, run qtool explore."
)
TENSOR_LEGEND = (
    "SQNR in dB. So far: with all the error up to here. Own: with this operator's error alone. "
    "Effect: of the outputs, with this operator's error alone. Codes: the share in use."
)


def most_harmful(report: CompareReport, count: int) -> list[TensorError]:
    """The tensors with the worst effect, in the graph's order."""
    tensors = report["tensors"]
    ranked = sorted(range(len(tensors)), key=lambda index: tensors[index]["effect_db"])
    return [tensors[index] for index in sorted(ranked[:count])]


def harm(suspect: Suspect) -> str:
    return (
        f"{printable(suspect['operator'])}; its error alone leaves the outputs at {in_decibels(suspect['effect_db'])}"
    )


def remedy(suspect: Suspect) -> str:
    return printable(shlex.join(suspect["flags"]))


def _decibels(value: float) -> Cell:
    return Cell(in_decibels(value).removesuffix(" dB"), value)


def _number(value: float | None, layout: str) -> Cell:
    return Cell("-") if value is None else Cell(layout.format(value), value)
