"""An input that never varies leaves GPTQ nothing but rounding noise as its statistics."""

import numpy as np

import qtool
from tests.support.paths import ROOT


def test_one_sample_repeated_gives_a_model():
    samples = np.repeat(np.load(ROOT / "samples/digits_calibration.npy")[:1], 100, axis=0)
    assert qtool.quantize(ROOT / "samples/digits.tflite", samples, threads=1).report["sqnr_db"] > 30
