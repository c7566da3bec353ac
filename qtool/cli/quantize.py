"""qtool quantize"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import click

from qtool.cli.language_text import show_quantized
from qtool.cli.options import (
    Bytes,
    converter_option,
    cpu_option,
    data_options,
    goal_option,
    labels_option,
    report_options,
    require_outputs,
    runner_option,
    task_options,
    threads_option,
)
from qtool.cli.output import finish, printable, progress_bar, runtimes_in_words
from qtool.cli.task_bundle_text import show_bundle
from qtool.evaluation.tasks import TASKS
from qtool.options.choices import CHOICES
from qtool.targets import TARGETS

if TYPE_CHECKING:
    from qtool.data import DataOptions
    from qtool.evaluation.latency import Latency
    from qtool.evaluation.tasks.task import TaskReport
    from qtool.reports.results.quantize import QuantizeReport, WideOperator

_LISTED_NAMES = 6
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


def _choice(name: str, help_text: str) -> Callable[[Any], Any]:
    kind = click.Choice(CHOICES[name], case_sensitive=False)
    return click.option(f"--{name.replace('_', '-')}", type=kind, help=help_text)


def _ranges(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> dict[str, list[float]]:
    ranges = {}
    for value in values:
        pattern, _, ends = value.rpartition("=")
        try:
            low, high = map(float, ends.split(":"))
        except ValueError:
            pattern = ""
        if not pattern:
            raise click.BadParameter(f"{value!r} is not of the form GLOB=LO:HI, as in 'input=-1:1'.")
        ranges[pattern] = [low, high]
    return ranges


def _refuse_stray(ctx: click.Context, param: click.Parameter, values: tuple[str, ...]) -> None:
    if not values:
        return
    if values[0].lower().endswith((".tflite", ".circle")):
        remedy = "Give one model, and name the output with -o."
    elif values[0].replace(".", "").strip(",").isdigit():
        remedy = "Put commas between a flag's numbers, and no spaces, as in --mean 123.7,116.3,103.5."
    else:
        remedy = "Give samples as --calibration DATA: one file, or their folder."
    raise click.UsageError(f"{values[0]} is an argument too many. {remedy}")


@click.command()
@click.argument("model")
@click.argument("stray", nargs=-1, metavar="", expose_value=False, callback=_refuse_stray)
@click.option("-o", "--output", metavar="OUT", help="The file to write.  [default: MODEL.<mode>.tflite]")
@click.option(
    "--calibration", "--data", multiple=True, metavar="[SIGNATURE=]DATA", help="Real inputs: a few hundred are best."
)
@click.option("--self-calibrate", is_flag=True, help="Calibrate a language model on text that it writes itself.")
@click.option("--ranges", multiple=True, metavar="FILE", help="Ranges from `qtool calibrate`; several are merged.")
@_choice("target", "The device's runtime. It picks the defaults.  [default: litert; one for Circle]")
@click.option(
    "--oldest-runtime",
    type=click.Choice(CHOICES["oldest_runtime"], case_sensitive=False),
    metavar="NAME",
    help="That must run the result, such as litert-1.4.  [default: tflite-2.14, or what the model or a flag needs]",
)
@cpu_option
@_choice("arithmetic", "Of float operators; float16 is for Arm.  [default: float32; measured for arm-dotprod]")
@_choice("mode", "[default: int8 with data, else dynamic]")
@_choice("weights", "[default: int8]")
@click.option("--block-size", type=click.IntRange(1), metavar="N", help="Give every N int4 weights a scale.")
@_choice("granularity", "Of the weights' scales.  [default: per-channel]")
@_choice("input_type", "[default: float32; integer on microcontrollers]")
@_choice("output_type", "[default: float32; integer on microcontrollers]")
@_choice("prefer", "Leave operators float where that is faster, or never.  [default: speed on litert]")
@_choice("effort", "fast is plain min/max; best may take minutes.  [default: normal]")
@click.option("--min-sqnr", type=float, metavar="DB", help="Write the fastest form that reaches this, or exit 1.")
@task_options
@labels_option
@goal_option
@click.option("--max-bytes", type=Bytes(1), metavar="N", help="Write the most accurate form that fits, or exit 1.")
@click.option("--strict", is_flag=True, help="Widen nothing; exit 1 if an operator has no integer kernel.")
@click.option("--keep-float", multiple=True, metavar="GLOB", help="Leave these tensors or operator types float.")
@click.option("--set-range", multiple=True, metavar="GLOB=LO:HI", callback=_ranges, help="Replace calibrated ranges.")
@click.option("--cut-at", multiple=True, metavar="TENSOR", help="Make these tensors the outputs.")
@click.option("--split-outputs", is_flag=True, help="Give unlike quantities, such as boxes and scores, an output each.")
@click.option("--keep-outliers", is_flag=True, help="Keep samples that look corrupt.")
@click.option("--allow-broken", is_flag=True, help="Write a result even if it has lost most of its task.")
@click.option("--recipe", metavar="FILE", help="Read options and rules from JSON, or from ONE's qconf.")
@click.option("--save-recipe", metavar="FILE", help="Write the options, and the precisions that were found.")
@runner_option
@converter_option
@threads_option
@data_options
@report_options
def command(
    model: str, recipe: str | None, save_recipe: str | None, data_options: DataOptions, as_json: bool, **flags: Any
) -> None:
    """Write a quantized copy of a float TFLite, Circle or ONNX MODEL, or of a .litertlm or .task bundle.

    With --calibration, activations become integers too, and the result is measured by running it. Without, only
    weights shrink.
    """
    import json

    from qtool.api.quantize import run_pipeline
    from qtool.api.request import make_request
    from qtool.formats.output import MODEL, RECIPE, is_same_file, write_text
    from qtool.options.settings import default_output

    flags |= data_options._asdict() | {"input_shape": data_options.input_shapes, "state": dict(data_options.state)}
    del flags["input_shapes"]
    given = {name: value for name, value in flags.items() if value is not False and value not in ((), {})}
    request = make_request(model, recipe, given)
    default = default_output(model, request.settings, "target" in request.options)
    output = request.output or default.with_suffix(f".{request.extension}")
    if recipe and save_recipe and is_same_file(recipe, save_recipe):
        raise click.UsageError(f"--save-recipe {save_recipe} has the same path as --recipe. Give it another.")
    require_outputs([(flags["output"] or output, MODEL), (save_recipe or None, RECIPE)], model, recipe)
    with progress_bar() as progress:
        result = run_pipeline(request._replace(output=output), progress)
    if save_recipe:
        write_text(save_recipe, json.dumps(result.recipe, indent=2, allow_nan=False) + "\n", RECIPE)
    finish(result.report, as_json, show_bundle if request.task_bundle else _show)


def _show(report: QuantizeReport) -> None:
    if "language" in report:
        return show_quantized(report, _unproved_target(report) + _wide_operators(report["wide_operators"]))
    settings, after = report["settings"], report["output"]["bytes"]
    before = report["input"]["bytes"] or after
    weights = ", int4 weights" if settings["weights"] == "int4" else ""
    counts = ", ".join(f"{count} {precision}" for precision, count in report["operators"].items())
    lines = [
        f"Wrote {report['output']['path']} ({settings['mode']}{weights}, for {settings['target']})",
        *_task(report["task"]),
        f"  {_accuracy(report)}",
        *_unproved_target(report),
        f"  Size       {before:,} -> {after:,} bytes ({after / before:.0%})",
        *_latency(report["latency"]),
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
        elif not step["kept"]:
            lines.append(f"  Dropped    {step['name']}, which did not help on the held-back samples")
    lines += _wide_operators(report["wide_operators"])
    if any(op["for_speed"] for op in report["wide_operators"]):
        remedy = (
            "--prefer integer forbids that" if settings["mode"] == "dynamic" else "For an NPU, add --prefer integer"
        )
        lines.append(f"Some operators compute in float, which is faster or more accurate on a CPU. {remedy}.")
    if not report["samples"]["used"] and settings["mode"] in ("dynamic", "weight-only") and _prefers_integers(report):
        lines.append("Activations are still float. For full integer, add --calibration DATA.")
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
    return [f"  Task       {task['name']}: {name} {figures[name]:.4g}{unit}{interval}{others}, against {truth}"]


def _latency(latency: Latency) -> list[str]:
    from qtool.reports.content import latency_facts

    return [f"  {label:10} {fact}" for label, fact in latency_facts(latency).items()]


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


def _prefers_integers(report: QuantizeReport) -> bool:
    return TARGETS[report["settings"]["target"]].mode_with_data != "dynamic"


def _unproved_target(report: QuantizeReport) -> list[str]:
    target = report["settings"]["target"]
    own = TARGETS[target].runtime
    if report["proved_on"] in (target, "runner") or (own and own.is_litert):  # LiteRT's proof is on its own line
        return []
    remedy = "" if own and own.is_gpu else " --runner COMMAND measures on it."
    return [f"  Target     {target} was not run: only its rules were applied.{remedy}"]


def _wide_operators(operators: list[WideOperator]) -> list[str]:
    by_reason = defaultdict(list)
    for op in operators:
        by_reason[op["precision"], op["reason"]].append(f"    {op['type']} {op['short_name']}")
    lines = []
    for (precision, reason), names in by_reason.items():
        lines += [f"  Left {precision}: {reason}", *names[:_LISTED_NAMES]]
        if len(names) > _LISTED_NAMES:
            lines.append(f"    and {len(names) - _LISTED_NAMES} more, which --json lists")
    return lines
