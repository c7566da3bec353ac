"""NumPy's .npy and .npz files, mapped instead of loaded, and never unpickled."""

from __future__ import annotations

import math
import os
import struct
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import IO, TYPE_CHECKING

import numpy as np
from numpy.lib import format as npy

from qtool.data.kinds import file_kind
from qtool.data.mapping import Mapping, map_file, spill
from qtool.data.numbers import parse_numbers
from qtool.data.text import StrPath, read_text, reading
from qtool.errors import FileError, UsageError
from qtool.model import Array
from qtool.model.buffers import PIECE_BYTES

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

MAX_ARRAYS = 10_000
MAX_EXPANDED_BYTES = 1 << 36
# Real data shrinks about tenfold at most. Only small arrays, such as masks, may shrink more than this.
MAX_EXPANSION, SMALL_BYTES = 200, 1 << 30

_SAVE_AGAIN = "Save or download it again."


class StoredArray:
    """An array in a file. Its shape and type are known at once; its values are mapped on first use."""

    def __init__(self, path: StrPath, header: IO[bytes], size: int, locate: Callable[[], tuple[Mapping, int]]) -> None:
        """`header` is the start of `size` bytes in .npy format, and `locate` gives a mapping and their offset in it."""
        self.shape, self._fortran, self.dtype = _read_header(path, header)
        self._path, self._locate, self._start = path, locate, header.tell()
        self._end = self._start + math.prod(self.shape) * self.dtype.itemsize
        if self._end > size:
            cause = f"is cut off: shape {list(self.shape)} needs {self._end:,} bytes, and it has {size:,}"
            raise FileError(path, cause, _SAVE_AGAIN)

    @cached_property
    def _mapped(self) -> tuple[Mapping, Array]:
        mapping, offset = self._locate()
        with _damage(self._path):
            return mapping, mapping.view(offset + self._start, self.shape, self.dtype, self._fortran)

    def view(self) -> Array:
        return self._mapped[1]

    def __getitem__(self, index: int) -> Array:
        mapping, view = self._mapped
        return mapping.take(view[index, ...])

    def pieces(self) -> Iterator[Array]:
        """All values in the file's order, in flat memory."""
        mapping, view = self._mapped
        flat, step = view.reshape(-1, order="A"), PIECE_BYTES // self.dtype.itemsize
        for start in range(0, flat.size, step):
            yield mapping.take(flat[start : start + step])


def require_numeric(dtype: np.dtype[np.generic], source: StrPath) -> None:
    if dtype.hasobject:
        remedy = "Use arrays of numbers. Samples that differ in shape go in a folder, one to a file."
        raise FileError(source, "holds Python objects, which qtool never unpickles", remedy)
    if dtype.kind not in "biufc":
        raise FileError(source, f"holds values of type {dtype}, which are not numbers", "Use arrays of numbers.")


def _read_header(path: StrPath, file: IO[bytes]) -> tuple[tuple[int, ...], bool, np.dtype[np.generic]]:
    with _damage(path):
        read = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
        shape, fortran, dtype = read(file)
        if min(shape, default=0) < 0:
            raise ValueError(f"its shape is {list(shape)}")
    if dtype.kind not in "US":  # labels may be names
        require_numeric(dtype, path)
    return shape, fortran, dtype


@contextmanager
def _damage(path: StrPath) -> Iterator[None]:
    """The parsers of headers and archives raise a dozen kinds of error on damaged bytes."""
    try:
        yield
    except (FileError, MemoryError):
        raise
    except Exception as error:
        raise FileError(path, f"is damaged or cut off ({str(error)[:100] or 'it ends early'})", _SAVE_AGAIN) from error


def open_npy(path: StrPath) -> StoredArray:
    mapping = map_file(path)
    with reading(path), open(path, "rb") as file:
        return StoredArray(path, file, len(mapping), lambda: (mapping, 0))


