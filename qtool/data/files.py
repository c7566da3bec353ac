"""Samples that come one to a file, from a folder or a list; and raw bytes."""

from __future__ import annotations

import itertools
import math
import os
import re
from collections.abc import Iterator
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qtool.data.arrays import open_array, open_npz
from qtool.data.classes import CLASS_LIST
from qtool.data.delimited import split_rows, to_number
from qtool.data.kinds import file_kind, kind_by_name
from qtool.data.mapping import map_file
from qtool.data.options import DataOptions
from qtool.data.ports import Entry, Port, Shape
from qtool.data.sound import SoundReader
from qtool.data.sources import Row, Source, by_name, by_position, numbered
from qtool.data.text import excerpt, read_lines, reading
from qtool.errors import FileError
from qtool.model import Array

if TYPE_CHECKING:
    from qtool.data.images import ImageReader

MAX_FILES = 1_000_000
_CLUTTER = ("thumbs.db", "ehthumbs.db", "desktop.ini", "__macosx", "__pycache__", "@eadir", "icon\r")
_LINES_TO_TELL_A_LIST = 20


class ListLine(NamedTuple):
    number: int
    text: str
    cells: list[str]
    files: list[str]  # none unless all that it names exist


def open_folder(entry: Entry, folder: str, options: DataOptions) -> Source:
    """Subfolders count too, as where each class has its own."""
    paths = [path for path in files_under(folder) if not CLASS_LIST.fullmatch(os.path.basename(path))]
    samples, others = [p for p in paths if kind_by_name(p)], [p for p in paths if not kind_by_name(p)]
    if not samples:
        found = f" (it has {os.path.basename(others[0])})" if others else ""
        raise FileError(folder, f"holds no .npy, .npz, .bin, .wav or image files{found}", "Give a folder of samples.")
    examples = {kind_by_name(path): os.path.relpath(path, folder) for path in reversed(samples)}
    if len(examples) > 1 and examples.keys() != {"npy", "npz"}:
        cause = f"mixes kinds of file, such as {' and '.join(sorted(examples.values()))}"
        raise FileError(folder, cause, "Keep only the samples in it, or give a list of files.")
    source = open_files(entry, [[path] for path in samples], folder, options)
    if others:
        note = f"{folder}: skipped {len(others)} of {len(paths)} files that are not samples, such as {others[0]}."
        return source._replace(warnings=[*source.warnings, note])
    return source


def files_under(folder: str) -> list[str]:
    paths = list(itertools.islice(_walk(folder, {os.path.realpath(folder)}), MAX_FILES + 1))
    if len(paths) > MAX_FILES:
        raise FileError(folder, f"holds over {MAX_FILES:,} files", "Give a smaller folder, or a list of files.")
    return paths


def is_clutter(name: str) -> bool:
    return name.startswith(".") or name.lower() in _CLUTTER


def _walk(folder: str, visited: set[str]) -> Iterator[str]:
    with reading(folder):
        names = sorted(os.listdir(folder), key=_natural)
    for name in names:
        path = os.path.join(folder, name)
        if is_clutter(name):
            continue
        if not os.path.isdir(path):
            yield path
        elif (real := os.path.realpath(path)) not in visited:  # links can form a loop
            visited.add(real)
            yield from _walk(path, visited)


def _natural(name: str) -> tuple[list[str | int], str]:
    """2.npy comes before 10.npy, whatever the letter case."""
    return [int(part) if odd % 2 else part for odd, part in enumerate(re.split(r"(\d+)", name.casefold()))], name


def is_list(path: str) -> bool:
    """Whether a text file names files, rather than holding numbers. A title may mention a file too."""
    rows = (row for row in split_rows(read_lines(path, any_bytes=True), path) if not row.is_comment)
    names = [_names_samples(" ".join(row.cells).split()) for row in itertools.islice(rows, _LINES_TO_TELL_A_LIST)]
    return 2 * sum(names) >= len(names) > 0


def _names_samples(fields: list[str]) -> bool:
    """A clip's name beside several numbers heads the features that were computed from it."""
    kinds = set(filter(None, map(kind_by_name, fields)))
    return bool(kinds) and (kinds != {"sound"} or sum(to_number(field) is not None for field in fields) < 2)


def read_list(path: str) -> list[list[str]]:
    """Each line names a sample's file, or one file for each input. A label beside them is ignored."""
    groups: list[list[str]] = []
    for line in list_lines(path):
        if line.files:
            groups.append(line.files)
        elif groups or any(map(kind_by_name, line.cells)):
            cause = (
                f"line {line.number}: {excerpt(line.text)} names no .npy, .npz, .bin, .wav or image file that exists"
            )
            raise FileError(path, cause, "Give paths that are absolute, or relative to the list's folder.")
    return groups


