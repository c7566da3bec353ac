"""Class labels that need more than their position: names, the photos' folders, or a table with file names."""

from __future__ import annotations

import csv
import os
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.data.files import is_clutter
from qtool.data.kinds import file_kind, kind_by_name
from qtool.data.labels import LABEL_HEADERS
from qtool.data.naming import match_files, plain_name, require_all
from qtool.data.numbers import Row, to_number
from qtool.data.text import excerpt, read_lines, read_text, reading
from qtool.errors import FileError
from qtool.model import Array, Model

_NAME_HEADERS = (*LABEL_HEADERS, "category", "class_name", "name")
_FILE_HEADERS = ("file", "filename", "file_name", "path", "image", "image_id", "id")
_CLASS_LISTS = ("classes.txt", "labels.txt")


class ClassLabels(NamedTuple):
    indices: Array | None = None  # None for plain indices by position, which `read_labels` reads
    is_matched: bool = False  # whether there is one for each of the files, and not one for each row of all the data
    warnings: Sequence[str] = ()


def labels_by_name(labels: Any, files: Sequence[str], model: Model, classes: int) -> ClassLabels:
    """`files` has the file of each sample, or empty strings."""
    files = files if all(files) else []
    if not isinstance(labels, str | os.PathLike):
        values = np.asarray(labels).reshape(-1).tolist()
        is_named = values and all(isinstance(value, str) for value in values)
        return ClassLabels(_indices(values, values, "<labels>", model, classes) if is_named else None)
    path = os.fspath(labels)
    if os.path.isdir(path):
        return ClassLabels(_from_folders(path, files, model, classes), is_matched=True)
    return _from_text(path, files, model, classes) if file_kind(path) == "text" else ClassLabels()


def class_lists(model: Model, folder: str | None = None) -> list[list[str]]:
    """The lists of class names that are packed with the model, after any that lie in the folder."""
    paths = [] if folder is None else [os.path.join(folder, name) for name in _CLASS_LISTS]
    packed = (text.decode("utf-8-sig", "replace") for name, text in model.attachments.items() if name.endswith(".txt"))
    return [_class_list(text) for text in (*map(read_text, filter(os.path.isfile, paths)), *packed)]


def class_key(name: str) -> str:
    return re.sub(r"[\s_]+", " ", plain_name(name)).strip()


def _class_list(text: str) -> list[str]:
    lines = [line.strip() for line in text.splitlines() if line.strip()]
    numbered = [re.fullmatch(rf"{index}[\s:,]+(.+)", line) for index, line in enumerate(lines)]  # as in "0 cat"
    return [class_key(found[1]) for found in numbered if found] if all(numbered) else list(map(class_key, lines))


def _from_folders(folder: str, files: Sequence[str], model: Model, classes: int) -> Array:
    remedy = "Keep the samples in one subfolder for each class, and give the same folder as the data and as --labels."
    paths = [os.path.relpath(os.path.realpath(os.path.dirname(file)), os.path.realpath(folder)) for file in files]
    names = [path.split(os.sep)[0] for path in paths]
    if not files or {os.curdir, os.pardir} & set(names):
        stray = next((f for f, name in zip(files, names, strict=True) if name in (os.curdir, os.pardir)), "the data")
        raise FileError(folder, f"has no class folder that holds {stray}", f"{remedy} For boxes or masks, add --task.")
    with reading(folder):
        every = [each.name for each in os.scandir(folder) if each.is_dir() and not is_clutter(each.name)]
    return _indices(names, every, folder, model, classes)


def _from_text(path: str, files: Sequence[str], model: Model, classes: int) -> ClassLabels:
    folders = [class_key(os.path.basename(os.path.dirname(os.path.abspath(file)))) for file in files]
    listed = _class_list(read_text(path)) if files else []
    if files and len(set(listed)) == len(listed) == classes and set(folders) <= set(listed):
        return ClassLabels(np.array([listed.index(folder) for folder in folders]), is_matched=True)
    header, rows = _table(path)
    if not rows:
        return ClassLabels()
    column, warnings = _file_column(header, rows), []
    if files and column is not None:
        rows = [row for row in rows if len(row.cells) > column]
        positions = match_files(files, (row.cells[column] for row in rows), path)
        is_certain = kind_by_name(rows[-1].cells[column])  # an id may as well be a row number
        if None not in positions or (is_certain and any(position is not None for position in positions)):
            mine = [_label(rows[at], header, column, path) for at in require_all(files, positions, path, "label")]
            every = [_label(row, header, column, path) for row in rows if header or kind_by_name(row.cells[column])]
            return ClassLabels(_indices(mine, mine + every, path, model, classes), is_matched=True)
        if is_certain:
            warnings.append(f"{path} names none of the samples' files, so its labels are taken in their order.")
    if 2 * sum(any(to_number(word) is not None for word in _words(row)) for row in rows) >= len(rows) and not any(
        name in _NAME_HEADERS and to_number(cell) is None for name, cell in zip(header, rows[-1].cells, strict=False)
    ):
        return ClassLabels(warnings=warnings)
    names = [_label(row, header, column, path) for row in rows]
    return ClassLabels(_indices(names, names, path, model, classes), warnings=warnings)


