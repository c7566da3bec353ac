"""Spreads work over threads. LiteRT, NumPy and the kernels all release the GIL."""

from __future__ import annotations

import _thread
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")


def share_out(work: Callable[[Iterator[Item]], Outcome], items: Sequence[Item], threads: int) -> list[Outcome]:
    """Calls `work` once on each thread, with an iterator that hands every item to exactly one of them.

    Which thread gets which item varies, so only merge the outcomes in ways that ignore order.
    Of several failures, that of the earliest item is raised, as it would be on one thread.
    """
    queue = iter(enumerate(items))
    lock = _thread.allocate_lock()
    outcomes: list[Outcome] = []
    failures: list[tuple[int, BaseException]] = []

    def worker(finish: Callable[[], None]) -> None:
        position = -1

        def next_items() -> Iterator[Item]:
            nonlocal position
            while not failures:
                with lock:
                    entry = next(queue, None)
                if entry is None:
                    return
                position = entry[0]
                yield entry[1]

        try:
            outcomes.append(work(next_items()))
        except BaseException as error:
            failures.append((position, error))
        finally:
            finish()

    # No pool, since none survives a fork. No Thread.start, which idles for half a millisecond until the thread runs.
    helpers = [_thread.allocate_lock() for _ in range(min(threads, len(items)) - 1)]
    for busy in helpers:
        busy.acquire()
        _thread.start_new_thread(worker, (busy.release,))
    worker(lambda: None)
    for busy in helpers:
        busy.acquire()
    if failures:
        raise min(failures, key=lambda failure: failure[0])[1]
    return outcomes


def map_in_order(function: Callable[[Item], Outcome], items: Sequence[Item], threads: int) -> list[Outcome]:
    shares = share_out(lambda mine: {i: function(items[i]) for i in mine}, range(len(items)), threads)
    outcomes = {index: outcome for share in shares for index, outcome in share.items()}
    return [outcomes[index] for index in range(len(items))]


def side_by_side(streams: Sequence[Iterator[Item]], batch: int, threads: int) -> Iterator[tuple[Item, ...]]:
    """As a strict `zip`, but each stream works `batch` items ahead on a thread of its own."""
    while any(batches := map_in_order(lambda stream: list(itertools.islice(stream, batch)), streams, threads)):
        yield from zip(*batches, strict=True)
        batches.clear()
