import numpy as np
import pytest

from qtool.quantizer.techniques.clipping import least_error_range

COUNT = 400_000
BELL_SHAPED = {
    "two-sided": lambda random: random.laplace(size=COUNT),
    "positive": lambda random: random.exponential(size=COUNT),
    "negative": lambda random: -random.exponential(size=COUNT),
}


def extremes(values):
    return min(values.min(), 0), max(values.max(), 0)


def chosen_range(values, weight=1.0):
    return least_error_range(np.histogram(values, 2048, extremes(values))[0], extremes(values), weight)


def error(values, low, high):
    step = (high - low) / 255
    return np.square(np.rint((np.clip(values, low, high) - low) / step) * step + low - values).mean()


@pytest.mark.parametrize("name", BELL_SHAPED)
def test_range_is_as_good_as_a_search_by_really_rounding(name):
    values = BELL_SHAPED[name](np.random.default_rng(0))
    values[:2] = 1.5 * np.array(extremes(values))
    low, high = extremes(values)
    shares = np.linspace(0.5, 1, 6)
    searched = min(error(values, low * below, high * above) for below in shares for above in shares)
    assert searched < 0.95 * error(values, low, high)
    assert error(values, *chosen_range(values)) < 1.02 * searched


def test_evenly_spread_values_are_not_clipped():
    values = np.random.default_rng(0).uniform(-1, 3, COUNT)
    assert chosen_range(values) == pytest.approx(extremes(values), rel=0.015)


def test_heavier_weight_clips_less():
    values = np.random.default_rng(0).laplace(size=COUNT)
    assert np.ptp(chosen_range(values, 1)) < np.ptp(chosen_range(values, 8)) <= np.ptp(values)


def test_empty_histogram_keeps_its_span():
    assert least_error_range(np.zeros(2048, np.int64), (-2.0, 5.0)) == (-2.0, 5.0)
