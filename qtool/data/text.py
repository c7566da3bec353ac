"""The one way of reading a text file that a user saved or typed."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager

from qtool.errors import FileError

StrPath = str | os.PathLike[str]

MAX_CHARACTERS = 1 << 24  # of one line, and of a file that is read whole


@contextmanager
def reading(path: StrPath) -> Iterator[None]:
    """Turns the system's refusal to read into an error that names the file."""
    try:
        yield
    except OSError as error:
        raise FileError(path, f"cannot be read: {error.strerror or error}", "Check the path.") from error


def read_pieces(path: StrPath, longest: int, any_bytes: bool = False) -> Iterator[str]:
    """Lines, with longer ones in pieces. UTF-8, with or without a byte-order mark, and with any line ending.

    With `any_bytes`, bytes that are not UTF-8 stay as they do in file names. That suits numbers and paths.
    """
    unreadable, line = re.compile("\0" if any_bytes else "[\0\udc80-\udcff]"), 1
    with reading(path), open(path, encoding="utf-8-sig", errors="surrogateescape") as file:
        while piece := file.readline(longest):
            if "\0" in piece or (not piece.isascii() and unreadable.search(piece)):
                remedy = (
                    "If it is UTF-16 (Unicode text) or in a Windows code page, save it as UTF-8. Else mend that line."
                )
                raise FileError(path, f"line {line} is not UTF-8 text", remedy)
            line += piece.endswith("\n")
            yield piece


def read_lines(path: StrPath, any_bytes: bool = False) -> Iterator[str]:
    for line in read_pieces(path, MAX_CHARACTERS, any_bytes):
        if len(line) == MAX_CHARACTERS:
            raise FileError(path, f"has a line of over {len(line):,} characters", "Save the values as .npy.")
        yield line


def read_text(path: StrPath) -> str:
    lines, length = [], 0
    for line in read_lines(path, any_bytes=True):
        lines.append(line)
        if (length := length + len(line)) > MAX_CHARACTERS:
            raise FileError(path, f"is over the limit of {MAX_CHARACTERS:,} characters", "Check the path.")
    return "".join(lines)


def excerpt(text: str) -> str:
    """A user's text, short enough for a message."""
    return repr(text if len(text) <= 40 else text[:37] + "...")
