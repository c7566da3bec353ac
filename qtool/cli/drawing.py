"""Labelled facts and tables, fitted to the terminal's width."""

from __future__ import annotations

import textwrap
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from rich.console import Console

    from qtool.reports.content import Table


def show_facts(console: Console, facts: dict[str, str]) -> None:
    from rich.text import Text

    indent = max(map(len, facts)) + 2
    for label, fact in facts.items():
        line = Text.assemble((label.ljust(indent), "bold"), wrapped(console, fact, indent).lstrip())
        console.print(line, soft_wrap=True)


def wrapped(console: Console, text: str, indent: int) -> str:
    lines = textwrap.wrap(text, max(console.width - indent, 20), break_long_words=False, break_on_hyphens=False)
    return "\n".join(" " * indent + line for line in lines)


def show_table(console: Console, table: Table, shorten_names: bool = False) -> None:
    from rich import box
    from rich.table import Table as RichTable

    widths = [max(len(header), *(len(row[i].text) for row in table.rows)) for i, header in enumerate(table.headers)]
    room = max(console.width - sum(width + 1 for width in widths[1:]), 12)
    drawn = RichTable(box=box.SIMPLE_HEAD, show_edge=False, padding=0)
    drawn.add_column(table.headers[0], overflow="fold", max_width=room)
    for column, header in enumerate(table.headers[1:], 1):
        justify: Any = "left" if column < table.text_columns else "right"
        drawn.add_column(header, justify=justify, no_wrap=True, width=widths[column] + (room > widths[0] + len(widths)))
    for name, *cells in table.rows:
        # Converters put what tells names apart at their end.
        shown = "..." + name.text[3 - room :] if shorten_names and len(name.text) > room else name.text
        drawn.add_row(shown, *(cell.text for cell in cells))
    console.print()
    console.print(drawn)
