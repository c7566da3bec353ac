"""Numbers in text: a table as a spreadsheet saves it, a typed list, or a pasted C or Python array."""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from qtool.data.text import StrPath, excerpt
from qtool.errors import FileError
from qtool.model import Array

Number = int | float

_TYPESET = str.maketrans("\u2212\u2013\u00a0\ufeff", "--  ")
_C_SUFFIX = r"(?i)(?<=[\d.])(?:f|[ul]{1,3})$"
_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
_MARKS = {",": "comma", ".": "point"}
_COMMENT = r"```|#(?!#*[,;\t]|[A-Z]+[/!?,;\t])"  # but not a spreadsheet's error, such as #N/A
_NO_VALUE = r"(?i)n/?a|null|none|-+|\?|#.*"
_DATE = r"\d{4}([-/.])\d\d?\1\d|\d\d?([-/.])\d\d?\2\d\d"


class Row(NamedTuple):
    line: int
    cells: list[str]  # without the empty ones at either end
    indent: int = 0  # how many empty cells came first


def to_number(cell: str) -> Number | None:
    """Decimal or hexadecimal, with or without a suffix of C. None for anything else."""
    try:
        if "x" not in cell and "X" not in cell:
            if not cell[-1:].isdigit():
                cell = re.sub(_C_SUFFIX, "", cell)
            return int(cell) if cell.lstrip("+-").isdigit() else float(cell)
        return float.fromhex(cell.rstrip("fF")) if "p" in cell.lower() else int(cell.rstrip("uUlL"), 16)
    except (ValueError, OverflowError):
        return None


def split_rows(lines: Iterable[str], source: StrPath) -> Iterator[Row]:
    """The cells of each line that has any, between tabs, semicolons, commas or spaces. `#` starts a comment line."""
    marks = _DecimalMarks()
    for number, line in enumerate(lines, 1):
        line = (line if line.isascii() else line.translate(_TYPESET)).strip()
        cells = [] if re.match(_COMMENT, line) else _cells(line)
        if filled := [index for index, cell in enumerate(cells) if cell]:
            yield Row(number, marks.with_points(cells[filled[0] : filled[-1] + 1], number, ";" in line), filled[0])
    marks.require_clear(source)


class _DecimalMarks:
    """Whether 1,234 or 1.234 has decimals or thousands can be told only from the file as a whole."""

    def __init__(self) -> None:
        self._certain: set[str] = set()  # the marks that stand before decimals in some number
        self._doubtful: dict[str, str] = {}  # for each mark, the first number in which it could group thousands
        self._european = False

    def with_points(self, cells: list[str], line: int, has_semicolons: bool) -> list[str]:
        joined = ";".join(["", *cells, ""])
        # Where commas mark decimals, semicolons part the cells and points group thousands, if anything does.
        self._european = self._european or bool(has_semicolons and re.search(r";-?\d+;", joined))
        for mark, name in _MARKS.items():
            if mark not in self._certain and mark in joined:
                grouped = rf"(?<=;)[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}(?=;)"
                if found := re.search(grouped, joined):
                    self._doubtful.setdefault(mark, f"line {line}: the {name} in {found[0]!r}")
                if re.search(rf";[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?;", re.sub(grouped, "", joined)):
                    self._certain.add(mark)
        if "," not in joined:
            return cells
        return [cell.replace(",", ".") if re.fullmatch(_DECIMAL_COMMA, cell) else cell for cell in cells]

    def require_clear(self, source: StrPath) -> None:
        for mark, where in self._doubtful.items():
            if mark not in self._certain and (mark == "," or "," in self._certain or self._european):
                remedy = "Write numbers with a decimal point and no grouping, and commas between them."
                raise FileError(source, f"{where} could mark decimals or thousands", remedy)


def _cells(line: str) -> list[str]:
    # A tab or a space after a comma is only padding.
    separator = next((mark for mark in ";\t," if mark in line.replace(",\t", ",").rstrip(";")), None)
    if separator is None:
        cells = line.rstrip(";").split()
    elif '"' in line:
        # Separators inside quotes are part of the cell.
        cells = re.findall(rf'(?:^|{separator})( *"[^"]*" *|[^{separator}]*)', separator + line)[1:]
    else:
        cells = line.rstrip(";").split(separator)
    return [cell.strip(" \t\"'") for cell in cells]


def is_heading(row: Row) -> bool:
    """Whether a row ahead of the numbers is a title or a header, and not numbers with a slip among them."""
    filled = [cell for cell in row.cells if cell]
    numeric = [to_number(cell) is not None for cell in filled]
    if all(re.fullmatch(r"[-+]?[\d.]\S*(\s\d\S*)*", cell) for cell in filled):
        return bool(re.match(_DATE, filled[0]))
    if re.fullmatch(_NO_VALUE, filled[0]) and all(numeric[1:]):
        return False
    return 2 * sum(numeric) < len(filled) + (not numeric[0])


