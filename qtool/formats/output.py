"""Output files appear whole or not at all, and replace nothing but an earlier output of their own kind."""

from __future__ import annotations

import errno
import os
import re
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from qtool.errors import FileError
from qtool.formats.foreign import HEAD_BYTES, identify

PathLike = str | os.PathLike[str]

# Each is told the absolute path of an unfinished output before it exists, to remove it should this process die.
watchers: list[Callable[[Path], None]] = []

_ANOTHER_PATH = "Choose another output path."
_REMEDIES = {
    errno.ENOENT: "Create its folder first, or choose another output path.",
    errno.ENOSPC: "Free some space, or write to another disk.",
}


_SEARCHED_BYTES = 1 << 16


class Kind(NamedTuple):
    """What an output is, and how an earlier one is told from the user's other files."""

    title: str
    mark: bytes  # a pattern that is found near the start of every such file
    # With these extensions, any content that is not known to be something else counts too, as a damaged file's.
    extensions: tuple[str, ...] = ()
    may_be_data: bool = False  # such a file could also be read as a sample


MODEL = Kind("a model", rb"\A(....(TFL3|CIR0)|LITERTLM|\0{1,4}PK\x03\x04)", (".tflite", ".circle", ".litertlm"))
RANGES = Kind("a ranges file", rb'"schema"\s*:\s*"ranges"|"model_sha256"')
RECIPE = Kind("a recipe that qtool saved", rb'"schema"\s*:\s*"recipe"')
HTML = Kind("a page that qtool wrote", rb"<title>qtool ")
MARKDOWN = Kind("a summary that qtool wrote", rb"## qtool compare", may_be_data=True)
JUNIT = Kind("a JUnit report", rb"<testsuites?\b")
C_ARRAY = Kind("a model as a C array", rb"// Written by qtool convert|(0x[0-9a-fA-F]{2},\s*){64}")
C_HEADER = Kind("a header that qtool wrote", rb"// Written by qtool ")
NUMBERS = Kind("a file of numbers", rb"\A(\x93NUMPY|([-+.,\s\de]|inf|nan)*+\Z)", (".bin",), may_be_data=True)


@contextmanager
def atomic_output(path: PathLike, kind: Kind = MODEL) -> Iterator[Path]:
    """Yields an empty file with the same extension, which takes the place of `path` if the block succeeds."""
    with _temporary_beside(path, kind) as (temporary, target):
        yield temporary
        with suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)


def write_text(path: PathLike, text: str, kind: Kind) -> None:
    with atomic_output(path, kind) as temporary:
        temporary.write_text(text, "utf-8")


def require_writable(path: PathLike, *inputs: PathLike, kind: Kind = MODEL) -> None:
    """Fails now, ahead of long work, if `path` cannot be written, is one of the `inputs`, or holds something else."""
    require_distinct(path, *inputs)
    with _temporary_beside(path, kind):
        pass


def require_distinct(path: PathLike, *inputs: PathLike) -> None:
    if any(is_same_file(path, source) for source in inputs if os.fspath(source)):
        raise FileError(path, "this is an input, and qtool never writes over one", _ANOTHER_PATH)


def is_same_file(first: PathLike, second: PathLike) -> bool:
    """Another output does not exist yet, so only its path can tell."""
    with suppress(OSError):
        return os.path.samefile(first, second)
    return os.path.normcase(os.path.realpath(first)) == os.path.normcase(os.path.realpath(second))


@contextmanager
def _temporary_beside(path: PathLike, kind: Kind) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))  # a link stays a link
    temporary = target.parent / f".qtool-{os.urandom(6).hex()}{Path(path).suffix[:16]}"
    try:
        _require_replaceable(path, kind)
        for watcher in watchers:
            watcher(temporary)
        temporary.touch(exist_ok=False)
        yield temporary, target
    except OSError as error:
        cause = f"it cannot be written ({error.strerror or error})"
        raise FileError(path, cause, _REMEDIES.get(error.errno or 0, _ANOTHER_PATH)) from error
    finally:
        with suppress(OSError):
            temporary.unlink()


def _require_replaceable(path: PathLike, kind: Kind) -> None:
    """A rename would replace a device or a read-only file without complaint."""
    if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)) or not os.fspath(path):
        raise FileError(path, "this names a folder", "Give the name of a file to write.")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(path, "this is a device or a pipe, not a file", _ANOTHER_PATH)
        if not os.access(path, os.W_OK):
            raise FileError(path, "the file is read-only", "Make it writable, or choose another output path.")
        if not _holds(path, kind):
            cause = f"this is not {kind.title}, and qtool never writes over another kind of file"
            raise FileError(path, cause, "Choose another output path, or remove the file.")


def _holds(path: PathLike, kind: Kind) -> bool:
    with open(path, "rb") as file:
        head = file.read(_SEARCHED_BYTES)
    if not head.strip() or re.search(kind.mark, head, re.DOTALL):
        return True
    other = identify(head[:HEAD_BYTES])
    return Path(path).suffix.lower() in kind.extensions and not (other and other.is_certain)
