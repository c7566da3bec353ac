"""One HTML file that needs no network."""

from __future__ import annotations

import json
from html import escape
from importlib.resources import files

from qtool.reports import charts, content
from qtool.reports.content import Cell, Table
from qtool.reports.results.common import Report
from qtool.reports.results.compare import ChangedSample, CompareReport, Suspect
from qtool.text import printable

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'; script-src 'unsafe-inline'"


def render(report: CompareReport) -> str:
    body = [_summary(report), table(content.outputs_table(report), "outputs")]
    if report["changed"]:
        body += ["<h2>Samples that changed most</h2>", *map(_changed, report["changed"])]
    if report["tensors"]:
        body += [
            "<h2>Error along the graph</h2>",
            _legend({"so-far": "SQNR so far", "own": "with own error alone", "effect": "its effect on the outputs"}),
            charts.error_along_graph(report),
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


def _summary(report: CompareReport) -> str:
    state = "none" if not report["gates"] else _state(report["ok"])
    facts = "".join(f"<dt>{label}</dt><dd>{text(fact)}</dd>" for label, fact in content.facts(report).items())
    gates = "".join(
        f'<dt class="{_state(gate["ok"])}">{_state(gate["ok"]).capitalize()}</dt>'
        f"<dd><code>{gate['name']}</code> {text(gate['message'])}</dd>"
        for gate in report["gates"]
    )
    badge = f'<span class="badge {state}">{content.verdict(report)}</span>'
    return f"<h1>qtool compare {badge}</h1><dl>{facts}{gates}{warnings(report)}</dl>"


def _state(ok: bool) -> str:
    return "passed" if ok else "failed"


def _legend(entries: dict[str, str]) -> str:
    keys = "".join(f'<span class="key {style}"></span>{label}' for style, label in entries.items())
    return f'<p class="note legend">{keys}</p>'


def _changed(sample: ChangedSample) -> str:
    if len(pictures := sample.get("pictures", [])) == 2:
        captions = [": ".join(filter(None, (side.capitalize(), sample[side]))) for side in ("float", "quantized")]
        title = sample["name"]
    else:
        captions, title = ["The input"] * len(pictures), content.change(sample)
    figures = "".join(
        f'<figure><img src="{picture}" alt="{text(caption)}"><figcaption>{text(caption)}</figcaption></figure>'
        for picture, caption in zip(pictures, captions, strict=True)
    )
    return f'<p><code>{text(title)}</code></p><div class="figures">{figures}</div>'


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
