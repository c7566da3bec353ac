"""Choosing each block's scale while it is rounded, against choosing all of them ahead."""

import numpy as np

from qtool.quantizer.techniques.gptq.rounding import feedback_for, round_blocks, round_columns

BOUNDS, BLOCK = (-8, 7), 32


def test_one_fixed_scale_gives_plain_gptq_and_a_choice_of_scales_errs_less():
    random = np.random.default_rng(0)
    mixing = np.geomspace(1, 0.03, 96)[:, None] * random.normal(size=(96, 96)) * random.uniform(0.5, 2, 96)
    covariance, weights = mixing.T @ mixing, np.float32(random.normal(size=(200, 96)))
    feedback, fixed = feedback_for(covariance[None], BLOCK), np.full((1, 200), 0.375, np.float32)

    def error(codes, scales):
        missed = codes * np.repeat(scales, BLOCK, axis=1) - weights
        return np.vdot(missed @ covariance, missed)

    plain = round_blocks(weights, BLOCK, lambda _: fixed, BOUNDS, feedback)
    stretches = np.linspace(1.07, 0.82, 10, dtype=np.float32)[:, None]
    searched = round_blocks(weights, BLOCK, lambda block: stretches * np.abs(block).max(0) / 7, BOUNDS, feedback)

    expected = round_columns((weights / 0.375)[None], fixed[..., None], BOUNDS, feedback)[0]
    assert (plain[0] == expected).mean() > 0.99  # a tie may fall either way
    assert error(*searched) < 0.8 * error(*plain)
