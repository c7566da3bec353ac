"""qtool quantize"""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import options
from qtool.cli.output import finish, progress_bar
from qtool.cli.task_bundle_text import show_bundle

if TYPE_CHECKING:
    from qtool.data import DataOptions


def _range(text: str) -> list[float]:
    low, high = map(float, text.split(":"))
    return [low, high]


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
@options.choice_option("target", "The device's runtime. It picks the defaults.  [default: litert; one for Circle]")
@options.choice_option(
    "oldest_runtime",
    "That must run the result, such as litert-1.4.  [default: tflite-2.14, or what the model or a flag needs]",
    metavar="NAME",
)
@options.cpu_option
@options.choice_option(
    "arithmetic", "Of float operators; float16 is for Arm.  [default: float32; measured for arm-dotprod]"
)
@options.choice_option("mode", "[default: int8 with data, else dynamic]")
@options.choice_option("weights", "[default: int8]")
@click.option("--block-size", type=click.IntRange(1), metavar="N", help="Give every N int4 weights a scale.")
@options.choice_option("granularity", "Of the weights' scales.  [default: per-channel]")
@options.choice_option("input_type", "[default: float32; integer on microcontrollers]")
@options.choice_option("output_type", "[default: float32; integer on microcontrollers]")
@options.choice_option("prefer", "Leave operators float where that is faster, or never.  [default: speed on litert]")
@options.choice_option("effort", "fast is plain min/max; best may take minutes.  [default: normal]")
@click.option("--min-sqnr", type=float, metavar="DB", help="Write the fastest form that reaches this, or exit 1.")
@options.task_options
@options.labels_option
@options.goal_option
@click.option(
    "--max-bytes", type=options.Bytes(1), metavar="N", help="Write the most accurate form that fits, or exit 1."
)
@click.option("--strict", is_flag=True, help="Widen nothing; exit 1 if an operator has no integer kernel.")
@click.option("--keep-float", multiple=True, metavar="GLOB", help="Leave these tensors or operator types float.")
@options.pairs_option(
    "--set-range",
    metavar="GLOB=LO:HI",
    parse=_range,
    hint="An example is 'input=-1:1'.",
    help="Replace calibrated ranges.",
)
@click.option("--cut-at", multiple=True, metavar="TENSOR", help="Make these tensors the outputs.")
@click.option("--split-outputs", is_flag=True, help="Give unlike quantities, such as boxes and scores, an output each.")
@click.option("--keep-outliers", is_flag=True, help="Keep samples that look corrupt.")
@click.option("--allow-broken", is_flag=True, help="Write a result even if it has lost most of its task.")
@click.option("--recipe", metavar="FILE", help="Read options and rules from JSON, or from ONE's qconf.")
@click.option("--save-recipe", metavar="FILE", help="Write the options, and the precisions that were found.")
@click.option("-v", "--verbose", is_flag=True, help="List the operators that were left wider, and the techniques.")
@options.runner_option
@options.converter_option
@options.threads_option
@options.data_options
@options.report_options
def command(
    model: str,
    recipe: str | None,
    save_recipe: str | None,
    verbose: bool,
    data_options: DataOptions,
    as_json: bool,
    **flags: Any,
) -> None:
    """Write a quantized copy of a float TFLite, Circle or ONNX MODEL, or of a .litertlm or .task bundle.

    With --calibration, activations become integers too, and the result is measured by running it. Without, only
    weights shrink.
    """
    import json

    from qtool.api.quantize import run_pipeline
    from qtool.api.request import make_request
    from qtool.cli.quantize_text import show_summary
    from qtool.formats.output import MODEL, RECIPE, is_same_file, write_text
    from qtool.options.settings import default_output

    request = make_request(model, recipe, options.as_keywords(flags, data_options))
    default = default_output(model, request.settings, "target" in request.options)
    output = request.output or default.with_suffix(f".{request.extension}")
    if recipe and save_recipe and is_same_file(recipe, save_recipe):
        raise click.UsageError(f"--save-recipe {save_recipe} has the same path as --recipe. Give it another.")
    options.require_outputs([(flags["output"] or output, MODEL), (save_recipe or None, RECIPE)], model, recipe)
    with progress_bar() as progress:
        result = run_pipeline(request._replace(output=output), progress)
    if save_recipe:
        write_text(save_recipe, json.dumps(result.recipe, indent=2, allow_nan=False) + "\n", RECIPE)
    finish(result.report, as_json, show_bundle if request.task_bundle else partial(show_summary, verbose=verbose))
