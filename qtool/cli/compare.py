"""qtool compare"""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

import click

from qtool.cli import options, output
from qtool.cli.drawing import show_facts, show_table, wrapped
from qtool.cli.language_text import show_continuations
from qtool.cli.options import RUNTIMES, require_outputs
from qtool.text import Redacted

if TYPE_CHECKING:
    from qtool.data import DataOptions
    from qtool.reports.results.compare import CompareReport

_TENSOR_ROWS = 12


@click.command("compare")
@click.argument("float_model", metavar="FLOAT")
@click.argument("quantized_model", metavar="QUANTIZED")
@click.option(
    "--data", multiple=True, required=True, metavar="[NAME=]DATA", help="Samples; NAME is a signature or an input."
)
@options.labels_option
@options.task_options
@options.goal_option
@click.option("--runtime", type=RUNTIMES, default="litert", show_default=True, help="What runs the quantized model.")
@options.runner_option
@options.converter_option
@options.cpu_option
@click.option("--min-sqnr", type=float, metavar="DB", help="Fail if any output, or any part of one, is below this.")
@click.option("--max-top1-drop", type=float, metavar="POINTS", help="Fail if top-1 accuracy falls by more.")
@click.option("--max-bytes", type=options.Bytes(0), metavar="N", help="Fail if the quantized file is larger.")
@click.option("--max-latency", type=float, metavar="RATIO", help="Fail if it takes over this many times float's time.")
@click.option("--baseline", metavar="REPORT.json", help="Fail if the model is worse than in this --json report.")
@click.option(
    "--baseline-tolerance",
    type=click.FloatRange(0),
    default=0.5,
    show_default=True,
    metavar="DB",
    help="The SQNR that may be lost against the baseline.",
)
@click.option(
    "--tensor-samples",
    type=click.IntRange(0),
    metavar="N",
    help="Trace the error through the tensors on N samples; 0 skips it.  [default: 1 to 128, by the model's size]",
)
@click.option("--all-tensors", is_flag=True, help=f"List every tensor, not the {_TENSOR_ROWS} that do most harm.")
@click.option("--html", metavar="FILE", help="Write a self-contained page with charts, and photos from the data.")
@click.option("--markdown", metavar="FILE", help="Write a summary for a pull request.")
@click.option("--junit", metavar="FILE", help="Write the gates as JUnit test cases.")
@options.threads_option
@options.data_options
@options.report_options
def command(all_tensors: bool, data_options: DataOptions, as_json: bool, **flags: Any) -> None:
    """Measure a quantized model against its float original, and name the tensors to blame.

    QUANTIZED may come from any quantizer. The exit code is 1 if a gate fails; the reports are still written.
    """
    from qtool.api.compare import compare
    from qtool.formats.output import HTML, JUNIT, MARKDOWN, write_text
    from qtool.reports import junit, markdown, page

    has_page = flags["html"] is not None
    forms = {"html": (page.render, HTML), "markdown": (markdown.render, MARKDOWN), "junit": (junit.render, JUNIT)}
    documents = [(path, *form) for flag, form in forms.items() if (path := flags.pop(flag)) is not None]
    inputs = [flags[name] for name in ("float_model", "quantized_model", "data", "labels", "baseline")]
    require_outputs([(path, kind) for path, _, kind in documents], inputs, data_options.tokenizer)
    with output.progress_bar() as progress:
        report = compare(**flags, **data_options._asdict(), pictures=has_page, progress=progress)
    for path, render, kind in documents:
        write_text(path, render(report), kind)
    if [(sample.pop("pictures"), sample.pop("captions")) for sample in report["changed"] if "pictures" in sample]:
        click.echo("The HTML page shows photos from your data. Share it only with those who may see them.", err=True)
    output.finish(report, as_json, lambda report: _show(report, all_tensors))


def _show(report: CompareReport, all_tensors: bool) -> None:
    from rich.text import Text

    from qtool.reports import content

    console = output.console()
    show_facts(console, content.facts(report))
    show_table(console, content.outputs_table(report))
    if "language" in report:
        show_continuations(report["language"])
    tensors = report["tensors"] if all_tensors else content.most_harmful(report, _TENSOR_ROWS)
    if tensors:
        show_table(console, content.tensors_table(tensors), shorten_names=not all_tensors)
        count = len(report["tensors"])
        rest = f" These {len(tensors)} of {count} do most harm; --all-tensors lists all." * (len(tensors) < count)
        console.print(textwrap.fill(content.TENSOR_LEGEND + rest, console.width, break_on_hyphens=False), style="dim")
    if named := [each["name"] for each in report["changed"] if Redacted.whole(each["name"]) != each["name"]]:
        console.print("\nSamples that changed most", style="bold")
        for name in named:
            console.print(f"  {name}: {output.printable(Redacted.whole(name))}", soft_wrap=True)
    if report["gates"]:
        console.print(f"\n{content.gate_count(report)}", style="bold")
    for gate in report["gates"]:
        state = ("pass", "green") if gate["ok"] else ("FAIL", "bold red")
        message = wrapped(console, f"{gate['name']}: {output.printable(gate['message'])}", indent=7).lstrip()
        console.print(Text.assemble("  ", state, " ", message), soft_wrap=True)
    if report["blame"]:
        console.print("\nMost to blame", style="bold")
        console.print(wrapped(console, content.EXPLORE, indent=2), style="dim")
    # Names and flags are left for the terminal to wrap, so that they can be copied whole.
    for rank, suspect in enumerate(report["blame"], 1):
        console.print(Text.assemble(f"  {rank}. ", (content.layer_title(suspect), "bold")), soft_wrap=True)
        console.print(wrapped(console, f"{content.harm(suspect)}. {suspect['explanation']}", indent=5), soft_wrap=True)
        console.print(Text.assemble("     Try: qtool quantize ", (content.remedy(suspect), "cyan")), soft_wrap=True)