def list_lines(path: str) -> Iterator[ListLine]:
    for row in split_rows(lines := list(read_lines(path, any_bytes=True)), path):
        if not row.is_comment:
            text = lines[row.line - 1].strip()
            yield ListLine(row.line, text, row.cells, _listed_files(text, row.cells, os.path.dirname(path)))


def _listed_files(line: str, cells: list[str], folder: str) -> list[str]:
    """A path may hold a separator without quotes, so the first way of cutting the line that finds its files wins."""
    for fields in ([line], cells, line.rsplit(maxsplit=1), line.split()):
        found = [_locate(field, folder) for field in fields if kind_by_name(field)]
        if found and all(found):
            return found
    return []


def _locate(name: str, folder: str) -> str:
    spellings = (os.path.expanduser(name), name.replace("\\", "/"))
    return next(filter(os.path.isfile, (os.path.join(base, s) for base in (folder, "") for s in spellings)), "")


def open_files(entry: Entry, groups: list[list[str]], label: str, options: DataOptions) -> Source:
    """Each group is the file of one sample, or its files in the order of the inputs."""

    @cache
    def image_reader(port: Port) -> ImageReader:
        from qtool.data.images import ImageReader

        return ImageReader(entry, port, options)

    @cache
    def sound_reader(port: Port) -> SoundReader:
        clips = [by_position(entry, group, label)[port] for group in groups]
        return SoundReader(entry, port, options, [clip for clip in clips if file_kind(clip) == "sound"])

    def read_one(port: Port, path: str) -> Array:
        kind = file_kind(path)
        if kind == "image":
            return image_reader(port).read(path)
        if kind == "sound":
            return sound_reader(port).read(path)
        if kind == "raw":
            return _only_row(open_raw(entry.only(port), path))[port]
        return open_array(path).view()

    def read(index: int) -> Row:
        path, *more = groups[index]
        if not more and kind_by_name(path) == "npz":
            return {port: array.view() for port, array in by_name(entry, open_npz(path), path).items()}
        if not more and file_kind(path) == "raw":
            return _only_row(open_raw(entry, path))
        return {port: read_one(port, each) for port, each in by_position(entry, groups[index], path).items()}

    source = Source(label, len(groups), read, lambda index: groups[index][0], has_files=True)
    if not groups or not entry.ports_for(len(groups[0])):
        return source
    read(0)  # so that a file's own fault is the one reported
    for port, path in reversed(by_position(entry, groups[0], label).items()):
        if file_kind(path) == "image":
            source = source._replace(frame=image_reader(port).frame)
        elif file_kind(path) == "sound":
            source = source._replace(warnings=sound_reader(port).warnings)
    return source


def _only_row(source: Source) -> Row:
    if source.rows > 1:
        cause = f"has {source.rows} times the bytes of one sample"
        raise FileError(source.label, cause, "Check the type of its values, and keep one sample in each file.")
    return source.read(0)


def open_raw(entry: Entry, path: str) -> Source:
    """Samples back to back, each with its inputs back to back, little-endian and in the inputs' stored types."""
    mapping = map_file(path)
    found = entry.layout(len(mapping), _item_bytes) or _repeated_layout(entry, len(mapping))
    if not found:
        cause = f"has {len(mapping):,} bytes, but the model takes {entry.describe_size('bytes', _item_bytes)}"
        types = ", ".join(port.tensor.dtype for port in entry.needed)
        raise FileError(path, cause, f"Write the values as {types}, with no header.")
    starts = [0, *itertools.accumulate(math.prod(shape) * _item_bytes(port) for port, shape in found.items())]

    def read(index: int) -> Row:
        return {
            port: mapping.take(mapping.view(index * starts[-1] + start, shape, np.dtype(port.tensor.dtype)))
            for (port, shape), start in zip(found.items(), starts, strict=False)
        }

    return Source(path, len(mapping) // starts[-1], read, numbered(path))


def _repeated_layout(entry: Entry, size: int) -> dict[Port, Shape] | None:
    step = sum(math.prod(port.single) * _item_bytes(port) for port in entry.fed or entry.ports)
    return entry.layout(step, _item_bytes) if step > 0 and size % step == 0 else None


def _item_bytes(port: Port) -> int:
    return np.dtype(port.tensor.dtype).itemsize
