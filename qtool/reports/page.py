"""One HTML file that needs no network."""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files

from qtool.evaluation.tasks import TASKS
from qtool.reports import charts, content
from qtool.reports.content import Cell, Table
from qtool.reports.results.common import Report
from qtool.reports.results.compare import ChangedSample, CompareReport, Suspect
from qtool.text import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"
_HEADLINES = {
    "good": "The quantized model is good",
    "fair": "The quantized model is fair",
    "poor": "The quantized model is poor",
    "unknown": "It is not known whether the quantized model is good",
}


def render(report: CompareReport) -> str:
    body = [_verdict(report), cards(_costs(report)), _cause(report), _gates_and_warnings(report)]
    if report["changed"]:
        samples = "".join(map(_changed, report["changed"]))
        body += ["<h2>Samples that changed most</h2>", f'<div class="samples">{samples}</div>']
    facts = {label: fact for label, fact in content.facts(report).items() if label != "Verdict"}
    body += ["<h2>Figures</h2>", f"<dl>{definitions(facts)}</dl>", table(content.outputs_table(report), "outputs")]
    if report["tensors"]:
        body += [
            "<h2>Error along the graph</h2>",
            _legend({"so-far": "SQNR so far", "own": "with own error alone", "effect": "its effect on the outputs"}),
            f'<div class="wide">{charts.error_along_graph(report)}</div>',
        ]
    if report["blame"]:
        body += ["<h2>Most to blame</h2>", *(_suspect(report, *ranked) for ranked in enumerate(report["blame"], 1))]
        body.append(f"<p>{content.EXPLORE}</p>")
    if report["tensors"]:
        body += [f'<h2>Tensors</h2><p class="note">{content.TENSOR_LEGEND} Click a heading to sort.</p>']
        body += [table(_numbered(content.tensors_table(report["tensors"])), "tensors")]
    return document(f"qtool compare: {report['models']['quantized']['path']}", [*body, _provenance(report)])


def document(title: str, body: list[str]) -> str:
    style, script = (files(__package__).joinpath(name).read_text("utf-8") for name in ("page.css", "page.js"))
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">\n'
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">\n'
        '<meta name="viewport" content="width=device-width, initial-scale=1">\n'
        f"<title>{text(title)}</title>\n"
        f"<style>\n{style}</style></head>\n<body>\n"
        + "\n".join(body)
        + f"\n<script>\n{script}</script></body></html>\n"
    )


def text(words: str) -> str:
    return escape(printable(words))


def warnings(report: Report) -> str:
    return "".join(f'<dt class="warning">Warning</dt><dd>{text(warning)}</dd>' for warning in report["warnings"])


def definitions(facts: dict[str, str]) -> str:
    return "".join(f"<dt>{label}</dt><dd>{text(fact)}</dd>" for label, fact in facts.items())


def banner(grade: str, command: str, headline: str, reason: str) -> str:
    return (
        f'<header class="{grade}"><p class="note">{text(command)}</p>'
        f"<h1>{text(headline)}</h1><p>{text(reason)}</p></header>"
    )


def cards(figures: list[tuple[str, str]]) -> str:
    """Each is a figure in large type, and what it is of."""
    inner = "".join(f'<p><b>{text(figure)}</b><span class="note">{text(of)}</span></p>' for figure, of in figures)
    return f'<div class="cards">{inner}</div>'


def _verdict(report: CompareReport) -> str:
    """A failed gate is the user's own verdict, so it comes ahead of qtool's."""
    grade, reason = report["verdict"]["grade"], report["verdict"]["reason"]
    command = f"qtool compare: {report['models']['quantized']['path']}"
    if not report["ok"]:
        return banner("poor", command, content.gate_count(report), f"By qtool's own margin it is {grade}: {reason}.")
    return banner(grade, command, _HEADLINES[grade], f"Why: {reason}.")


def _costs(report: CompareReport) -> list[tuple[str, str]]:
    task, accuracy, samples = report["task"], report["accuracy"], f"on {report['samples']:,} samples"
    if accuracy:
        found = [(f"{accuracy['top1']:.1f}%", f"top-1 {samples}; float has {accuracy['float_top1']:.1f}%")]
    elif task and (name := task["headline"]) in task["figures"]:
        figure = content.with_unit(task["figures"][name], TASKS[task["name"]].figures[name].unit)
        found = [(figure, f"{name} against {content.truth_of(task)}, {samples}")]
    else:
        found = [(content.in_decibels(report["sqnr_db"]), f"SQNR {samples}")]
    before, after = (report["models"][role]["bytes"] for role in ("float", "quantized"))
    found.append((f"{after / before:.0%}", f"of the float size: {after:,} bytes"))
    ratio, estimate, cpu = (report["latency"]["ratio"], report["latency"]["estimated_ratio"], report["latency"]["cpu"])
    if ratio is not None:
        elsewhere = "" if estimate is None else f"; estimated {estimate:.0%} for --cpu {cpu}"
        found.append((f"{ratio:.0%}", f"of the float time on this machine{elsewhere}"))
    elif estimate is not None:
        found.append((f"{estimate:.0%}", f"of the float time, estimated for --cpu {cpu}"))
    return found


