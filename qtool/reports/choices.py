"""The report of `explore`: its table, and its page."""

from __future__ import annotations

import math
from collections.abc import Callable
from html import escape

from qtool.evaluation.tasks import TASKS
from qtool.reports import content, page
from qtool.reports.charts import Plot, ticks
from qtool.reports.content import Cell, Table
from qtool.reports.results.explore import Candidate, ExploreReport
from qtool.text import printable

LEGEND = (
    "Time: against the float model, by the CPU's costs. Here: the same, measured on one thread of this machine. "
    "Beaten: another form is as good in accuracy, in size, and in time where that is known."
)
# Above this an error no longer matters, so the chart spends no room there.
_MOST_DECIBELS = 60


def facts(report: ExploreReport) -> dict[str, str]:
    model, samples = report["model"], report["samples"]
    measured = f"{samples['count']:,} {samples['source']} samples" if samples["count"] else "no samples"
    found = {"Float": f"{printable(model['path'])}, {model['bytes']:,} bytes", "Target": report["target"]}
    if cpu := report["candidates"][0]["latency"]["cpu"]:
        found["CPU"] = cpu
    if task := report["candidates"][0]["task"]:
        found["Task"] = f"{task['name']}, against {content.truth_of(task)}"
    return found | {"Measured on": measured}


def recommended(report: ExploreReport) -> Candidate:
    by_name: dict[str, Candidate] = {each["name"]: each for each in report["candidates"]}
    return by_name[report["recommended"]]


def table(report: ExploreReport) -> Table:
    figures = _task_figures(report)
    rows = []
    for each in sorted(report["candidates"], key=lambda candidate: candidate["bytes"]):
        ratios, sqnr = (each["latency"]["estimated_ratio"], each["latency"]["ratio"]), each["sqnr_db"]
        values = [(_figures(each).get(name), unit) for name, unit in figures.items()]
        rows.append(
            [
                Cell(each["name"]),
                Cell(", ".join(_notes(report, each))),
                Cell(f"{each['bytes']:,}", each["bytes"]),
                *(Cell("-") if ratio is None else Cell(f"{ratio:.2f}x", ratio) for ratio in ratios),
                *(
                    Cell("-") if v is None else Cell(content.with_unit(v, unit), v)
                    for v, unit in [*values, (sqnr, "dB")]
                ),
            ]
        )
    return Table(["Form", "", "Bytes", "Time", "Here", *figures, "SQNR"], rows, text_columns=2)


def render(report: ExploreReport) -> str:
    best = recommended(report)
    listed = "".join(f"<dt>{label}</dt><dd>{page.text(fact)}</dd>" for label, fact in facts(report).items())
    commands = "".join(
        f"<dt>{each['name']}</dt><dd><code>{page.text(each['command'])}</code></dd>" for each in report["candidates"]
    )
    charts = [
        _chart(report, "size, in percent of float", lambda each: 100 * each["bytes"] / report["model"]["bytes"]),
        _chart(report, "time, in percent of float", lambda each: 100 * (each["latency"]["estimated_ratio"] or 0)),
    ]
    body = [
        f'<h1>qtool explore <span class="badge passed">{best["name"]} is recommended</span></h1>',
        f"<p>{report['reason']}</p><dl>{listed}{page.warnings(report)}</dl>",
        page.table(table(report), "candidates"),
        f'<p class="note">{LEGEND}</p><div class="figures">{"".join(charts)}</div>',
        f"<h2>Commands</h2><dl>{commands}</dl>",
    ]
    return page.document(f"qtool explore: {report['model']['path']}", body)


def _notes(report: ExploreReport, candidate: Candidate) -> list[str]:
    notes = {
        "recommended": candidate["name"] == report["recommended"],
        "beaten": candidate["dominated"],
        "poor": candidate["poor"],
        "slower": candidate["latency"]["slower"],
    }
    return [note for note, holds in notes.items() if holds]


def _figures(candidate: Candidate) -> dict[str, float]:
    return candidate["task"]["figures"] if candidate["task"] else {}


def _task_figures(report: ExploreReport) -> dict[str, str]:
    """The headline, and the first figure that needs labels if there are any, with their units."""
    if not (task := report["candidates"][0]["task"]):
        return {}
    figures = TASKS[task["name"]].figures
    labelled = [name for name in task["figures"] if figures[name].needs_labels]
    return {name: figures[name].unit for name in (task["headline"], *labelled[:1]) if name in task["figures"]}


def _chart(report: ExploreReport, title: str, cost: Callable[[Candidate], float]) -> str:
    """Accuracy against a cost. That axis is logarithmic, as one slow form would crowd the others into a corner."""
    name = next(iter(_task_figures(report)), None)
    points = [
        (
            each,
            math.log10(cost(each)),
            _figures(each).get(name, 0) if name else min(each["sqnr_db"], _MOST_DECIBELS),
        )
        for each in report["candidates"]
        if cost(each) and each["sqnr_db"] is not None
    ]
    if not points:
        return ""
    _, xs, ys = zip(*points, strict=True)
    margin = (max(ys) - min(ys)) / 8 or 1
    left, right, bottom, top = min(xs) - 0.15, max(xs) + 0.15, min(ys) - margin, max(ys) + margin
    plot = Plot((470, 280), (left, right), (bottom, top))
    marks = (step * 10**power for power in range(6) for step in (1, 2, 3, 5))
    plot.axes(
        {math.log10(mark): f"{mark:,}%" for mark in marks if left <= math.log10(mark) <= right}, ticks(bottom, top, 6)
    )
    taken: list[tuple[float, float]] = []
    for each, x, y in points:
        style = "passed" if each["name"] == report["recommended"] else "none" if each["dominated"] else "float"
        tip = escape(each["command"])
        plot.shapes.append(
            f'<circle class="{style}" cx="{plot.x(x)}" cy="{plot.y(y)}" r="5"><title>{tip}</title></circle>'
        )
        height = plot.y(y) - 9
        while any(abs(across - plot.x(x)) < 48 and abs(down - height) < 11 for across, down in taken):
            height += 13 if height > plot.y(y) else 26
        taken.append((plot.x(x), height))
        plot.label("middle", plot.x(x), height, each["name"])
    caption = f"{name or 'SQNR in dB'} by {title}"
    return f"<figure>{plot.svg(caption)}<figcaption>{caption}</figcaption></figure>"
