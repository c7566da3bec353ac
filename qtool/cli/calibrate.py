"""qtool calibrate"""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from qtool.cli.options import data_options, report_options, require_outputs, threads_option
from qtool.cli.output import finish, printable, progress_bar
from qtool.reports.diagnostics import coded, diagnosed

if TYPE_CHECKING:
    from qtool.data import DataOptions
    from qtool.reports.results.files import CalibrateReport


@click.command()
@click.argument("model")
@click.argument("data", nargs=-1, required=True)
@click.option("-o", "--output", required=True, metavar="RANGES.json", help="The file to write.")
@threads_option
@data_options
@report_options
def command(
    model: str, data: tuple[str, ...], output: str, threads: int | None, data_options: DataOptions, as_json: bool
) -> None:
    """Record the range of every tensor of a float MODEL over DATA.

    Give one or more such files to `qtool quantize --ranges`, on this machine or another.
    """
    import json

    from qtool.api.ranges_file import record_ranges
    from qtool.formats.output import RANGES, write_text

    require_outputs([(output, RANGES)], model, data)
    with progress_bar() as progress:
        ranges = record_ranges(model, list(data), data_options, threads, progress)
    write_text(output, json.dumps(ranges, allow_nan=False) + "\n", RANGES)
    report: CalibrateReport = {
        "schema": "calibrate",
        "version": 1,
        "ok": True,
        "output": output,
        "tensors": len(ranges["tensors"]),
        "model_sha256": ranges["model_sha256"],
        "samples": ranges["samples"],
        **diagnosed(coded("data", *ranges["warnings"])),
    }
    finish(report, as_json, _show)


def _show(report: CalibrateReport) -> None:
    click.echo(printable(f"Wrote {report['output']}: {report['tensors']} tensors over {report['samples']} samples"))
