"""An input that never varies leaves GPTQ nothing but rounding noise as its statistics."""

import numpy as np
import pytest

import qtool
from qtool.quantizer.techniques.gptq.moments import Products
from qtool.quantizer.techniques.gptq.rounding import refit
from tests.accuracy.gptq import round_with_feedback
from tests.support.paths import ROOT


@pytest.mark.parametrize("size", [1e-12, 1e-4, 1e6])
def test_a_group_of_noise_is_rounded_to_nearest_and_spoils_no_other(size):
    random = np.random.default_rng(0)
    mixing, noise = random.normal(size=(2, 9, 9))
    covariance = np.stack([mixing.T @ mixing, size * (noise + noise.T)])
    steps, scales = np.float32(random.uniform(-6, 6, (2, 50, 9))), np.ones((1, 1, 1), np.float32)

    codes = round_with_feedback(steps, scales, (-7, 7), covariance, 4000)

    np.testing.assert_array_equal(codes[:1], round_with_feedback(steps[:1], scales, (-7, 7), covariance[:1], 4000))
    assert np.abs(codes[1] - steps[1]).max() < 0.7


def test_a_refit_survives_a_singular_covariance():
    weights = np.ones((1, 3, 2), np.float32)
    half = Products(np.array([[[1.0, 1.0], [1.0, 1.0]]]), np.zeros((1, 2, 3)))
    half.covariance[0, [0, 1], [1, 0]] += 0.001 + 2.5 * 2 / 100  # as much as the ridge adds to the diagonal
    np.testing.assert_array_equal(refit(weights, [half, half], 100), weights)


def test_one_sample_repeated_gives_a_model():
    samples = np.repeat(np.load(ROOT / "samples/digits_calibration.npy")[:1], 100, axis=0)
    assert qtool.quantize(ROOT / "samples/digits.tflite", samples, threads=1).report["sqnr_db"] > 30
