"""The bytes of a constant: in memory, in a mapped file, or computed while they are written."""

from __future__ import annotations

import mmap
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator
from functools import cached_property
from typing import Any
from weakref import WeakValueDictionary

import numpy as np
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

# Small enough to stay in the CPU's cache between two passes, large enough to hide the cost of a call.
PIECE_BYTES = 1 << 21

_edited: WeakValueDictionary[Hashable, Buffer] = WeakValueDictionary()


def as_bytes(array: NDArray[Any]) -> Bytes:
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


class Buffer(ABC):
    """Immutable bytes. Tensors that hold the same object share one buffer in the file."""

    nbytes: int

    @cached_property
    def _history(self) -> tuple[Hashable, ...]:
        """A token for the buffer that it was made from, then each edit since."""
        return (object(),)

    def edited(self, edit: Hashable, make: Callable[[], Buffer]) -> Buffer:
        """The result of `make`, which `edit` must describe in full.

        The same edits of the same buffer give the same object, so what was stored once still is.
        """
        history = (*self._history, edit)
        if (buffer := _edited.get(history)) is None:
            buffer = _edited[history] = make()
            buffer._history = history
        return buffer

    @abstractmethod
    def read(self) -> Bytes:
        """All of the bytes; a view where possible."""

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[Bytes]:
        """The bytes in order, `size` at a time, without keeping them all in memory."""
        whole = self.read()
        for start in range(0, self.nbytes, size):
            yield whole[start : start + size]


class ArrayBuffer(Buffer):
    def __init__(self, array: NDArray[Any]) -> None:
        self._bytes = as_bytes(array)
        self.nbytes = self._bytes.size

    def read(self) -> Bytes:
        return self._bytes


class MappedBuffer(Buffer):
    def __init__(self, mapping: mmap.mmap, offset: int, nbytes: int) -> None:
        self._mapping, self._offset, self.nbytes = mapping, offset, nbytes

    def read(self) -> Bytes:
        return np.frombuffer(self._mapping, np.uint8, self.nbytes, self._offset)

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[Bytes]:
        start = self._offset
        for piece in super().pieces(size):
            try:
                yield piece
            finally:  # a reader may want only a glimpse
                self._release(start, start + piece.size)
            start += piece.size

    def _release(self, start: int, end: int) -> None:
        """Drops read pages from this process, so that resident memory stays flat. They come back if touched."""
        if hasattr(mmap, "MADV_DONTNEED") and end - start >= 16 * mmap.PAGESIZE:
            start -= start % mmap.PAGESIZE
            self._mapping.madvise(mmap.MADV_DONTNEED, start, end - start)


class LazyBuffer(Buffer):
    """Bytes that `produce` yields as arrays of any type and length, anew on each call.

    If it `may_keep` them, it does so from the second call on. A search writes the same codes into each of its drafts.
    """

    def __init__(self, nbytes: int, produce: Callable[[], Iterator[NDArray[Any]]], may_keep: bool = False) -> None:
        self.nbytes, self._produce, self._may_keep, self._was_read = nbytes, produce, may_keep, False

    def _parts(self) -> Iterator[Bytes]:
        if self._may_keep and self._was_read:
            self._produce, self._may_keep = list(self._produce()).__iter__, False
        self._was_read = True
        return map(as_bytes, self._produce())

    def read(self) -> Bytes:
        return np.concatenate([np.empty(0, np.uint8), *self._parts()])

    def pieces(self, size: int = PIECE_BYTES) -> Iterator[Bytes]:
        rest: Bytes = np.empty(0, np.uint8)
        for part in self._parts():
            rest = np.concatenate([rest, part]) if rest.size else part
            while rest.size >= size:
                yield rest[:size]
                rest = rest[size:]
        if rest.size:
            yield rest
