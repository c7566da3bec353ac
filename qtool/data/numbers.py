"""Numbers in text: a table as a spreadsheet saves it, a typed list, or a pasted C or Python array."""

from __future__ import annotations

import re
from collections.abc import Iterable, Iterator

import numpy as np

from qtool.data.delimited import TYPESET, Number, Row, find_table, split_rows, to_number
from qtool.data.text import StrPath, excerpt
from qtool.errors import FileError
from qtool.model import Array

_DECIMAL_COMMA = r"[-+]?\d*,\d+(?:[eE][-+]?\d+)?"
_MARKS = {",": "comma", ".": "point"}


def with_decimal_points(rows: Iterable[Row], source: StrPath) -> Iterator[Row]:
    """Whether 1,234 or 1.234 has decimals or thousands can be told only from the file as a whole."""
    certain: set[str] = set()  # the marks that stand before decimals in some number
    doubtful: dict[str, str] = {}  # for each mark, the first number in which it could group thousands
    is_european = False
    for row in rows:
        joined = "" if row.is_comment else ";".join(["", *row.cells, ""])
        # Where commas mark decimals, semicolons part the cells and points group thousands, if anything does.
        is_european = is_european or bool(row.separator == ";" and re.search(r";-?\d+;", joined))
        for mark, name in _MARKS.items():
            if mark not in certain and mark in joined:
                grouped = rf"(?<=;)[-+]?[1-9]\d{{0,2}}[{mark}]\d{{3}}(?=;)"
                if found := re.search(grouped, joined):
                    doubtful.setdefault(mark, f"line {row.line}: the {name} in {found[0]!r}")
                if re.search(rf";[-+]?\d*[{mark}]\d+([eE][-+]?\d+)?;", re.sub(grouped, "", joined)):
                    certain.add(mark)
        if "," in joined:
            row = row._replace(cells=[c.replace(",", ".") if re.fullmatch(_DECIMAL_COMMA, c) else c for c in row.cells])
        yield row
    for mark, where in doubtful.items():
        if mark not in certain and (mark == "," or "," in certain or is_european):
            remedy = "Write numbers with a decimal point and no grouping, and commas between them."
            raise FileError(source, f"{where} could mark decimals or thousands", remedy)


def row_numbers(row: Row, source: StrPath, columns: Iterable[int] | None = None) -> list[Number]:
    numbers = []
    for column in range(row.indent, row.width) if columns is None else columns:
        if (number := to_number(cell := row.cells[column])) is None:
            found = f"{excerpt(cell)} is not a number" if cell else "the value is missing"
            remedy = "Write numbers such as 12, -0.5, 1e-3 or 0x7f, with no grouping of thousands."
            raise FileError(source, f"line {row.line}, value {column + 1}: {found}", remedy)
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
    data = list(find_table(with_decimal_points(split_rows(lines, source), source)).rows)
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
        between = text[start : bracket.start()].translate(TYPESET).split("\n")
        parts = (Row(line + offset, part.replace(",", " ").split(), ",") for offset, part in enumerate(between))
        if numbers := [number for part in parts if part.cells for number in row_numbers(part, source)]:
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
