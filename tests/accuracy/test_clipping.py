import numpy as np
import pytest

import qtool
from qtool.techniques.clipping import least_error_range
from tests.support.builder import Builder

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


@pytest.mark.parametrize("is_averaged", [False, True])
def test_the_maps_that_a_classifier_averages_keep_their_peaks(is_averaged, monkeypatch):
    b = Builder()
    early = b.conv(b.input((1, 32, 32, 4)), 8, activation="RELU")
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}
    late = b.conv(b.op("MAX_POOL_2D", [early], (1, 16, 16, 8), **window), 8, activation="RELU")
    y = b.conv(late, 8)
    model, data = b.model(b.op("MEAN", [y, [1, 2]], (1, 8)) if is_averaged else y), b.samples(48)

    def scales():
        result = qtool.quantize(model, data, prefer="integer").model
        return np.array([op.outputs[0].quantization.scale[0] for op in result.operators() if op.kind == "CONV_2D"])

    clipped = scales()
    monkeypatch.setattr("qtool.techniques.clipping.least_error_range", lambda _, span: span)

    assert (clipped < scales()).tolist() == [True, not is_averaged, False]
