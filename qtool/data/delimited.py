"""Delimited text as rows of cells, and where the data starts below any title and header."""

from __future__ import annotations

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from qtool.data.text import StrPath
from qtool.errors import FileError

Number = int | float

TYPESET = str.maketrans("\u2212\u2013\u00a0\u202f\ufeff", "--   ")
COMMENT = re.compile(r"\s*(```|#(?!#*[,;\t]|[A-Z]+[/!?,;\t]))")  # but not a spreadsheet's error, such as #N/A
_C_SUFFIX = r"(?i)(?<=[\d.])(?:f|[ul]{1,3})$"
_NO_VALUE = r"(?i)n/?a|null|none|-+|\?|#.+"
_NUMERAL = r"(?i)(?!\d{4}[-/.]\d\d?[-/.]\d|\d\d?[-/.]\d\d?[-/.]\d\d)[-+]?[\d.][-+\d.,' e]*|true|false"  # not a date
_ROWS_LOOKED_AT = 50  # to find the separator and the header


class Row(NamedTuple):
    line: int
    cells: list[str]
    separator: str
    is_comment: bool = False

    @property
    def indent(self) -> int:
        """How many empty cells come first."""
        return next(column for column, cell in enumerate(self.cells) if cell)

    @property
    def width(self) -> int:
        """Without the empty cells at the end."""
        return len(self.cells) - next(count for count, cell in enumerate(reversed(self.cells)) if cell)


class Table(NamedTuple):
    header: list[str]  # as `column_key` spells it; empty if there is none
    rows: Iterator[Row]


def to_number(cell: str) -> Number | None:
    """Decimal or hexadecimal, with or without a suffix of C, or True or False. None for anything else."""
    try:
        if "x" in cell or "X" in cell:
            return float.fromhex(cell.rstrip("fF")) if "p" in cell.lower() else int(cell.rstrip("uUlL"), 16)
        if not cell[-1:].isdigit():
            cell = {"true": "1", "false": "0"}.get(cell.lower()) or re.sub(_C_SUFFIX, "", cell)
        return None if "_" in cell else int(cell) if cell.lstrip("+-").isdigit() else float(cell)
    except (ValueError, OverflowError):
        return None


def column_key(heading: str) -> str:
    """'Floor area (m2)' is floor_area."""
    return re.sub(r"[\s_-]+", "_", re.sub(r"\s*(\(.*\)|\[\D.*\])$", "", heading).casefold())


def split_rows(lines: Iterable[str], source: StrPath) -> Iterator[Row]:
    """The rows that are not empty, with their cells between tabs, semicolons, commas or spaces."""
    lines, ahead = itertools.tee(line if line.isascii() else line.translate(TYPESET) for line in lines)
    separator = _separator(ahead)
    del ahead  # or it would keep every line
    comments: list[Row] = []

    def tidied() -> Iterator[str]:
        for number, line in enumerate(lines, 1):
            line = (
                " ".join(line.split()).rstrip(";")
                if separator == " "
                else line.rstrip(" ;\r\n" if separator == "," else " \r\n")
            )
            if COMMENT.match(line):
                cells = [cell.strip(" \"'") for cell in line.lstrip("#` \t").split(separator)]
                comments.extend([Row(number, cells, separator, is_comment=True)] * any(cells))
                line = ""
            yield re.sub(rf'" +(?={separator})', '"', line) + "\n" if '"' in line else line

    reader = csv.reader(tidied(), delimiter=separator, skipinitialspace=True, strict=True)
    start = 1
    try:
        for cells in reader:
            yield from comments
            comments.clear()
            if any(cells := [cell.strip(" \t\n'") for cell in cells]):
                yield Row(start, cells, separator)
            start = reader.line_num + 1
    except csv.Error as error:
        raise FileError(source, f"line {start} is not a row of a table ({error})", "Check its quotes.") from None


def _separator(lines: Iterable[str]) -> str:
    """The one that most lines have outside quotes. Commas come last, as they may mark decimals."""
    filled = (line for line in lines if line.strip(",; \t\r\n") and not COMMENT.match(line))
    text = re.sub(r'"[^"]*"', "q", "\n".join(line.strip("\r\n") for line in itertools.islice(filled, _ROWS_LOOKED_AT)))
    # A tab after a comma is padding, and a semicolon after the last value ends a statement.
    bare = [line.replace(",\t", ",").strip() for line in text.split("\n")]
    for mark in "\t;,":
        found = [mark in (line.rstrip(";") if "," in line else line) for line in bare[len(bare) // 2 :]]
        if 2 * sum(found) >= len(found):  # the earlier lines may be a title
            return mark
    return "," if any("," in line for line in bare[-1:]) else " "


def find_table(rows: Iterator[Row], is_known: Callable[[str], bool] = lambda key: False) -> Table:
    """A title or a header has words where the rows below have numbers, or has a heading that `is_known`."""
    head = list(itertools.islice(rows, _ROWS_LOOKED_AT))
    while head and all(row.is_comment for row in head[-2:]) and (more := next(rows, None)):
        head.append(more)
    plain = [row for row in head if not row.is_comment]
    if not plain:
        return Table([], iter(()))
    later = sorted(plain[len(plain) // 2 :], key=lambda row: sum(map(_is_numeral, row.cells)))
    typical = later[len(later) // 2]

    def has_known(row: Row) -> bool:
        return any(is_known(column_key(cell)) and cell not in typical.cells for cell in row.cells)

    above = list(itertools.takewhile(lambda row: row.is_comment or has_known(row) or _is_heading(row, typical), head))
    if [row.width for row in above[-2:] if not row.is_comment] == [typical.width] * 2 and _has_quantity(above[-1]):
        above.pop()  # below the header, "about 1.5" is a faulty value and no second heading
    named = [row for row in above if row.width >= typical.width - (not row.is_comment) and has_known(row)]
    if not any(map(_is_numeral, typical.cells)):  # in a table of words, only a known heading shows the header
        named = named[:1]
        above = above[: above.index(named[0]) + 1] if named else []
    headers = [row for row in named if not row.is_comment or row.width == typical.width][-1:]
    headers = headers or [row for row in above if row.width >= typical.width and not row.is_comment][-1:]
    header = [column_key(cell) for row in headers for cell in row.cells[: row.width]]
    return Table(header, (row for row in itertools.chain(head[len(above) :], rows) if not row.is_comment))


def _is_numeral(cell: str) -> bool:
    """A number, or a slip in writing one."""
    return to_number(cell) is not None or bool(re.fullmatch(_NUMERAL, cell))


def _has_quantity(row: Row) -> bool:
    return any(re.search(r"^\d+ |(^| )-?\d+\.\d+( |$)", cell) for cell in row.cells)


def _is_heading(row: Row, typical: Row) -> bool:
    if row.indent == typical.indent + 1 and row.cells[1:] == list(map(str, range(len(typical.cells) - 1))):
        return True  # pandas numbers unnamed columns, and leaves the heading of its index blank
    if row.width < typical.width - 1 or row.width > typical.width:
        cells = [row.cells[row.indent]] if _is_numeral(typical.cells[typical.indent]) else row.cells
    else:
        cells = [cell for cell, below in zip(row.cells, typical.cells, strict=False) if _is_numeral(below)]
    missing = [bool(re.fullmatch(_NO_VALUE, cell)) for cell in cells if cell]
    return not any(map(_is_numeral, cells)) and not (missing and all(missing))


def counts_rows(cells: list[str]) -> bool:
    """Whether a column runs 0, 1, 2... or 1, 2, 3..."""
    return any(cells == [str(first + row) for row in range(len(cells))] for first in (0, 1))