def _words(row: Row) -> list[str]:
    return row.cells[-1].split()[:1] + row.cells[-1].split()[-1:] * (len(row.cells) > 1)


def _table(path: str) -> tuple[list[str], list[Row]]:
    """The header, if there is one, and the rows below it. A name may hold spaces, so they part only two cells."""
    lines = {number: line.strip() for number, line in enumerate(read_lines(path), 1) if line.strip(",;\t\r\n \"'")}
    lines = {number: line for number, line in lines.items() if not line.startswith(("#", "```"))}
    last = lines[max(lines)] if lines else ""
    separator = next((mark for mark in ";\t," if mark in last), None)
    rows = []
    for number, line in lines.items():
        if separator:
            try:
                cells = next(csv.reader([line], delimiter=separator, skipinitialspace=True))
            except csv.Error:  # a line so long holds no name
                return [], []
        else:
            ends = (match.end() for match in re.finditer(r"\S+", line) if kind_by_name(match[0]))
            cells = [line[: (end := next(ends, len(line)))], line[end:]]
        cells = [cell.strip(" \t\"'") for cell in cells]
        rows.append(Row(number, cells[: max(index for index, cell in enumerate(["", *cells]) if cell or not index)]))
    rows = [row for row in rows if row.cells]
    for index, row in enumerate(rows[:5]):  # below any title
        header = [cell.lower() for cell in (row.cells if separator else row.cells[0].split())]
        names_file = any(map(kind_by_name, row.cells))
        if not names_file and len(header) >= len(rows[-1].cells) and {*header} & {*_NAME_HEADERS, *_FILE_HEADERS}:
            return header, rows[index + 1 :]
    return [], rows


def _file_column(header: list[str], rows: list[Row]) -> int | None:
    cells = rows[-1].cells
    by_content = (column for column, cell in enumerate(cells) if kind_by_name(cell))
    by_header = (column for column, name in enumerate(header[: len(cells)]) if name in _FILE_HEADERS)
    return next(by_content, next(by_header, None)) if len(cells) > 1 else None


def _label(row: Row, header: list[str], file_column: int | None, path: str) -> str:
    named = [header.index(name) for name in _NAME_HEADERS if name in header and header.index(name) != file_column]
    rest = [cell for column, cell in enumerate(row.cells) if column != file_column]
    if named:
        rest = row.cells[named[0] : named[0] + 1]
    elif len(rest) > 1 and sorted(to_number(cell) != 0 for cell in rest)[-2:] == [False, True]:
        return str([to_number(cell) == 0 for cell in rest].index(False))  # one-hot
    if len(rest) != 1 or not rest[0]:
        cause = f"line {row.line} has {'several values that could be its label' if len(rest) > 1 else 'no label'}"
        raise FileError(path, cause, "Give each sample one, in a column headed 'label'.")
    return rest[0]


def _indices(names: Sequence[str], every: Sequence[str], source: str, model: Model, classes: int) -> Array:
    """`every` has the names of all samples, also of those that are not in use."""
    numbers = [to_number(name) for name in names]
    if 2 * sum(number is not None for number in numbers) > len(names):
        for name, number in zip(names, numbers, strict=True):
            if number is None or not 0 <= number < 2**31 or number % 1:
                raise FileError(source, f"the label {excerpt(name)} is not a class index", "Count the classes from 0.")
        return np.array(numbers, np.int64)
    keys = list(map(class_key, names))
    folder = source if os.path.isdir(source) else os.path.dirname(source) if os.path.isfile(source) else None
    lists = [each for each in class_lists(model, folder) if len(each) == classes]
    if os.path.basename(source) in _CLASS_LISTS:  # the labels themselves are no list of classes
        lists = [each for each in lists if each != keys]
    order = next((each for each in lists if set(keys) <= set(each)), None)
    if order is None and lists:
        unknown = next(name for name, key in zip(names, keys, strict=True) if key not in lists[0])
        raise FileError(source, f"{excerpt(unknown)} is not among the model's class names", "Spell it as they do.")
    order = order or list(dict.fromkeys(map(class_key, sorted(set(every)))))  # as Keras and torchvision number them
    if len(order) != classes:
        listed = ", ".join(map(excerpt, order[:5])) + ", ..." * (len(order) > 5)
        cause = f"names {len(order)} classes, but the model has {classes}, so their indices cannot be told: {listed}"
        remedy = "Check those names, or put a classes.txt with it that lists all, one a line, in the model's order."
        raise FileError(source, cause, remedy)
    places = {key: index for index, key in reversed(list(enumerate(order)))}
    return np.array([places[key] for key in keys], np.int64)
