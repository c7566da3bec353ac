"""Output files appear whole or not at all, and an earlier one stays until then."""

from __future__ import annotations

import errno
import os
import stat
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from qtool.errors import FileError

PathLike = str | os.PathLike[str]

# Each is told the absolute path of an unfinished output before it exists, to remove it should this process die.
watchers: list[Callable[[Path], None]] = []

_ANOTHER_PATH = "Choose another output path."
_REMEDIES = {
    errno.ENOENT: "Create its folder first, or choose another output path.",
    errno.ENOSPC: "Free some space, or write to another disk.",
}


@contextmanager
def atomic_output(path: PathLike) -> Iterator[Path]:
    """Yields an empty file with the same extension, which takes the place of `path` if the block succeeds."""
    with _temporary_beside(path) as (temporary, target):
        yield temporary
        with suppress(FileNotFoundError):
            temporary.chmod(stat.S_IMODE(target.stat().st_mode))
        temporary.replace(target)


def require_writable(path: PathLike, *inputs: PathLike) -> None:
    """Fails now, ahead of long work, if `path` cannot be written or is one of the `inputs`."""
    require_distinct(path, *inputs)
    with _temporary_beside(path):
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
def _temporary_beside(path: PathLike) -> Iterator[tuple[Path, Path]]:
    target = Path(os.path.realpath(path))  # a link stays a link
    temporary = target.parent / f".qtool-{os.urandom(6).hex()}{Path(path).suffix[:16]}"
    try:
        _require_replaceable(path)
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


def _require_replaceable(path: PathLike) -> None:
    """A rename would replace a device or a read-only file without complaint."""
    if os.path.isdir(path) or os.fspath(path).endswith(("/", os.sep)) or not os.fspath(path):
        raise FileError(path, "this names a folder", "Give the name of a file to write.")
    with suppress(FileNotFoundError):
        if not stat.S_ISREG(os.stat(path).st_mode):
            raise FileError(path, "this is a device or a pipe, not a file", _ANOTHER_PATH)
        if not os.access(path, os.W_OK):
            raise FileError(path, "the file is read-only", "Make it writable, or choose another output path.")
