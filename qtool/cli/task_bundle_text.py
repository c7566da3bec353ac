"""The summary of `quantize` for a MediaPipe bundle."""

from __future__ import annotations

from typing import TYPE_CHECKING

import click

from qtool.cli.output import printable, size_in_words

if TYPE_CHECKING:
    from qtool.reports.results.quantize import QuantizeReport


def show_bundle(report: QuantizeReport) -> None:
    from qtool.reports.verdict import in_words

    lines = [
        f"Wrote {report['output']['path']}: {size_in_words(report)}",
        f"  The verdict is {in_words(report['verdict'])}",
    ]
    for member in report["members"]:
        if not (own := member["report"]):
            lines.append(f"  {member['name']}: unchanged, since {member['kept']}")
            continue
        counts = ", ".join(f"{count} {precision}" for precision, count in own["operators"].items())
        lines += [f"  {member['name']}: {size_in_words(own)}; operators: {counts}", f"    {_figures(own)}"]
    lines.append("Each model was tried alone, and the bundle was not run in MediaPipe.")
    click.echo("\n".join(map(printable, lines)))


def _figures(report: QuantizeReport) -> str:
    task, samples, ratio = report["task"], report["samples"], report["latency"]["ratio"]
    if report["sqnr_db"] is None:
        return "Its outputs were not measured" + ("" if samples["used"] else ": it got no data")
    kind = "held-back" if samples["held_back"] else "calibration"
    figures = [f"SQNR {report['sqnr_db']:.1f} dB on {samples['judged']} {kind} samples"]
    if task and (value := task["figures"].get(task["headline"])) is not None:
        figures.append(f"{task['headline']} {value:.4g} against the float model")
    return "; ".join([*figures, *([f"{ratio:.2f} times float's time"] if ratio else [])])
