"""Hands contiguous arrays to the kernels of c/table.h, over several threads when they are large."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from qtool import kernels
from qtool.workers import map_in_order

Array = NDArray[Any]
T = TypeVar("T")

# Starting and joining a thread takes about as long as a kernel needs for half this many elements.
ELEMENTS_PER_THREAD = 1 << 20
# A few cores already use all the memory bandwidth.
MOST_THREADS = 8
# As LARGEST_BLOCK in c/call.h.
LARGEST_BLOCK = 64


def run_each(kernel: str, calls: list[tuple[Array, ...]], inner: int = 1, first: int = 0) -> None:
    """Runs the kernel once for each tuple of arrays, on this thread, releasing the GIL at most once."""
    native = kernels.extension()
    assert native, "callers check kernels.enabled()"
    native.run(kernels.active(), kernel, calls, inner, first)


def in_parts(work: Callable[[slice], T], count: int, elements: int) -> list[T]:
    """The results of `work` on consecutive slices of `count` items, which hold `elements` elements in all."""
    worth = min(elements // ELEMENTS_PER_THREAD, count)
    thread_count = min(worth, MOST_THREADS, kernels.thread_count()) if worth > 1 else 1
    if thread_count == 1:
        return [work(slice(0, count))]
    # Threads take the next part when they are free. Parts shrink, so that all finish together.
    least = max(count * ELEMENTS_PER_THREAD // (4 * elements), 1)
    slices, start = [], 0
    while start < count:
        stop = min(start + max((count - start) // (2 * thread_count), least), count)
        slices.append(slice(start, stop))
        start = stop
    return map_in_order(work, slices, thread_count)


def by_row(kernel: str, row_arrays: Sequence[Array], whole_arrays: Sequence[Array] = ()) -> None:
    """Runs a kernel whose `row_arrays` all have one entry a row along axis 0, so that threads can share them out."""

    def work(rows: slice) -> None:
        run_each(kernel, [(*(array[rows] for array in row_arrays), *whole_arrays)])

    if row_arrays[0].size:
        in_parts(work, len(row_arrays[0]), row_arrays[0].size)


def by_element(kernel: str, x: Array, out: Array, parameters: Sequence[Array] = (), inner: int = 1) -> None:
    """Runs an element-wise kernel. Parameters have one entry or one a channel; `inner` neighbours share a channel."""
    x, out = x.reshape(-1), out.reshape(-1)
    channels = max((parameter.size for parameter in parameters), default=1)
    # The first entries come again at the end, so that a block can be loaded from any channel on.
    cycle = np.arange(channels + LARGEST_BLOCK) % max(channels, 1)

    def work(part: slice) -> None:
        run_each(kernel, [(x[part], out[part], *cycled)], inner if channels > 1 else x.size, part.start)

    if x.size:
        cycled = [parameter.take(cycle, mode="clip") for parameter in parameters]
        in_parts(work, x.size, x.size)
