"""Spreads work over threads. LiteRT, NumPy and the kernels all release the GIL for long work."""

from __future__ import annotations

import _thread
import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_SECONDS_WORTH_A_THREAD = 0.002


def share_out(work: Callable[[Iterator[Item]], Outcome], items: Sequence[Item], threads: int) -> list[Outcome]:
    """Calls `work` on up to so many threads, with an iterator that hands every item to exactly one of them.

    Each thread starts the next as it takes its first item, unless none is left. So what `work` sets up before that,
    such as a session, is paid for only while more threads can still help.

    Which thread gets which item varies, so only merge the outcomes in ways that ignore order.
    Of several failures, that of the earliest item is raised, as it would be on one thread.
    """
    crew = _Crew(work, items, threads)
    crew.serve(lambda: None)
    for busy in crew.helpers:  # the list grows only while a thread on it is busy
        busy.acquire()
    if crew.failures:
        raise min(crew.failures, key=lambda failure: failure[0])[1]
    return crew.outcomes


class _Crew(Generic[Item, Outcome]):
    def __init__(self, work: Callable[[Iterator[Item]], Outcome], items: Sequence[Item], threads: int) -> None:
        self._work, self._items, self._threads = work, items, threads
        self._positions, self._lock = itertools.count(), _thread.allocate_lock()
        self.helpers: list[_thread.LockType] = []  # each is held until its thread ends
        self.outcomes: list[Outcome] = []
        self.failures: list[tuple[int, BaseException]] = []

    def serve(self, finish: Callable[[], None]) -> None:
        position = -1

        def next_items() -> Iterator[Item]:
            nonlocal position
            while not self.failures:
                with self._lock:
                    is_first, position = position < 0, next(self._positions)
                    if position >= len(self._items):
                        return
                    if is_first and position + 1 < len(self._items) and len(self.helpers) + 1 < self._threads:
                        self._start_helper()
                yield self._items[position]

        try:
            self.outcomes.append(self._work(next_items()))
        except BaseException as error:
            self.failures.append((position, error))
        finally:
            finish()

    def _start_helper(self) -> None:
        # No pool, since none survives a fork. No Thread.start, which idles for half a millisecond until it runs.
        busy = _thread.allocate_lock()
        busy.acquire()
        _thread.start_new_thread(self.serve, (busy.release,))
        self.helpers.append(busy)


def map_in_order(function: Callable[[Item], Outcome], items: Sequence[Item], threads: int) -> list[Outcome]:
    shares = share_out(lambda mine: {i: function(items[i]) for i in mine}, range(len(items)), threads)
    outcomes = {index: outcome for share in shares for index, outcome in share.items()}
    return [outcomes[index] for index in range(len(items))]


def side_by_side(streams: Sequence[Iterator[Item]], threads: int) -> Iterator[tuple[Item, ...]]:
    """As a strict `zip`, but while items are slow to come, each stream makes its next on a thread of its own."""
    seconds = 0.0
    while True:
        start, worth = time.perf_counter(), threads if seconds > _SECONDS_WORTH_A_THREAD else 1
        step = map_in_order(lambda stream: list(itertools.islice(stream, 1)), streams, worth)
        seconds = time.perf_counter() - start
        if not any(step):
            return
        yield from zip(*step, strict=True)
