"""CSV and its kin: one sample a row, with the inputs' values side by side in model order."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Iterator

import numpy as np

from qtool.data import numbers
from qtool.data.labels import LABEL_HEADERS
from qtool.data.ports import Entry, Port, Shape
from qtool.data.sources import Row, Source, spooled
from qtool.data.text import read_lines
from qtool.errors import FileError
from qtool.model import Array

_NOT_INPUTS = (*LABEL_HEADERS, "index", "unnamed: 0", "id", "name", "file", "filename")


def open_table(entry: Entry, path: str) -> Source:
    lines: list[int] = []
    warnings: list[str] = []

    def rows() -> Iterator[Row]:
        for row in _data_rows(entry, path, warnings):
            lines.append(row.line)
            yield _split(entry, row, path)

    source = spooled(rows(), path)
    return source._replace(name=lambda index: f"{path}, line {lines[index]}", warnings=warnings)


def _data_rows(entry: Entry, path: str, warnings: list[str]) -> Iterator[numbers.Row]:
    """The rows below any title and header, without surplus columns of words, labels or row numbers."""
    rows = _rows(path)
    heading = None
    for first in rows:
        if _numbers_columns(entry, first) and not _layout(entry, len(heading.cells) if heading else 0):
            warnings.append(f"{path}: line {first.line} only numbers the columns, so it is taken as a header.")
        elif not numbers.is_heading(first):
            break
        heading = first
    else:
        return
    header = [cell.lower() for cell in heading.cells] if heading else []
    # A header that ends where the row does, but starts before it, shows that the row's first cells are empty.
    is_above = heading and heading.indent + len(header) == first.indent + len(first.cells)
    indent = min(first.indent, heading.indent) if heading and is_above else first.indent
    cells = [""] * (first.indent - indent) + first.cells
    # The header of a column of row numbers is often blank.
    is_indexed = len(cells) == len(header) + 1 > 1 and (is_above or not _layout(entry, len(cells)))
    spare = _spare_columns(entry, ["index"] * bool(is_indexed) + header, cells, path)
    for row in itertools.chain([first], rows):
        if row.indent < indent:
            raise FileError(path, f"line {first.line}: the first value is missing", "Fill it in, or remove the line.")
        kept = [cell for i, cell in enumerate([""] * (row.indent - indent) + row.cells) if i not in spare]
        yield row._replace(cells=kept)


def _rows(path: str) -> Iterator[numbers.Row]:
    """Tabs at the start of a line are empty cells here, and not the indentation of pasted code."""
    lines, copies = itertools.tee(read_lines(path))
    tabs = enumerate((len(line) - len(line.lstrip("\t")) if "\t" in line.strip() else 0 for line in copies), 1)
    for row in numbers.split_rows(lines, path):
        yield row._replace(indent=row.indent + next(count for line, count in tabs if line == row.line))


def _spare_columns(entry: Entry, header: list[str], cells: list[str], path: str) -> set[int]:
    named = {column for column, name in enumerate(header) if name in _NOT_INPUTS and len(header) == len(cells)}
    words = {column for column, cell in enumerate(cells) if cell and numbers.to_number(cell) is None}
    # These can be inputs too: one axis of a sensor, and a category's number.
    takes_integers = any(port.dtype.kind != "f" for port in entry.needed)
    doubtful = {i for i in named if (header[i] == "y" and "x" in header) or (header[i] == "id" and takes_integers)}
    for spare in (named - doubtful | words, named | words):
        if _layout(entry, len(cells) - len(spare)):
            return spare
    if (surplus := sorted(named - doubtful)) and _layout(entry, len(cells)):
        cause = (
            f"without the column {header[surplus[0]]!r} it has {len(cells) - len(surplus):,} values a line, "
            f"but the model takes {entry.describe_size('values')}"
        )
        raise FileError(path, cause, "Add the missing column. If that one is an input, give it another heading.")
    return set()


def _numbers_columns(entry: Entry, row: numbers.Row) -> bool:
    """pandas heads unnamed columns 0, 1, 2... For an integer input that could be a sample, as of positions."""
    cells = [cell for cell in row.cells if cell.lower() not in _NOT_INPUTS]
    counts = len(cells) > 2 and all(cell == str(column) for column, cell in enumerate(cells))
    return counts and entry.needed[0].dtype.kind == "f"


def _layout(entry: Entry, width: int) -> dict[Port, Shape] | None:
    """The shape of each input's part of a row of so many values."""
    if shapes := entry.layout(width, lambda port: 1):
        return shapes
    port, *others = entry.needed
    step = -math.prod(port.single)
    if others or port.single.count(-1) != 1 or not 0 < step <= width or width % step:
        return None
    return {port: tuple(width // step if length < 0 else length for length in port.single)}


def _split(entry: Entry, row: numbers.Row, path: str) -> Row:
    values = _values(entry, row, path)
    shapes = _layout(entry, len(values))
    if shapes is None:
        cause = f"line {row.line} has {len(values):,} values, but the model takes {entry.describe_size('values')}"
        remedy = "Put one whole sample on each line. Remove any other column, or head it 'label' or 'index'."
        raise FileError(path, cause, remedy)
    ends = list(itertools.accumulate(map(math.prod, shapes.values())))
    parts = zip(shapes.items(), np.split(values, ends[:-1]), strict=True)
    return {port: port.convert(part.reshape(shape), f"{path}, line {row.line}") for (port, shape), part in parts}


def _values(entry: Entry, row: numbers.Row, path: str) -> Array:
    if all(port.dtype.kind == "f" for port in entry.ports):
        with contextlib.suppress(ValueError):
            return np.array(row.cells, np.float64)
    return numbers.as_array(numbers.row_numbers(row, path), path)
