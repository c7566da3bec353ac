"""The one way of reading a text file that a user saved or typed."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.errors import FileError

StrPath = str | os.PathLike[str]

MAX_CHARACTERS = 1 << 24  # of one line, and of a file that is read whole
_NOT_TEXT = "Check that it is the right file. If it is UTF-16 (Unicode text), save it as UTF-8."


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turns the system's refusal to read into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror or error}", "Check the path.") from error


def read_lines(path: StrPath) -> Iterator[str]:
    """UTF-8, with or without a byte-order mark, and with any line ending. Other bytes stay as in file names."""
    with reading(path), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while line := file.readline(MAX_CHARACTERS):
            if "\0" in line:
                raise FileError(path, "is not UTF-8 text", _NOT_TEXT)
            if len(line) == MAX_CHARACTERS:
                raise FileError(path, f"has a line of over {len(line):,} characters", "Save the values as .npy.")
            yield line


def read_text(path: StrPath) -> str:
    lines, length = [], 0
    for line in read_lines(path):
        lines.append(line)
        if (length := length + len(line)) > MAX_CHARACTERS:
            raise FileError(path, f"is over the limit of {MAX_CHARACTERS:,} characters", "Check the path.")
    return "".join(lines)


def excerpt(text: str) -> str:
    """A user's text, short enough for a message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")
