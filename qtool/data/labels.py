"""The true class of each sample: from an array, a table or the samples' folders, as an index or a name."""

from __future__ import annotations

import os
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.data.arrays import open_npy, open_npz
from qtool.data.classes import are_indices, class_indices, class_key, class_lists, parse_class_list
from qtool.data.delimited import Row, column_key, counts_rows, find_table, split_rows, to_number
from qtool.data.files import is_clutter
from qtool.data.kinds import file_kind, kind_by_name
from qtool.data.naming import match_files, require_all
from qtool.data.samples import SampleSet
from qtool.data.tables import INDEX_HEADERS, LABEL_HEADERS
from qtool.data.text import excerpt, read_lines, reading
from qtool.errors import FileError, UsageError
from qtool.model import Array, Model

_NAME_HEADERS = (*LABEL_HEADERS, "category", "class_name", "name")
_FILE_HEADERS = ("file", "filename", "file_name", "path", "image", "image_id", "id")
_IN_MEMORY = "<labels>"
_ONE_EACH = "Give one class for each sample, in the order of the samples, in a column headed 'label'."


class _Entries(NamedTuple):
    """The samples, or the entries of a fixed batch, through all the sets."""

    files: list[str]  # of all, also of those that --samples leaves out; empty unless each has its own
    used: list[int]
    total: int
    is_open_ended: bool


def read_labels(labels: Any, sets: Sequence[SampleSet], model: Model, classes: int, batch: int = 1) -> Array:
    """The class index of each sample in use, or of each entry of the model's fixed `batch`."""
    entries = _entries(sets, batch)
    source = os.fspath(labels) if isinstance(labels, str | os.PathLike) else _IN_MEMORY
    if source == _IN_MEMORY:
        try:
            every = _from_array(np.asarray(labels), entries.total, source)
            return _indices(_by_position(every, entries, source), every, source, sets, model, classes)
        except FileError as error:
            raise UsageError(f"labels must be {entries.total} class indices from 0, or names. {error}") from None
    if os.path.isdir(source):
        return _indices(*_from_folders(source, entries), source, sets, model, classes)
    is_text = file_kind(source) == "text"
    every = list(read_lines(source)) if is_text else _from_array(_stored(source), entries.total, source)
    if entries.files and len(listed := parse_class_list(every, source, classes)) == len(set(listed)) == classes:
        folders = [class_key(os.path.basename(os.path.dirname(os.path.abspath(file)))) for file in entries.files]
        if set(folders) <= set(listed):  # the labels are the list of classes, and the folders say who is which
            return np.array([listed.index(folders[entry]) for entry in entries.used], np.int64)
    names, every = _from_table(every, entries, source) if is_text else (_by_position(every, entries, source), every)
    return _indices(names, every, source, sets, model, classes)


def _entries(sets: Sequence[SampleSet], batch: int) -> _Entries:
    files, used, count = [], [], 0
    for samples in sets:
        each = batch * len(samples) // len(samples.rows)  # above 1 where a row of the data is a whole batch
        files += samples.files(every=True) if each == 1 else [""]
        used += [count + row * each + offset for row in samples.rows for offset in range(each)]
        count += samples.row_count * each
    return _Entries(files if all(files) else [], used, count, sets[-1].is_open_ended)


def _indices(
    names: list[str], every: list[str], source: str, sets: Sequence[SampleSet], model: Model, classes: int
) -> Array:
    is_numbered = are_indices(every)
    if not is_numbered or os.path.isdir(source):
        lists = class_lists(model, source, (path for samples in sets for path in samples.paths), classes)
        # Folders such as 5, 10 and 20 are names if a list has them.
        if not is_numbered or any({*every} <= {*listed} for listed in lists.values()):
            indices = class_indices(dict.fromkeys(every), lists, source, classes)
            return np.array([indices[name] for name in names], np.int64)
    numbers = list(map(to_number, names))
    for name, number in zip(names, numbers, strict=True):
        if number is None or not 0 <= number < 2**31 or number % 1:
            raise FileError(source, f"the label {excerpt(name)} is not a class index", "Count the classes from 0.")
    return np.array(numbers, np.int64)


def _by_position(every: list[str], entries: _Entries, source: str) -> list[str]:
    if len(every) < entries.total or (len(every) > entries.total and not entries.is_open_ended):
        first = f", the first being {excerpt(every[0])}" if every else ""
        heading = "If that is a heading, change it to 'label'. " * (len(every) == entries.total + 1)
        raise FileError(source, f"holds {len(every)} labels for {entries.total} samples{first}", heading + _ONE_EACH)
    return [every[entry] for entry in entries.used]


def _stored(path: str) -> Array:
    """An archive may hold the samples too, beside one array that is named as labels are."""
    if (kind := file_kind(path)) not in ("npy", "npz"):
        raise FileError(path, f"holds {kind} data, not labels", "Give a .npy file, or text.")
    arrays = open_npz(path) if kind == "npz" else {"y": open_npy(path)}
    named = [array for name, array in arrays.items() if name.lower() in LABEL_HEADERS or len(arrays) == 1]
    if len(named) != 1:
        raise FileError(path, f"holds several arrays: {', '.join(arrays)}", "Name just one of them 'labels'.")
    return named[0].view()


def _from_array(values: Array, count: int, source: str) -> list[str]:
    is_one_hot = values.ndim > 1 and values.size != count and values.dtype.kind in "biuf"
    if is_one_hot and np.isin(values, (0, 1)).all() and (values.sum(-1) == 1).all():
        values = values.argmax(-1)
    if values.size != count and values.squeeze().ndim > 1:
        raise FileError(source, f"holds {values.dtype} values of shape {list(values.shape)}, not labels", _ONE_EACH)
    return [os.fsdecode(value) if isinstance(value, bytes) else str(value) for value in values.ravel().tolist()]