def _cause(report: CompareReport) -> str:
    if not report["blame"]:
        return ""
    suspect, is_good = report["blame"][0], report["ok"] and report["verdict"]["grade"] == "good"
    remedy = "" if is_good else f" Try <code>{text(content.remedy(suspect))}</code>"
    return (
        f"<p><b>Largest source of error:</b> <code>{text(content.layer_title(suspect))}</code>. "
        f"{text(suspect['explanation'])}{remedy}</p>"
    )


def _gates_and_warnings(report: CompareReport) -> str:
    gates = "".join(
        f'<dt class="{_state(gate["ok"])}">{_state(gate["ok"]).capitalize()}</dt>'
        f"<dd><code>{gate['name']}</code> {text(gate['message'])}</dd>"
        for gate in report["gates"]
    )
    return f"<dl>{gates}{warnings(report)}</dl>" if gates or report["warnings"] else ""


def _state(ok: bool) -> str:
    return "passed" if ok else "failed"


def _legend(entries: dict[str, str]) -> str:
    keys = "".join(f'<span class="key {style}"></span>{label}' for style, label in entries.items())
    return f'<p class="note legend">{keys}</p>'


def _changed(sample: ChangedSample) -> str:
    """One picture stands for both models where their answers draw nothing."""
    pictures, answers = sample.get("pictures", []), sample.get("captions", [sample["float"], sample["quantized"]])
    images = "".join(f'<img src="{picture}" alt="{text(sample["name"])}">' for picture in pictures)
    lines = "".join(
        f'<span><span class="note">{side}</span> {text(answer)}</span>'
        for side, answer in zip(("Float", "Quantized"), answers, strict=True)
        if answer or len(pictures) == 2
    )
    style = "pair" if len(pictures) == 2 else "single"
    return f'<figure class="{style}">{images}{lines}<figcaption>{text(sample["name"])}</figcaption></figure>'


def _suspect(report: CompareReport, rank: int, suspect: Suspect) -> str:
    clip_range = report["tensors"][suspect["tensor"]]["clip_range"]
    limit = {"limit": "clipping range"} if clip_range else {}
    figures = [
        _legend({"float": "float values", "quantized": "quantized values"} | limit)
        + charts.histograms(suspect["histogram"], clip_range),
        _legend({"channel": "float range of each channel"} | limit)
        + charts.channel_ranges(suspect["channels"], clip_range),
    ]
    return (
        f'<section><h3><span class="rank">{rank}</span><code>{text(content.layer_title(suspect))}</code></h3>'
        f"<p>{text(content.harm(suspect))}. {text(suspect['explanation'])}</p>"
        f"<p>Try <code>qtool quantize {text(content.remedy(suspect))}</code></p>"
        f'<div class="figures">{"".join(f"<figure>{figure}</figure>" for figure in figures)}</div></section>'
    )


def _numbered(table: Table) -> Table:
    """Adds each row's position, which is its place in the chart and sorts the table back."""
    rows = [[*row, Cell(str(position), position)] for position, row in enumerate(table.rows, 1)]
    return Table([*table.headers, "Order"], rows, table.text_columns)


def table(table: Table, name: str) -> str:
    def cell(tag: str, column: int, inner: str, value: float | None = None) -> str:
        style = "name" if column == 0 else "text" if column < table.text_columns else "number"
        key = "" if value is None else f' data-value="{value}"'
        return f'<{tag} class="{style}"{key}>{inner}</{tag}>'

    head = "".join(cell("th", column, f"<button>{header}</button>") for column, header in enumerate(table.headers))
    rows = ("".join(cell("td", i, text(words), value) for i, (words, value) in enumerate(row)) for row in table.rows)
    body = "\n".join(f"<tr>{row}</tr>" for row in rows)
    return f'<div class="wide"><table id="{name}"><thead><tr>{head}</tr></thead><tbody>\n{body}</tbody></table></div>'


def _provenance(report: CompareReport) -> str:
    record = {key: report[key] for key in ("qtool", "models", "data", "settings")}
    return f"<details><summary>Hashes and settings</summary><pre>{escape(json.dumps(record, indent=2))}</pre></details>"
