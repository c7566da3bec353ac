"""A summary for a pull request."""

from __future__ import annotations

import re

from qtool.reports import content
from qtool.reports.content import Table
from qtool.reports.results.compare import CompareReport, Gate, Suspect
from qtool.text import printable

# Keeps the text under the 65,536 characters that a comment on GitHub may hold.
_TENSOR_ROWS = 40
# An underscore inside a word means nothing to Markdown; a colon or a dot matters only where it starts a link.
_SPECIAL = re.compile(r"[\\`*\[\]<>&|~$#@]|(?<![^\W_])_|_(?![^\W_])|:(?=\S)|(?<=www)\.")


def render(report: CompareReport) -> str:
    blocks = [
        f"## qtool compare: {report['verdict']['grade']}" + f", {content.gate_count(report)}" * bool(report["gates"]),
        "\n".join(f"- **{label}:** {_text(fact)}" for label, fact in content.facts(report).items()),
        _table(content.outputs_table(report)),
        *(f"> **Warning:** {_text(warning)}" for warning in report["warnings"]),
    ]
    if report["gates"]:
        blocks += ["### Gates", "\n".join(map(_gate, report["gates"]))]
    if report["changed"]:
        blocks += [
            "### Samples that changed most",
            "\n".join(f"- {_code(content.change(s))}" for s in report["changed"]),
        ]
    if report["blame"]:
        blocks += ["### Most to blame", *(_suspect(*ranked) for ranked in enumerate(report["blame"], 1))]
        blocks.append(content.EXPLORE)
    if shown := content.most_harmful(report, _TENSOR_ROWS):
        blocks += [
            f"<details><summary>{len(shown)} of {len(report['tensors'])} tensors</summary>",
            content.TENSOR_LEGEND,
            _table(content.tensors_table(shown)),
            "</details>",
        ]
    return "\n\n".join(blocks) + "\n"


def _text(text: str) -> str:
    """Character references read the same in every dialect, in tables too, where backslashes do not."""
    return _SPECIAL.sub(lambda special: f"&#{ord(special[0])};", printable(text))


def _code(text: str) -> str:
    return f"<code>{_text(text)}</code>"


def _gate(gate: Gate) -> str:
    return f"- {'Passed' if gate['ok'] else '**Failed**'} `{gate['name']}`: {_text(gate['message'])}"


def _suspect(rank: int, suspect: Suspect) -> str:
    return (
        f"{rank}. {_code(content.layer_title(suspect))} ({_text(content.harm(suspect))})\n\n"
        f"   {_text(suspect['explanation'])} Try {_code('qtool quantize ' + content.remedy(suspect))}"
    )


def _table(table: Table) -> str:
    rule = ["---" if column < table.text_columns else "--:" for column in range(len(table.headers))]
    rows = [[_code(name.text), *(_text(cell.text) for cell in rest)] for name, *rest in table.rows]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (table.headers, rule, *rows))
