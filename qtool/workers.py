"""Spreads work over threads. LiteRT, NumPy and the kernels all release the GIL for long work."""

from __future__ import annotations

import itertools
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

Item = TypeVar("Item")
Outcome = TypeVar("Outcome")

_SECONDS_WORTH_A_THREAD = 0.002
# A quicker item is mostly Python. Two threads then only pass the GIL to and fro, and take longer than one.
_SECONDS_WORTH_SHARING = 0.00025
_PRODUCTS_WORTH_A_THREAD = 2e8  # about 3 ms; below that, two threads were timed slower than one
_FEW_ITEMS = 16  # of so few, none can be spared for timing


def share_out(work: Callable[[Iterator[Item]], Outcome], items: Sequence[Item], threads: int) -> list[Outcome]:
    """Calls `work` on up to so many threads, with an iterator that hands every item to exactly one of them.

    Each thread starts the next as it takes an item, unless none is left or its own were too quick to share. So what
    `work` sets up before that, such as a session, is paid for only while more threads can still help.

    Which thread gets which item varies, so only merge the outcomes in ways that ignore order.
    Of several failures, that of the earliest item is raised, as it would be on one thread.
    """
    positions, lock = itertools.count(), threading.Lock()
    helpers: list[threading.Thread] = []  # not a pool, since none survives a fork
    outcomes: list[Outcome] = []
    failures: dict[int, BaseException] = {}  # by the position of the item

    def serve(itself: Callable[..., None]) -> None:
        """Naming itself instead would make a cycle that keeps every session alive."""
        position = -1

        def next_items() -> Iterator[Item]:
            nonlocal position
            has_helper, needs_helper, is_warm = False, len(items) <= _FEW_ITEMS or bool(helpers), False
            while not failures:
                with lock:
                    if (position := next(positions)) >= len(items):
                        return
                    if needs_helper and not has_helper and position + 1 < len(items) and len(helpers) + 1 < threads:
                        helper = threading.Thread(target=itself, args=(itself,), daemon=True)
                        helper.start()
                        helpers.append(helper)
                        has_helper = True
                start = time.perf_counter()
                yield items[position]
                # A first item takes several times as long as the rest.
                needs_helper = time.perf_counter() - start > (
                    _SECONDS_WORTH_SHARING if is_warm else _SECONDS_WORTH_A_THREAD
                )
                is_warm = True

        try:
            outcomes.append(work(next_items()))
        except BaseException as error:
            failures.setdefault(position, error)

    serve(serve)
    for helper in helpers:  # the list grows only while a thread on it is running
        helper.join()
    if failures:
        raise failures[min(failures)]
    return outcomes


def threads_for(products: float, threads: int) -> int:
    """One, if each item has so few multiplications that starting a thread would take longer."""
    return threads if products > _PRODUCTS_WORTH_A_THREAD else 1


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


def one_ahead(items: Iterator[Item], threads: int) -> Iterator[Item]:
    """While items are slow to come, another thread makes the next as the caller works on the last."""
    from concurrent.futures import ThreadPoolExecutor

    def take() -> tuple[list[Item], float]:
        start = time.perf_counter()
        return list(itertools.islice(items, 1)), time.perf_counter() - start

    with ThreadPoolExecutor(1) as background:
        taken, seconds = take()
        while taken:
            upcoming = background.submit(take) if threads > 1 and seconds > _SECONDS_WORTH_A_THREAD else None
            yield taken.pop()
            taken, seconds = upcoming.result() if upcoming else take()
