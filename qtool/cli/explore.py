"""qtool explore"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import click

from qtool.cli import options, output
from qtool.cli.drawing import show_facts, show_table, wrapped

if TYPE_CHECKING:
    from qtool.data import DataOptions
    from qtool.reports.results.explore import ExploreReport


@click.command("explore")
@click.argument("model")
@click.option("--calibration", "--data", multiple=True, metavar="[NAME=]DATA", help="Real inputs, for integer forms.")
@click.option("--test", multiple=True, metavar="[NAME=]DATA", help="Other inputs to measure on.  [default: held back]")
@options.choice_option("target", "The device's runtime.  [default: litert; one for Circle]")
@options.cpu_option
@options.task_options
@options.labels_option
@click.option("-o", "--output", metavar="FOLDER", help="Keep each form's model here.")
@click.option("--html", metavar="FILE", help="Write a self-contained page that plots them.")
@options.converter_option
@options.threads_option
@options.data_options
@options.report_options
def command(html: str | None, data_options: DataOptions, as_json: bool, **flags: Any) -> None:
    """Quantize MODEL in every form that the target allows, and compare their size, speed and accuracy."""
    from qtool.api.explore.explore import explore
    from qtool.formats.output import HTML, write_text
    from qtool.reports import choices

    options.require_outputs([(html, HTML)], flags["model"])
    with output.progress_bar() as progress:
        report = explore(**options.as_keywords(flags, data_options), progress=progress)
    if html is not None:
        write_text(html, choices.render(report), HTML)
    output.finish(report, as_json, _show)


def _show(report: ExploreReport) -> None:
    import shlex

    from qtool.reports import choices
    from qtool.reports.verdict import in_words

    console, best = output.console(), choices.recommended(report)
    show_facts(console, choices.facts(report))
    show_table(console, choices.table(report))
    console.print(wrapped(console, choices.LEGEND, indent=0), style="dim")
    console.print("\nFlags for qtool quantize", style="bold")
    width = max(len(each["name"]) for each in report["candidates"])
    for each in sorted(report["candidates"], key=lambda candidate: candidate["bytes"]):
        flags = output.printable(shlex.join(each["flags"])) or "(none)"
        console.print(f"  {each['name']:{width}}  {flags}", soft_wrap=True)
    verdict = output.printable(in_words(best["verdict"]))
    console.print(f"\nRecommended: {best['name']}", style="bold")
    console.print(wrapped(console, f"{report['reason']} Its accuracy is {verdict}.", indent=2), soft_wrap=True)
    console.print(f"  {output.printable(best['command'])}", style="cyan", soft_wrap=True)
    if best["path"]:
        console.print(f"  It is in {output.printable(best['path'])}, beside the others.", soft_wrap=True)
