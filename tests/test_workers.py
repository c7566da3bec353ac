import multiprocessing
import threading

import pytest

from qtool import workers
from qtool.workers import map_in_order, one_ahead, share_out, side_by_side


@pytest.mark.parametrize("threads", [1, 4])
def test_each_item_is_handled_once(threads):
    assert sorted(item for share in share_out(list, range(100), threads) for item in share) == list(range(100))
    assert map_in_order(str, range(100), threads) == list(map(str, range(100)))


@pytest.mark.parametrize("threads", [1, 4])
def test_the_earliest_failure_is_raised(threads):
    with pytest.raises(ValueError, match="first"):
        map_in_order(int, ["1"] * 20 + ["first"] + ["later"] * 20, threads)


@pytest.mark.parametrize("threads", [1, 4])
def test_streams_stay_in_step(threads, monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_WORTH_A_THREAD", -1)
    numbers = iter(range(10))
    pairs = side_by_side([iter("abcdefghij"), numbers], threads)
    assert [next(pairs) for _ in range(5)] == list(zip("abcde", range(5), strict=True))
    assert list(numbers) == [5, 6, 7, 8, 9]
    with pytest.raises(ValueError, match="shorter"):
        list(pairs)


def test_the_next_item_is_made_while_the_caller_has_the_last(monkeypatch):
    monkeypatch.setattr(workers, "_SECONDS_WORTH_A_THREAD", -1)
    asked = threading.Event()

    def items():
        yield "first"
        asked.set()
        yield "second"
        raise ValueError("third")

    ahead = one_ahead(items(), threads=2)
    assert (next(ahead), asked.wait(30), next(ahead)) == ("first", True, "second")
    with pytest.raises(ValueError, match="third"):
        next(ahead)


def test_all_the_threads_work_at_once():
    together = threading.Barrier(4, timeout=30)
    assert sorted(map_in_order(lambda _: together.wait(), range(4), 4)) == [0, 1, 2, 3]


def test_no_thread_starts_once_the_items_are_taken():
    assert share_out(list, ["only"], 8) == [["only"]]


def test_the_earliest_failure_is_raised_even_if_it_comes_last():
    later_failed = threading.Event()

    def fail(item):
        if item == "first":
            assert later_failed.wait(30)
        later_failed.set()
        raise ValueError(item)

    before = threading.active_count()
    with pytest.raises(ValueError, match="first"):
        map_in_order(fail, ["first", "later"], 2)
    assert threading.active_count() <= before


@pytest.mark.skipif("fork" not in multiprocessing.get_all_start_methods(), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")  # other tests' libraries have threads
def test_threads_work_after_a_fork():
    test_all_the_threads_work_at_once()
    child = multiprocessing.get_context("fork").Process(target=test_all_the_threads_work_at_once, daemon=True)
    child.start()
    child.join(60)
    assert child.exitcode == 0
