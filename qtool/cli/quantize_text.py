"""The summary of `quantize`: the verdict first, and about a dozen lines in all."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

import click

from qtool.cli.language_text import show_quantized
from qtool.cli.output import printable, runtimes_in_words, size_in_words
from qtool.evaluation.tasks import TASKS
from qtool.reports.content import latency_facts
from qtool.reports.verdict import in_words
from qtool.targets import TARGETS
from qtool.targets.modes import STATIC

if TYPE_CHECKING:
    from qtool.evaluation.tasks.task import TaskReport
    from qtool.reports.results.quantize import OutputRange, QuantizeReport, WideOperator

_SHOWN_REASONS, _SHOWN_RANGES = 2, 3
_PROOFS = {
    "simulated": "simulated in float",
    "loaded": "loaded on LiteRT, but not run: accuracy is not measured",
    "validated": "validated and read back, but not run: accuracy is not measured",
}
_RUNTIMES = {
    "litert": "LiteRT",
    "gpu": "LiteRT's GPU accelerator",
    "tflite-micro": "TFLite Micro's reference kernels",
    "runner": "the runner",
}


def show_summary(report: QuantizeReport, *, verbose: bool) -> None:
    verdict = [f"  Verdict    {in_words(report['verdict'])}"]
    verdict += [f"             {each['message']}" for each in report["diagnostics"] if each["code"] == "outside-margin"]
    left = _left_wide(report["wide_operators"], verbose=verbose)
    if "language" in report:
        return show_quantized(report, verdict, _unproved_target(report) + left)
    settings = report["settings"]
    weights = ", int4 weights" if settings["weights"] == "int4" else ""
    counts = ", ".join(f"{count} {precision}" for precision, count in report["operators"].items())
    lines = [
        f"Wrote {report['output']['path']} ({report['form']}{weights}, for {settings['target']})",
        *verdict,
        *_task(report["task"]),
        f"  {_accuracy(report)}",
        *_ranges(report["output_ranges"]),
        *_unproved_target(report),
        f"  Size       {size_in_words(report)}",
        *(f"  {label:10} {fact}" for label, fact in latency_facts(report["latency"]).items()),
        f"  Operators  {counts or 'none on float tensors'}",
    ]
    if settings["arithmetic"] == "float16":
        lines.append("  Arithmetic float16 on Arm cores that have it, and float32 on other CPUs")
    if runtimes := runtimes_in_words(report):
        lines.append(f"  Runtime    {runtimes}")
    if report["int4_operators"] and not weights:
        lines.append(f"  Weights    int4 in {len(report['int4_operators'])} of those, which --json names")
    for each in report["approximations"]:
        where = f"{each['count']} {each['function']}, which the target lacks"
        lines.append(f"  Replaced   {where}, by an approximation that is off by at most {each['max_error']:.2g}")
    for step in report["steps"]:
        if "latency_ratio" in step:
            lines.append(
                f"  Added      {step['name']}, which makes the model take {step['latency_ratio']:.2f} times as long"
            )
        elif verbose and not step["kept"]:
            lines.append(f"  Dropped    {step['name']}, which did not help on the held-back samples")
    lines += left
    if any(op["for_speed"] for op in report["wide_operators"]):
        remedy = (
            "--prefer integer forbids that" if settings["mode"] == "dynamic" else "For an NPU, add --prefer integer"
        )
        which = "Some" if report["operators"].keys() & STATIC or settings["mode"] not in STATIC else "All"
        lines.append(f"{which} operators have float activations, which is faster or more accurate on a CPU. {remedy}.")
    if not report["samples"]["used"] and settings["mode"] in ("dynamic", "weight-only") and _prefers_integers(report):
        lines.append(
            "Activations are still float. To measure and limit the loss, or for integers, add --calibration DATA."
        )
    click.echo("\n".join(map(printable, lines)))


def _task(task: TaskReport | None) -> list[str]:
    if not task:
        return []
    name, figures = task["headline"], task["figures"]
    if name not in figures:
        return [f"  Task       {task['name']}: the float model finds nothing in these samples to compare with"]
    known = TASKS[task["name"]].figures
    labelled = [f"{n} {value:.4g}" for n, value in (task["float_figures"] or {}).items() if not known[n].ignores_labels]
    truth = f"the labels; float has {labelled[0]}" if labelled else "the float model"
    interval = " (likely {:.4g} to {:.4g})".format(*task["interval"]) if task["interval"] else ""
    others = "".join(f", {other} {value:.4g}" for other, value in figures.items() if other != name)
    unit = task["unit"] if task["unit"] in ("%", "") else f" {task['unit']}"
    whose = " with the float model" if labelled and known[name].ignores_labels else ""
    return [f"  Task       {task['name']}: {name} {figures[name]:.4g}{unit}{whose}{interval}{others}, against {truth}"]


def _accuracy(report: QuantizeReport) -> str:
    samples, runtime = report["samples"], report["proved_on"]
    proof = f"run on {_RUNTIMES.get(runtime, runtime)}" if runtime else _PROOFS[report["proof"]]
    if report["proof"] == "simulated" and report["settings"]["arithmetic"] == "float16" and not runtime:
        proof = "with float16 simulated"
    if runtime and report["proof"] != "run":
        proof += " with made-up samples: accuracy is not measured"
    measured = f"on {samples['judged']} {'held-back' if samples['held_back'] else 'calibration'} samples, {proof}"
    if report["sqnr_db"] is not None:
        low, high = report["sqnr_interval"] or (report["sqnr_db"],) * 2
        return f"SQNR       {report['sqnr_db']:.1f} dB (likely {low:.1f} to {high:.1f}) {measured}"
    if report["outputs"]:
        worst = min(output["sqnr_db"] for output in report["outputs"])
        return f"SQNR       not of the outputs; {worst:.1f} dB ahead of the custom operator, {measured}"
    return f"Proof      {proof}"


def _ranges(ranges: list[OutputRange]) -> list[str]:
    if not ranges:
        return []
    spans = [f"{each['low']:g} to {each['high']:g}" for each in ranges[:_SHOWN_RANGES]]
    more = " and more" * (len(ranges) > _SHOWN_RANGES)
    return [f"  Range      {', '.join(spans)}{more}, by calibration; an output beyond that is clipped"]


def _prefers_integers(report: QuantizeReport) -> bool:
    return TARGETS[report["settings"]["target"]].mode_with_data != "dynamic"


def _unproved_target(report: QuantizeReport) -> list[str]:
    target = report["settings"]["target"]
    own = TARGETS[target].runtime
    if report["proved_on"] in (target, "runner") or (own and own.is_litert):  # LiteRT's proof is on its own line
        return []
    remedy = "" if own and own.is_gpu else " --runner COMMAND measures on it."
    return [f"  Target     {target} was not run: only its rules were applied.{remedy}"]


def _left_wide(operators: list[WideOperator], *, verbose: bool) -> list[str]:
    """Every operator under its reason, or only the commonest reasons."""
    by_reason = defaultdict(list)
    for op in operators:
        by_reason[op["precision"], op["reason"]].append(f"{op['type']} {op['short_name']}")
    lines = []
    if verbose:
        for (precision, reason), names in by_reason.items():
            lines += [f"  Left {precision}: {reason}", *(f"    {name}" for name in names)]
        return lines
    ranked = sorted(by_reason.items(), key=lambda item: -len(item[1]))[:_SHOWN_REASONS]
    for (precision, reason), alike in ranked:
        which = alike[0] if len(alike) == 1 else f"{len(alike)} operators"
        lines.append(f"  Left       {which} in {precision}: {reason}")
    if len(operators) > len(lines):
        rest = len(operators) - sum(len(alike) for _, alike in ranked)
        lines[-1] += f" (--verbose lists them{f' and {rest} more' * bool(rest)})"
    return lines
