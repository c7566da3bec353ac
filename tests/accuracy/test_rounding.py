import numpy as np
import pytest

from tests.accuracy.gptq import round_with_feedback

GROUPS, OUTPUTS, ROWS = 2, 12, 4000
BOUNDS = np.float32([[-7]]), np.float32([[7]])


def correlated_covariance(random, columns):
    """Its directions span 30 dB."""
    mixing = np.geomspace(1, 0.03, columns)[:, None] * random.normal(size=(GROUPS, columns, columns))
    return mixing.swapaxes(1, 2) @ mixing


def output_error(difference, covariance):
    return np.einsum("goi,goi->g", difference @ covariance, difference)


@pytest.fixture
def random():
    return np.random.default_rng(0)


@pytest.mark.parametrize("columns", [9, 100])
@pytest.mark.parametrize("scale_per_weight", [False, True])
def test_feedback_beats_nearest_rounding_on_correlated_inputs(random, columns, scale_per_weight):
    covariance = correlated_covariance(random, columns)
    steps = np.float32(random.uniform(-6, 6, (GROUPS, OUTPUTS, columns)))
    scales = np.float32(random.uniform(0.5, 2, (GROUPS, OUTPUTS, columns if scale_per_weight else 1)))
    codes = round_with_feedback(steps, scales, BOUNDS, covariance, ROWS)
    nearest, compensated = (output_error((steps - each) * scales, covariance) for each in (np.rint(steps), codes))
    assert (codes == np.rint(codes)).all()
    assert (compensated < 0.6 * nearest).all()


@pytest.mark.parametrize("variance", [1, 0], ids=["independent", "silent"])
def test_without_correlation_it_rounds_to_nearest_within_the_bounds(random, variance):
    steps = np.float32(random.uniform(-9, 9, (1, OUTPUTS, 80)))
    covariance = variance * np.diag(random.uniform(1, 9, 80))[None]
    codes = round_with_feedback(steps, np.ones((1, 1, 1), np.float32), BOUNDS, covariance, ROWS)
    np.testing.assert_array_equal(codes, np.clip(np.rint(steps), -7, 7))