def _from_folders(folder: str, entries: _Entries) -> tuple[list[str], list[str]]:
    remedy = "Keep the samples in one subfolder for each class, and give the same folder as the data and as --labels."
    files = [entries.files[entry] for entry in entries.used] if entries.files else []
    paths = [os.path.relpath(os.path.realpath(os.path.dirname(file)), os.path.realpath(folder)) for file in files]
    names = [path.split(os.sep)[0] for path in paths]
    if not files or {os.curdir, os.pardir} & set(names):
        stray = next((f for f, name in zip(files, names, strict=True) if name in (os.curdir, os.pardir)), "the data")
        raise FileError(folder, f"has no class folder that holds {stray}", f"{remedy} For boxes or masks, add --task.")
    with reading(folder):
        return names, [each.name for each in os.scandir(folder) if each.is_dir() and not is_clutter(each.name)]


def _from_table(lines: list[str], entries: _Entries, path: str) -> tuple[list[str], list[str]]:
    """The labels of the samples in use, and all labels."""
    header, found = find_table(map(_regrouped, split_rows(lines, path)), _is_heading)
    rows = list(found)
    if len(rows) == 1 and entries.total > 1 and len(header) < 2:  # all on one line
        rows = [rows[0]._replace(cells=[cell]) for cell in rows[0].cells if cell]
    key = _key_column(header, rows) if rows else None
    if key is not None and kind_by_name(rows[-1].cells[key]):  # any lines above the first file's are a title
        rows = rows[next(at for at, row in enumerate(rows) if any(map(kind_by_name, row.cells))) :]
    every = [_label(row, header, key, path) for row in rows]
    if key is None:
        if not header and len(every) == entries.total + 1 and not entries.is_open_ended and _is_title(every):
            every = every[1:]
        return _by_position(every, entries, path), every
    ids = ["".join(row.cells[key : key + 1]) for row in rows]
    positions = match_files(entries.files, ids, path)
    if entries.files and (not counts_rows(ids) or any(position is not None for position in positions)):
        files, mine = [entries.files[entry] for entry in entries.used], [positions[entry] for entry in entries.used]
        return [every[at] for at in require_all(files, mine, path, "label")], every
    if rows[-1].width == 2 and not counts_rows(ids) and counts_rows(sorted(ids, key=lambda each: (len(each), each))):
        cause = "its ids number the samples, but in another order than its lines"
        raise FileError(path, cause, "Sort it by id or, if the lines are in the samples' order, remove the ids.")
    return _by_position(every, entries, path), every


def _is_title(labels: list[str]) -> bool:
    """A first word that never recurs, while the others do."""
    return to_number(labels[0]) is None and labels[0] not in labels[1:] and 2 * len(set(labels[1:])) < len(labels)


def _is_heading(key: str) -> bool:
    return key in _NAME_HEADERS or key in _FILE_HEADERS


def _regrouped(row: Row) -> Row:
    """A name may hold spaces, so they part only a file's name or a last number from the rest."""
    words = row.cells
    if row.separator != " " or all(to_number(word) is not None or _is_heading(column_key(word)) for word in words):
        return row
    ends = (at + 1 for at, word in enumerate(words) if kind_by_name(word))
    end = next(ends, len(words) - (to_number(words[-1]) is not None))
    return row._replace(cells=[" ".join(part) for part in (words[:end], words[end:]) if part])


def _key_column(header: list[str], rows: list[Row]) -> int | None:
    """The column that says which sample a row is about."""
    last = rows[-1]
    by_content = [column for column, cell in enumerate(last.cells) if kind_by_name(cell)]
    by_header = [column for column, name in enumerate(header[: last.width]) if name in _FILE_HEADERS]
    if last.width - last.indent < 2 or by_content or by_header:
        return next(iter(by_content + by_header), None) if len(last.cells) > 1 else None
    is_pair = last.width - last.indent == 2 and not all(_one_hot(row.cells[row.indent : row.width]) for row in rows)
    is_taken = len(header) > last.indent and header[last.indent] in (*LABEL_HEADERS, *INDEX_HEADERS, "x")
    return last.indent if is_pair and not is_taken else None


def _label(row: Row, header: list[str], key: int | None, path: str) -> str:
    named = [header.index(name) for name in _NAME_HEADERS if name in header and header.index(name) != key]
    if header and row.width > len(header):
        cause = f"line {row.line} has {row.width} values, but the header names {len(header)}"
        raise FileError(path, cause, "Put quotes around a name that holds the separator.")
    spare = {key, *(column for column, name in enumerate(header) if name in INDEX_HEADERS)}
    rest = [cell for column, cell in enumerate(row.cells) if cell and column not in spare]
    rest = row.cells[named[0] : named[0] + 1] if named else _one_hot(rest) or rest
    if len(rest) != 1 or not rest[0]:
        cause = f"line {row.line} has {'several values that could be its label' if len(rest) > 1 else 'no label'}"
        raise FileError(path, cause, "Give each sample one, in a column headed 'label'.")
    return rest[0]


def _one_hot(cells: list[str]) -> list[str]:
    """The index as the only cell, or no cell if the row is not one-hot."""
    numbers = list(map(to_number, cells))
    is_one_hot = numbers.count(1) == 1 and numbers.count(0) == len(numbers) - 1 > 0
    return [str(numbers.index(1))] if is_one_hot else []
