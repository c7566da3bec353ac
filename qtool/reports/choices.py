"""The report of `explore`: its table, and its page."""

from __future__ import annotations

import math
from collections.abc import Callable

from qtool.evaluation.sqnr import BEST_DB
from qtool.evaluation.tasks import TASKS
from qtool.reports import content, page
from qtool.reports.charts import Plot, Point, ticks
from qtool.reports.content import Cell, Table
from qtool.reports.results.explore import Candidate, ExploreReport
from qtool.reports.verdict import in_words
from qtool.search.constraints import MARGIN_DB
from qtool.text import printable

LEGEND = (
    "Time: against the float model, by the CPU's costs. Here: the same, measured on one thread of this machine. "
    "Beaten: another form is as good in accuracy, in size, and in time where that is known."
)
# Above this an error no longer matters, so the chart spends no room there.
_MOST_DECIBELS = 60
_LOSS_MARKS = (0, 1, 2, 5, 10, 20, 50, 100)  # points
_CLOSEST_MARKS = 68  # pixels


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
    """The forms by size, and then the float model that they are measured against."""
    forms, task = _forms(report), report["candidates"][0]["task"]
    own = {name: Cell("1.00x", 1) for name in ("Time", "Here")}
    own |= {"Form": Cell("float"), "": Cell("the original"), "SQNR": Cell("exact", BEST_DB)}
    own["Bytes"] = Cell(f"{report['model']['bytes']:,}", report["model"]["bytes"])
    for name, figure in TASKS[task["name"]].figures.items() if task else ():
        if task and (value := (task["float_figures"] or {}).get(name, figure.whole)) is not None:
            own[name] = Cell(content.with_unit(value, figure.unit), value)
    return forms._replace(rows=[*forms.rows, [own.get(header, Cell("-")) for header in forms.headers]])


def _forms(report: ExploreReport) -> Table:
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
    commands = "".join(
        f"<dt>{each['name']}</dt><dd><code>{page.text(each['command'])}</code></dd>" for each in report["candidates"]
    )
    charts = [
        _chart(report, "size, in percent of float", lambda each: 100 * each["bytes"] / report["model"]["bytes"]),
        _chart(report, "time, in percent of float", lambda each: 100 * (each["latency"]["estimated_ratio"] or 0)),
    ]
    body = [
        page.banner(
            best["verdict"]["grade"],
            f"qtool explore: {report['model']['path']}",
            f"{best['name']} is recommended",
            f"{report['reason']} Its accuracy is {in_words(best['verdict'])}.",
        ),
        f"<p><code>{page.text(best['command'])}</code></p>",
        page.table(table(report), "candidates"),
        f'<p class="note">{LEGEND}</p><div class="figures">{"".join(charts)}</div>',
        f"<dl>{page.definitions(facts(report))}{page.warnings(report)}</dl>",
        f"<h2>Commands</h2><dl>{commands}</dl>",
    ]
    return page.document(f"qtool explore: {report['model']['path']}", body)


def _notes(report: ExploreReport, candidate: Candidate) -> list[str]:
    notes = {
        candidate["verdict"]["grade"]: candidate["verdict"]["grade"] != "unknown",
        "recommended": candidate["name"] == report["recommended"],
        "beaten": candidate["dominated"],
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
    """Accuracy against a cost. Both axes are logarithmic, as one slow or broken form would crowd the others."""
    shown = [each for each in report["candidates"] if cost(each) and each["sqnr_db"] is not None]
    if not shown:
        return ""
    xs, by_task = [math.log10(cost(each)) for each in shown], all(each["task"] for each in shown)
    if by_task:  # by the smooth loss, since a count over a few samples puts most forms level
        tasks = [each["task"] for each in shown if each["task"]]
        ys = [-math.log10(1 + 100 * task["loss"]) for task in tasks]
        margin, top = -math.log10(1 + 100 * TASKS[tasks[0]["name"]].margin), 0.0
    else:
        ys = [min(each["sqnr_db"] or 0, _MOST_DECIBELS) for each in shown]
        margin, top = MARGIN_DB, _MOST_DECIBELS
    bottom, whole = min(*ys, margin), math.log10(100)
    room, left, right = (top - bottom) / 8, min(*xs, whole) - 0.15, max(*xs, whole) + 0.15
    plot = Plot((470, 280), (left, right), (bottom - room, top + room))
    losses = {y: str(mark) for mark in _LOSS_MARKS if (y := -math.log10(1 + mark)) >= bottom - room}
    plot.axes(_percent_marks(plot, left, right), losses if by_task else ticks(bottom - room, top, 6))
    plot.rule("limit", margin)
    points = [Point(whole, top, "float", "original", "The float model")]
    for each, x, y in zip(shown, xs, ys, strict=True):
        style = "passed" if each["name"] == report["recommended"] else "none" if each["dominated"] else "float"
        points.append(Point(x, y, each["name"], style, each["command"]))
    plot.scatter(points)
    accuracy = "Estimated loss in points" if by_task else f"SQNR in dB, up to {_MOST_DECIBELS},"
    caption = f"{accuracy} by {title}. Top left is best, and the dashes are the margin."
    return f"<figure>{plot.svg(caption)}<figcaption>{caption}</figcaption></figure>"


def _percent_marks(plot: Plot, left: float, right: float) -> dict[float, str]:
    """The roundest that have room."""
    marks: dict[float, str] = {}
    for mark in (step * 10**power for step in (1, 5, 2, 3) for power in range(6)):
        x = math.log10(mark)
        if left <= x <= right and all(abs(plot.x(x) - plot.x(other)) >= _CLOSEST_MARKS for other in marks):
            marks[x] = f"{mark:,}%"
    return marks
