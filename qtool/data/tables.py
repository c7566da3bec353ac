"""CSV and its kin: one sample a row, with the inputs' values in the columns that name them, or else in model order."""

from __future__ import annotations

import contextlib
import itertools
import math
import re
from collections.abc import Iterator

import numpy as np

from qtool.data import delimited
from qtool.data.delimited import column_key, find_table, split_rows, to_number
from qtool.data.numbers import as_array, row_numbers, with_decimal_points
from qtool.data.ports import Entry, Port, Shape
from qtool.data.sources import Row, Source, spooled
from qtool.data.text import excerpt, read_lines
from qtool.errors import FileError
from qtool.model import Array

LABEL_HEADERS = ("label", "labels", "class", "class_id", "target", "y")
INDEX_HEADERS = ("", "#", "index", "unnamed:_0")
_NOT_INPUTS = (*LABEL_HEADERS, *INDEX_HEADERS, "id", "name", "file", "filename")
# These are not inputs either, unless they hold numbers.
_REMARKS = ("date", "time", "datetime", "timestamp", "note", "notes", "comment", "comments", "remark", "remarks")
_TOTALS = r"(?i)((grand|sub) ?)?(totals?|sum|average|mean):?"
_SAY_WHICH = "Remove any column that is not an input, or head it 'label', 'id' or 'notes'."


def open_table(entry: Entry, path: str) -> Source:
    def is_known(key: str) -> bool:
        return bool(key) and (key in _NOT_INPUTS or _place(entry, key) is not None)

    cells = with_decimal_points(split_rows(read_lines(path, any_bytes=True), path), path)
    header, rows = find_table(cells, is_known)
    head, lines, warnings = list(itertools.islice(rows, 2)), [], []
    if head and not header and _numbers_columns(entry, head):
        warnings.append(f"{path}: line {head[0].line} only numbers the columns, so it is taken as a header.")
        header = head.pop(0).cells
    columns = _input_columns(entry, header, head[0], path) if header and head else None

    def samples() -> Iterator[Row]:
        for row in itertools.chain(head, rows):
            lines.append(row.line)
            if columns is None:
                taken = list(range(min(row.indent, *(each.indent for each in head)), row.width))
            else:
                taken = _in_row(entry, columns, header, row, path)
            yield _split(entry, _values(entry, row, taken, header, path), row.line, path)
        if lines and re.fullmatch(_TOTALS, word := row.cells[row.indent]):
            raise FileError(path, f"line {row.line} is headed {word!r}, so it seems to be no sample", "Remove it.")

    source = spooled(samples(), path)
    headings = [header[column] for column in columns or ()]
    is_by_position = len(headings) > 1 and not all(_place(entry, key) or key.isdecimal() for key in headings)
    return source._replace(
        name=lambda index: f"{path}, line {lines[index]}",
        warnings=warnings,
        unnamed_columns=headings if is_by_position else (),
    )


def _numbers_columns(entry: Entry, head: list[delimited.Row]) -> bool:
    """pandas heads unnamed columns 0, 1, 2... For an integer input that could be a sample, as of positions."""
    cells, has_decimals = head[0].cells, any("." in cell for cell in head[-1].cells)
    counts = len(cells) > 2 - has_decimals and cells == list(map(str, range(len(cells))))
    return counts and entry.needed[0].dtype.kind == "f"


def _place(entry: Entry, key: str) -> tuple[Port, int] | None:
    """The input that a heading names, and the number after the name, as in wind_2 or wind[2]."""
    numbered = re.fullmatch(r"(.+?)[_.\[]?(\d+)\]?", key)
    for wanted, number in [(key, -1), *([(numbered[1], int(numbered[2]))] if numbered else [])]:
        for port in entry.fed or entry.ports:
            if any(wanted == column_key(re.sub(r"^serving_default_|:\d+$", "", name)) for name in port.names):
                return port, number
    return None