def open_npz(path: StrPath) -> dict[str, StoredArray]:
    from zipfile import ZipFile

    mapping = map_file(path)
    with _damage(path), ZipFile(path) as archive:
        members = [m for m in archive.infolist() if m.filename.endswith(".npy") and "__MACOSX/" not in m.filename]
        if not members:
            remedy = "Unpack it and give the folder, or save arrays with numpy.savez."
            raise FileError(path, "is a ZIP archive with no NumPy arrays in it", remedy)
        _require_modest(path, members, len(mapping))
        return {member.filename[:-4]: _open_member(path, archive, member, mapping) for member in members}


def _require_modest(path: StrPath, members: list[ZipInfo], size: int) -> None:
    if len(members) > MAX_ARRAYS:
        raise FileError(path, f"holds over {MAX_ARRAYS:,} arrays", "Stack the samples, one array for each input.")
    expanded = sum(member.file_size for member in members if member.compress_type)
    if expanded > min(MAX_EXPANDED_BYTES, max(SMALL_BYTES, MAX_EXPANSION * size)):
        cause = f"would expand from {size:,} to {expanded:,} bytes, which is over the limit"
        raise FileError(path, cause, "Save it without compression, with numpy.savez.")


def _open_member(path: StrPath, archive: ZipFile, member: ZipInfo, mapping: Mapping) -> StoredArray:
    if member.compress_type not in (0, zlib.DEFLATED):
        raise FileError(path, "is compressed by a method that NumPy does not write", "Save it with numpy.savez.")
    with archive.open(member) as file:
        if member.compress_type:
            return StoredArray(path, file, member.file_size, lambda: (spill(_expand(path, member)), 0))
        # The data follows a header of 30 bytes, which ends in the lengths of the two fields between them.
        lengths = struct.unpack("<HH", mapping.view(member.header_offset + 26, (4,), np.dtype("u1")).tobytes())
        offset = member.header_offset + 30 + sum(lengths)
        return StoredArray(path, file, member.file_size, lambda: (mapping, offset))


def _expand(path: StrPath, member: ZipInfo) -> Iterator[bytes]:
    from zipfile import ZipFile

    with _damage(path), ZipFile(path) as archive, archive.open(member) as file:
        yield from iter(partial(file.read, PIECE_BYTES), b"")


def open_array(path: StrPath, name: str | None = None) -> StoredArray:
    """The array of a .npy file, or that of a .npz file which has the given name or index, or is its only one."""
    arrays = open_npz(path) if file_kind(path) == "npz" else {"0": open_npy(path)}
    if name is None:
        if len(arrays) > 1:
            raise FileError(path, f"holds several arrays: {', '.join(arrays)}", "Save the one that you mean as .npy.")
        name = "0"
    choices = {str(index): array for index, array in enumerate(arrays.values())} | arrays
    if name not in choices:
        raise UsageError(f"{os.fspath(path)} has no array {name!r}. It has: {', '.join(arrays)}.")
    require_numeric(choices[name].dtype, path)
    return choices[name]


def read_array(path: StrPath, raw_dtype: str | None = None) -> Array:
    """The numbers of a .npy, .npz or text file, not to be written to. A .bin file needs its type in `raw_dtype`."""
    is_pipe = os.path.exists(path) and not (os.path.isfile(path) or os.path.isdir(path))
    kind = "text" if is_pipe else file_kind(path)
    if kind in ("npy", "npz"):
        view = open_array(path).view()
        return np.require(view, view.dtype.newbyteorder("="), ("C", "A"))
    if kind == "text":
        return parse_numbers(read_text(path), path)
    if kind != "raw" or raw_dtype is None:
        cause = "holds raw bytes, whose type is not known" if kind == "raw" else f"is an {kind} file, not an array"
        raise FileError(path, cause, "Give a .npy file, or numbers as text.")
    mapping, dtype = map_file(path), np.dtype(raw_dtype)
    if len(mapping) % dtype.itemsize:
        raise FileError(path, f"has {len(mapping):,} bytes, which is no whole number of {dtype}", "Check its type.")
    return mapping.view(0, (len(mapping) // dtype.itemsize,), dtype)