def row_numbers(row: Row, source: StrPath) -> list[Number]:
    numbers = []
    for column, cell in enumerate(row.cells, 1):
        if (number := to_number(cell)) is None:
            found = f"{excerpt(cell)} is not a number" if cell else "the value is missing"
            remedy = "Write numbers such as 12, -0.5, 1e-3 or 0x7f, with no grouping of thousands."
            raise FileError(source, f"line {row.line}, value {column}: {found}", remedy)
        numbers.append(number)
    return numbers


def parse_numbers(text: str, source: StrPath) -> Array:
    """int64 if every number is written as an integer, else float64.

    Rows of one length, or nested braces, give two axes; anything else gives one. `source` names the text in errors.
    """
    text = re.sub(r"(?s)/\*.*?(?:\*/|\Z)|//[^\n]*", lambda comment: "\n" * comment[0].count("\n"), text)
    declaration, rows = _bracketed(text, source) or ("", _tabled(text, source))
    if not rows:
        raise FileError(source, "holds no numbers", "Give numbers such as 12, -0.5, 1e-3 or 0x7f.")
    values = as_array([number for row in rows for number in row], source)
    if values.dtype.kind == "i" and "0x" in text.lower():
        values = _as_declared(values, declaration)
    rectangular = len(rows) > 1 and len(rows[0]) > 1 and len(set(map(len, rows))) == 1
    return values.reshape(len(rows), -1) if rectangular else values


def _tabled(text: str, source: StrPath) -> list[list[Number]]:
    if "," in text and not re.search(r"[;\t\n]", text.strip()):
        text = re.sub(r"(?<=[^\s,])\s+(?=[^\s,])", ",", text)  # a typed list may mix separators: "1, 2 3"
    lines = text.splitlines()
    every = list(split_rows(lines, source))
    # With nothing but headings, the last one's fault is the one to report.
    data = list(itertools.dropwhile(is_heading, every)) or every[-1:]
    for row in data:
        if row.indent > min(data[0].indent, data[-1].indent):
            raise FileError(source, f"line {row.line}: the first value is missing", "Fill it in.")
    rows = [row_numbers(row, source) for row in data]
    # One list that goes on from line to line has a comma after each but the last.
    goes_on = [lines[row.line - 1].endswith(",") for row in data]
    wrapped = any(goes_on) and not goes_on[-1]
    return [[number for row in rows for number in row]] if wrapped else rows


def _bracketed(text: str, source: StrPath) -> tuple[str, list[list[Number]]] | None:
    """What precedes a C or Python array, and its innermost lists. None if the text is no such array."""
    opening = re.search(r"=\s*(?=\{)|\A\s*(?:\w+\s*=\s*)?(?:[\w.]+\()?(?=[{\[]\s*[-+.\d{\[ni])", text)
    if not opening:
        return None
    rows, depth, start = [], 0, opening.end()
    line = text.count("\n", 0, start) + 1
    for bracket in re.compile(r"[{}\[\]]").finditer(text, start):
        between = text[start : bracket.start()].translate(_TYPESET).split("\n")
        parts = (Row(line + offset, part.replace(",", " ").split()) for offset, part in enumerate(between))
        if numbers := [number for part in parts for number in row_numbers(part, source)]:
            rows.append(numbers)
        line, start = line + len(between) - 1, bracket.end()
        depth += 1 if bracket[0] in "{[" else -1
        if depth == 0:
            if re.search(r"\{|^\s*,?\s*\[", text[start:]):
                raise FileError(source, "holds more than one array", "Keep only the one that you mean.")
            return text[: opening.end()], rows
    raise FileError(source, "the array has no closing bracket, so it may be cut off", "Copy all of it.")


def as_array(numbers: list[Number], source: StrPath) -> Array:
    try:
        return np.array(numbers, np.int64 if all(isinstance(number, int) for number in numbers) else np.float64)
    except OverflowError:
        raise FileError(source, "holds an integer that needs more than 64 bits", "Check the values.") from None


def _as_declared(values: Array, declaration: str) -> Array:
    """In `int8_t x[] = {0xff}` the value is -1, as the compiler has it."""
    signed = re.search(r"\b(?:int(8|16|32)_t|signed char)\b[^;]*\Z", declaration)
    if not signed:
        return values
    span = 1 << int(signed[1] or 8)
    return np.where((span // 2 <= values) & (values < span), values - span, values)
