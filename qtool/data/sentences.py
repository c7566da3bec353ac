"""Lines of text as the inputs of an encoder: token ids, their mask and their types."""

from __future__ import annotations

import csv
import os
import re

import numpy as np

from qtool.data.delimited import to_number
from qtool.data.kinds import kind_by_name
from qtool.data.ports import Entry, Port
from qtool.data.sources import Row, Source, scattered
from qtool.data.text import StrPath, read_lines
from qtool.data.token_inputs import IDS, MASK, POSITIONS, TYPES, role_of, table_rows
from qtool.data.tokenizer import Framer, read_framer
from qtool.errors import FileError

Lines = dict[int, list[str]]  # the cells of each line, by its number

_HEADING = re.compile(r"(text|sentence|question|query|passage|document|answer)s?[ _]?[12ab]?|premise|hypothesis")
_OTHER_HEADING = re.compile(r"label|class|target|score|sentiment|category|id|idx|index")
_ONE_A_LINE = "Give one sample a line, with a tab between the two texts of a pair."
_SPARE_ROWS = 1024  # tables are padded by up to a few hundred rows; cased and uncased BERT differ by 1,526
_LINES_LOOKED_AT = 64


def open_sentences(entry: Entry, path: str, tokenizer: StrPath) -> Source:
    roles = _roles(entry, path)
    length = next(iter(roles)).shape[-1]
    framer = read_framer(tokenizer, length if length > 0 else None)
    lines = _texts(_read_cells(path), path)
    numbers, graph = list(lines), entry.model.graphs[entry.graph_index]
    tables = {port: table_rows(graph, port.tensor) for port, role in roles.items() if role in (IDS, TYPES)}

    def name(index: int) -> str:
        return f"{path}, line {numbers[index]}"

    def read(index: int) -> Row:
        ids, mask, types, _ = framer.frame(lines[numbers[index]])
        values = {IDS: ids, MASK: mask, TYPES: types, POSITIONS: list(range(len(ids)))}
        for port, rows in tables.items():
            if 0 < rows <= (highest := max(values[roles[port]])):
                cause = f"for {name(index)} it gives {port} the value {highest}, but the model knows only {rows}"
                raise FileError(framer.path, cause, "Give --tokenizer the one that belongs to this model.")
        return {port: np.array(values[role]) for port, role in roles.items()}

    vocabulary = max((rows for port, rows in tables.items() if roles[port] == IDS), default=0)
    return Source(path, len(numbers), read, name, _doubts(framer, vocabulary, list(lines.values()), path))


def _roles(entry: Entry, path: str) -> dict[Port, str]:
    graph = entry.model.graphs[entry.graph_index]
    roles: dict[Port, str] = {}
    for port in entry.needed:
        role = role_of(graph, port.tensor, port.names)
        if role is None or role in roles.values() or port.shape[-1] != entry.needed[0].shape[-1]:
            cause = f"is text, and qtool cannot tell what a tokenizer should give {port} of shape {list(port.shape)}"
            raise FileError(path, cause, "Give each input its own INPUT=DATA, or the tokens as arrays in a .npz.")
        roles[port] = role
    if not entry.fed and IDS not in roles.values():
        raise FileError(path, "is text, but no input of the model takes token ids", "Give the samples as arrays.")
    return roles


def _read_cells(path: str) -> Lines:
    lines, extension = list(read_lines(path)), os.path.splitext(path)[1].lower()
    first = next((line for line in lines if line.strip()), "")
    if re.match(r'\s*(\[\s*)?\{\s*"', first):
        raise FileError(path, "is JSON, not sentences", _ONE_A_LINE)
    if all(kind_by_name(line.strip()) for line in lines if line.strip()) and first:
        raise FileError(path, "is a list of files, not sentences", "Leave out --tokenizer.")
    if extension != ".csv":
        rows = {number: line.split("\t") for number, line in enumerate(lines, 1)}
    else:
        separator = max(",;\t", key=re.sub(r'"[^"]*"', "", first).count)
        reader, rows = csv.reader(lines, delimiter=separator), {}
        try:
            for cells in reader:
                rows[reader.line_num] = cells
        except csv.Error as error:
            raise FileError(path, f"line {reader.line_num} is not CSV ({error})", _ONE_A_LINE) from None
    stripped = {number: [cell.strip() for cell in cells] for number, cells in rows.items()}
    return {number: cells for number, cells in stripped.items() if any(cells)}


def _texts(lines: Lines, path: str) -> Lines:
    """Without a header, and without the columns of labels or row numbers that data sets have beside their texts."""
    first = min(lines, default=0)
    headings = [cell.lower() for cell in lines.get(first, ())]
    has_header = any(map(_HEADING.fullmatch, headings))
    lines = {number: cells for number, cells in lines.items() if not (has_header and number == first)}
    if not lines:
        raise FileError(path, "holds no samples", _ONE_A_LINE)
    width = max(map(len, lines.values()))
    lines = {number: cells + [""] * (width - len(cells)) for number, cells in lines.items()}
    others = [column for column, cell in enumerate(headings) if has_header and _OTHER_HEADING.fullmatch(cell)]
    columns = [
        column
        for column in range(width)
        if column not in others and any(row[column] and to_number(row[column]) is None for row in lines.values())
    ]
    if not columns:
        raise FileError(path, "holds numbers, not sentences", "Leave out --tokenizer if they are token ids.")
    texts = {number: [cells[column] for column in columns if cells[column]] for number, cells in lines.items()}
    counts = {len(each): number for number, each in reversed(texts.items())}
    if len(counts) > 1 or len(columns) > 2:
        found = ", ".join(f"line {number} has {count}" for count, number in sorted(counts.items()))
        raise FileError(path, f"every line needs one text, or every line two, but {found}", _ONE_A_LINE)
    return texts


def _doubts(framer: Framer, vocabulary: int, samples: list[list[str]], path: str) -> list[str]:
    doubts = []
    if abs(vocabulary - framer.size) > _SPARE_ROWS and vocabulary:
        doubts.append(f"{framer.path} has {framer.size:,} tokens, and the model {vocabulary:,}. Is it this model's?")
    cut = [framer.frame(samples[index]).is_cut for index in scattered(len(samples), _LINES_LOOKED_AT)]
    if 2 * sum(cut) > len(cut):
        doubts.append(f"{path}: most lines are longer than the model's input, so their ends are cut off.")
    return doubts
