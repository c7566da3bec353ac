"""Learned rounding, starting from GPTQ's codes."""

import numpy as np
import pytest

from qtool.quantizer.techniques.gptq.descent import descend
from qtool.quantizer.techniques.gptq.rounding import feedback_for, round_columns

BOUNDS = (-8, 7)


def storable(scales):
    return scales.astype(np.float16).astype(np.float32)


@pytest.mark.parametrize("block", [32, 96])
def test_each_output_errs_no_more_and_the_whole_less(block):
    random = np.random.default_rng(0)
    mixing = np.geomspace(1, 0.1, 96)[:, None] * random.normal(size=(96, 96))
    covariance, weights = np.float32(mixing.T @ mixing + 0.1 * np.eye(96)), np.float32(random.normal(size=(200, 96)))
    weights[0] = 0
    scales = np.full((200, 96 // block), 0.375, np.float32)
    codes = round_columns((weights / 0.375)[None], scales[None, :, :1], BOUNDS, feedback_for(covariance[None]))[0]

    def errors(codes, scales):
        missed = codes * np.repeat(scales, block, axis=1) - weights
        return np.einsum("oc,oc->o", missed @ covariance, missed)

    better = descend(weights, codes, scales, BOUNDS, covariance, storable, passes=3)

    assert (errors(*better) <= errors(codes, scales) * 1.0001).all()
    assert errors(*better).sum() < 0.97 * errors(codes, scales).sum()
    assert set(np.unique(better[0])) <= set(range(-8, 8))
    assert (better[1] > 0).all()
    np.testing.assert_array_equal(better[1], storable(better[1]))
