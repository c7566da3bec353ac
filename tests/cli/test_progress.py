"""What a log shows of a long step."""

import pytest

from qtool.cli.output import ProgressLog


@pytest.fixture
def logged(capsys):
    def lines(calls):
        """Each call is (seconds, step, done, total)."""
        log = ProgressLog(iter(call[0] for call in calls).__next__)
        for call in calls:
            log(*call[1:])
        return capsys.readouterr().err.splitlines()

    return lines


def test_a_short_step_is_only_named(logged):
    assert logged([(done / 20, "Fitting", done, 100) for done in range(101)]) == ["Fitting..."]


def test_a_long_step_gives_its_share_and_the_time_left_now_and_then(logged):
    lines = logged([(2 * done, "Fitting", done, 100) for done in range(101)])
    assert lines[:2] == ["Fitting...", "Fitting: 5%, about 3 min left"]
    assert (len(lines), lines[-1]) == (20, "Fitting: 95%, about 10 s left")


def test_steps_within_a_search_neither_reset_its_estimate_nor_add_up_to_a_long_step(logged):
    calls = []
    for region in range(4):
        calls += [(4 * region, "Ranking", region, 10), *((4 * region + done, "Fitting", done, 4) for done in range(4))]
    assert logged(calls) == ["Ranking...", "Fitting...", "Ranking: 30%, about 28 s left"]


def test_a_step_that_cannot_count_its_work_promises_nothing(logged):
    assert logged([(seconds, "Testing", 0, 1) for seconds in range(60)]) == ["Testing..."]
