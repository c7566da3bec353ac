import numpy as np
import pytest

from qtool.numerics import statistics
from tests.support.kernel_paths import assert_same

pytestmark = pytest.mark.usefixtures("every_path")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([], (np.inf, -np.inf)),
        ([-0.0, -0.0], (0.0, 0.0)),
        ([1, -np.inf], (-np.inf, 1.0)),
        ([1, np.nan, 2], (np.nan, np.nan)),
    ],
)
def test_min_max_of_odd_values(values, expected):
    assert_same(statistics.min_max(values), expected)


def test_extremes_accumulate_over_samples_for_tensors_and_channels():
    random, widths = np.random.default_rng(0), [1, 3, 8, 63, 64, 100, 1536]
    samples = [[random.normal(size=(2, 37, width)).astype(np.float32) for width in widths] for _ in range(3)]
    samples[0][1][1, 5, 2] = np.nan
    lows, highs = zip(*map(statistics.no_extremes, widths), strict=True)
    for arrays in samples:
        statistics.update_extremes(arrays, lows, highs)
    for low, high, seen in zip(lows, highs, zip(*samples, strict=True), strict=True):
        assert_same(low, np.min(seen, (0, 1, 2)))
        assert_same(high, np.max(seen, (0, 1, 2)))


def test_rows_and_columns():
    x = np.random.default_rng(1).normal(size=(70, 45)).astype(np.float32)
    assert_same(statistics.row_min_max(x), (x.min(1), x.max(1)))
    assert_same(statistics.column_min_max(x), (x.min(0), x.max(0)))


def test_a_histogram_leaves_out_zeros_and_clamps_the_rest():
    counts = np.array([10, 0, 0, 0])
    statistics.add_histograms([[-9, -1.5, 0, -0.0, 0.5, 0.7, 2, 9, np.inf, np.nan]], [(-2, 2)], [counts])
    assert counts.tolist() == [12, 0, 2, 2]
