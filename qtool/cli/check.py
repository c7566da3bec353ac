"""`qtool check`."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from typing import TYPE_CHECKING

import click

from qtool.cli import output
from qtool.cli.options import choice_option, report_options, runner_option
from qtool.cli.output import printable

if TYPE_CHECKING:
    from qtool.reports.results.check import CheckReport

_NAMED_AT_MOST = 3
_EVIDENCE = {"run": "seen on the real runtime", "read": "read in its source or documents, not run"}


@click.command("check")
@click.argument("model", type=click.Path())
@choice_option("target", "Where the model will run.  [default: litert for TFLite, one for Circle]")
@click.option("--strict", is_flag=True, help="Fail on warnings too.")
@runner_option
@report_options
def command(model: str, target: str | None, strict: bool, runner: str | None, as_json: bool) -> None:
    """Find what a target refuses or computes wrongly in MODEL, whichever tool wrote it.

    Exits with 1 if there is an error. For tflite-micro, it also estimates the arena.
    """
    from qtool.api.check import check

    output.finish(check(model, target, strict, runner), as_json, _show)


def _show(report: CheckReport) -> None:
    alike: defaultdict[tuple[str, ...], list[str]] = defaultdict(list)
    for finding in report["findings"]:
        names = alike[tuple(finding[key] for key in ("severity", "rule", "evidence", "message", "remedy"))]
        if finding["tensor"] is not None:
            names.append(finding["tensor"])
    for wording, names in alike.items():
        _show_finding(names, *wording)
    if arena := report["arena"]:
        parts = f"{arena['activation_bytes']:,} for activations, {arena['persistent_bytes']:,} persistent"
        click.echo(f"Arena: about {arena['bytes']:,} bytes ({parts})\n{_paragraph(arena['method'])}\n")
    counts = ", ".join(f"{count} {word}{'' if count == 1 else 's'}" for word, count in report["counts"].items())
    verdict = click.style("passes", fg="green") if report["ok"] else click.style("fails", fg="red")
    click.echo(f"{printable(report['model'])} {verdict} for {report['target']}: {counts}.")
    if runtimes := output.runtimes_in_words(report):
        click.echo(f"It needs {runtimes}.")
    loaded_on = " and on ".join(report["loaded_on"])
    if report["ran_on"]:
        click.echo(f"It loads on {loaded_on}, and was run there on made-up samples.")
    else:
        click.echo(f"It loads on {loaded_on}." if loaded_on else "It was not loaded on a runtime.")


def _show_finding(names: list[str], severity: str, rule: str, evidence: str, message: str, remedy: str) -> None:
    from qtool.model.names import readable

    label = click.style(severity, fg="red" if severity == "error" else "yellow", bold=True)
    click.echo(f"{label}: {rule} ({_EVIDENCE[evidence]})\n{_paragraph(message)}")
    for name in names[:_NAMED_AT_MOST]:
        click.echo(f"  Tensor: {printable(name if severity == 'error' else readable(name))}")
    if len(names) > _NAMED_AT_MOST:
        click.echo(f"  and {len(names) - _NAMED_AT_MOST} more, which --json lists")
    click.echo(_paragraph(f"Remedy: {remedy}") + "\n")


def _paragraph(text: str) -> str:
    return textwrap.fill(
        printable(text), 80, initial_indent="  ", subsequent_indent="  ", break_long_words=False, break_on_hyphens=False
    )