def _input_columns(entry: Entry, header: list[str], first: delimited.Row, path: str) -> list[int]:
    """In the order in which the model takes their values."""
    if first.width > len(header):
        cause = f"line {first.line} has {first.width} values, but the header names {len(header)}"
        raise FileError(path, cause, "Give each column a heading.")
    places = {column: place for column, key in enumerate(header) if (place := _place(entry, key))}
    by_input = {
        port: sorted((column for column in places if places[column][0] is port), key=lambda column: places[column][1])
        for port in entry.fed or entry.ports
    }
    named = [column for columns in by_input.values() for column in columns]
    shapes = _layout(entry, len(named))
    if shapes and all(len(by_input[port]) == math.prod(shape) for port, shape in shapes.items()):
        return named
    spare = _spare_columns(entry, header, first) - places.keys()
    kept = [column for column in range(len(header)) if column not in spare]
    owners = [port for port, shape in (_layout(entry, len(kept)) or {}).items() for _ in range(math.prod(shape))]
    for column, owner in zip(kept, owners, strict=False):
        if column in places and places[column][0] is not owner:
            cause = f"the column {header[column]!r} stands where {owner} is expected, and not every input is named"
            raise FileError(path, cause, "Head each column with its input's name, as in age, or wind_0 and wind_1.")
    if not owners and -1 not in entry.needed[0].single:
        _values(entry, first, [column for column in kept if column < first.width], header, path)
        without = " and ".join(repr(header[column] or "index") for column in sorted(spare))
        cause = f"it has {len(kept):,} values a line, but the model takes {entry.describe_size('values')}"
        remedy = "Add the missing column. If that one is an input, give it another heading."
        if spare and _layout(entry, len(header)):
            raise FileError(path, f"without the column {without} {cause}", remedy)
        raise FileError(path, cause, f"Put one whole sample on each line. {_SAY_WHICH}")
    return kept


def _spare_columns(entry: Entry, header: list[str], first: delimited.Row) -> set[int]:
    """Those whose heading says that they are not inputs."""
    spare = {column for column, key in enumerate(header) if key in _NOT_INPUTS}
    cells = dict(enumerate(first.cells))
    spare |= {i for i, key in enumerate(header) if key in _REMARKS and to_number(cells.get(i, "")) is None}
    # These can be inputs too: a class or an axis among the features, and a category's number.
    features = set(range(len(header))) - spare
    among = range(min(features, default=0), max(features, default=0))
    spare -= {column for column in among if header[column] in ("class", "y", "")}
    takes_integers = any(port.dtype.kind != "f" for port in entry.needed)
    doubtful = {i for i in spare if (header[i] == "y" and "x" in header) or (header[i] == "id" and takes_integers)}
    return spare - doubtful if _layout(entry, len(header) - len(spare - doubtful)) else spare


def _in_row(entry: Entry, columns: list[int], header: list[str], row: delimited.Row, path: str) -> list[int]:
    """With a cell too many or too few, the others may have moved. Only a dynamic input's rows may end early."""
    if -1 in entry.needed[0].single and columns[-1:] == [len(header) - 1]:
        return [column for column in columns if column < row.width] + list(range(len(header), row.width))
    if not row.width <= len(header) <= len(row.cells):
        cause = f"line {row.line} has {row.width} values, but the header names {len(header)}"
        raise FileError(path, cause, "Give each line one value for each column.")
    return columns


def _layout(entry: Entry, width: int) -> dict[Port, Shape] | None:
    """The shape of each input's part of a row of so many values."""
    if shapes := entry.layout(width, lambda port: 1):
        return shapes
    port, *others = entry.needed
    step = -math.prod(port.single)
    if others or port.single.count(-1) != 1 or not 0 < step <= width or width % step:
        return None
    return {port: tuple(width // step if length < 0 else length for length in port.single)}


def _split(entry: Entry, values: Array, line: int, path: str) -> Row:
    shapes = _layout(entry, len(values))
    if shapes is None:
        cause = f"line {line} has {len(values):,} values, but the model takes {entry.describe_size('values')}"
        raise FileError(path, cause, f"Put one whole sample on each line. {_SAY_WHICH}")
    ends = list(itertools.accumulate(map(math.prod, shapes.values())))
    parts = zip(shapes.items(), np.split(values, ends[:-1]), strict=True)
    return {port: port.convert(part.reshape(shape), f"{path}, line {line}") for (port, shape), part in parts}


def _values(entry: Entry, row: delimited.Row, columns: list[int], header: list[str], path: str) -> Array:
    if any(port.takes_nan for port in entry.needed):  # pandas leaves such a cell empty
        row = row._replace(cells=[cell or "nan" for cell in row.cells])
    cells = [row.cells[column] for column in columns]
    if all(port.dtype.kind == "f" for port in entry.ports) and "_" not in "".join(cells):
        with contextlib.suppress(ValueError):
            return np.array(cells, np.float64)
    for column, cell in zip(columns, cells, strict=True):
        if cell and to_number(cell) is None:
            where = f"column {header[column]!r}" if column < len(header) else f"value {column + 1}"
            remedy = f"Write it as the number that training used, with no unit or grouping. {_SAY_WHICH}"
            raise FileError(path, f"line {row.line}, {where}: {excerpt(cell)} is not a number", remedy)
    return as_array(row_numbers(row, path, columns), path)
