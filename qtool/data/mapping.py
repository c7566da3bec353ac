"""Files mapped into memory, and scratch files for what cannot be mapped as it comes."""

from __future__ import annotations

import math
import mmap
import os
import tempfile
import threading
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress

import numpy as np

from qtool.data.text import StrPath, reading
from qtool.errors import FileError
from qtool.model import Array

_CACHED_BYTES = 1 << 29  # 400 photos of 640 x 640, or 3,500 of 224 x 224
_RESIDENT_BYTES = 1 << 23
_LEAST_MAPPED_BYTES = 1 << 16  # the system maps about this much around any byte that is touched


class Mapping:
    """A read-only file whose pages are dropped from this process after use, so that resident memory stays flat."""

    def __init__(self, descriptor: int) -> None:
        self._map = mmap.mmap(descriptor, 0, access=mmap.ACCESS_READ)
        self._touched = 0

    def __len__(self) -> int:
        return len(self._map)

    def view(self, offset: int, shape: tuple[int, ...], dtype: np.dtype[np.generic], fortran: bool = False) -> Array:
        return np.ndarray(shape, dtype, self._map, offset, order="F" if fortran else "C")

    def take(self, part: Array) -> Array:
        """A copy of part of a view, aligned and in C order."""
        copy = np.array(part, order="C")
        self._touched += max(copy.nbytes, _LEAST_MAPPED_BYTES)
        if self._touched > _RESIDENT_BYTES and hasattr(mmap, "MADV_DONTNEED"):
            self._touched = 0
            self._map.madvise(mmap.MADV_DONTNEED)
        return copy


def map_file(path: StrPath) -> Mapping:
    with reading(path), open(path, "rb") as file:
        if not file.read(1):
            raise FileError(path, "is empty", "Save or download it again.")
        return Mapping(file.fileno())


def spill(pieces: Iterable[bytes]) -> Mapping:
    """Maps the pieces, by way of a scratch file that has no name and so cannot be left behind."""
    with _scratch_errors():
        file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
    with file:
        # Errors of the pieces' own making pass through unchanged.
        for piece in pieces:
            rest = memoryview(piece)
            while rest:
                with _scratch_errors():
                    rest = rest[file.write(rest) :]
        with _scratch_errors():
            file.write(b"\0")  # an empty file cannot be mapped
            return Mapping(file.fileno())


class ArrayCache:
    """Keeps arrays that are slow to make in a scratch file, for as long as there is room."""

    def __init__(self) -> None:
        with _scratch_errors():
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._places: dict[str, tuple[int, tuple[int, ...], np.dtype[np.generic]]] = {}

    def get(self, key: str, make: Callable[[], Array]) -> Array:
        with self._lock:
            if key in self._places:
                offset, shape, dtype = self._places[key]
                self._file.seek(offset)
                return np.frombuffer(self._file.read(math.prod(shape) * dtype.itemsize), dtype).reshape(shape)
        array = make()
        with self._lock, suppress(OSError):  # a full disk only costs time
            offset = self._file.seek(0, os.SEEK_END)
            if offset + array.nbytes <= _CACHED_BYTES and self._file.write(array.tobytes()) == array.nbytes:
                self._places[key] = offset, array.shape, array.dtype
        return array


@contextmanager
def _scratch_errors() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        remedy = "Free some space there, or set TMPDIR to another folder."
        raise FileError(
            tempfile.tempdir or "TMPDIR", f"cannot hold a scratch file: {error.strerror}", remedy
        ) from error
