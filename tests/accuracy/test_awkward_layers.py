"""Layers whose statistics are easy to get wrong."""

import tracemalloc

import numpy as np
import pytest

import qtool


def test_a_large_mean_in_the_input_costs_the_fit_nothing(b, trial):
    hidden = b.dense(b.input((1, 16, 24)), 24, weights=np.eye(24) - 1 / 24)
    case = trial(b.dense(hidden, 8), draw=lambda count: [np.float32(b.random.normal(3000, 1, (count, 16, 24)))])
    fitted, plain = (
        case.quantize(mode="weight-only", effort=effort, allow_broken=True).sqnr for effort in ("normal", "fast")
    )
    assert fitted > max(plain, 30)


@pytest.mark.parametrize("activation", ["TANH", "SIGN_BIT"])
def test_an_activation_that_litert_ignores_is_ignored(b, trial, activation):
    case = trial(b.conv(b.conv(b.input((1, 8, 8, 4)), 8, activation=activation), 8))
    verdict = case.quantize(mode="weight-only", weights="int4")
    assert {"name": "sweep", "kept": True} in verdict.report["steps"]
    assert verdict.sqnr > case.quantize(mode="weight-only", weights="int4", effort="fast").sqnr


def test_shared_depthwise_weights_may_be_read_in_different_groups(b, trial):
    weights, options = b.constant(b.weights(1, 3, 3, 8)), {"padding": "SAME", "stride_w": 1, "stride_h": 1}
    y = b.input((1, 6, 6, 8))
    for channels in (8, 4, 8):
        operands = [b.conv(y, channels), weights, np.zeros(8)]
        y = b.op("DEPTHWISE_CONV_2D", operands, (1, 6, 6, 8), depth_multiplier=8 // channels, **options)
    assert trial(y).quantize(prefer="integer").sqnr > 25


def test_a_pooled_head_whose_large_weights_read_quiet_channels_is_fitted(b, trial):
    """As a landmark model's are. They set the step, which is then coarse for the weights that matter."""
    channels = 320
    is_quiet = np.arange(channels) % 16 == 0
    filters = b.weights(channels, 1, 1, 4) * np.where(is_quiet, 0.001, 1)[:, None, None, None]
    features = b.conv(b.input((1, 4, 4, 4)), channels, weights=filters, bias=np.zeros(channels))
    pooled = b.op("MEAN", [features, [1, 2]], (1, channels))
    case = trial(b.dense(pooled, 8, weights=b.weights(8, channels) * np.where(is_quiet, 30, 1), bias=np.zeros(8)))
    fitted, plain = (case.quantize(mode="weight-only", effort=effort).sqnr for effort in ("normal", "fast"))
    assert fitted > plain + 6


def test_the_results_of_a_vocabulary_are_never_held(b):
    tokens, words, samples = 32, 8000, 48
    model, data = b.model(b.dense(b.dense(b.input((1, tokens, 32)), 32, "RELU"), words)), b.samples(samples)
    tracemalloc.start()
    try:
        report = qtool.quantize(model, data, prefer="integer", threads=1).report
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert {"name": "sweep", "kept": True} in report["steps"]
    assert peak < 1.5 * 4 * tokens * words * samples  # the held-back samples' outputs take a part of that


def test_a_complex_output_is_measured(b):
    frames = b.op("RESHAPE", [b.dense(b.input((1, 16)), 16), [1, 1, 16]], (1, 1, 16))
    spectrum = b.op("RFFT2D", [frames, [1, 16]], (1, 1, 9))
    spectrum.dtype = "complex64"
    assert qtool.quantize(b.model(spectrum), b.samples(16), mode="weight-only").report["sqnr_db"] > 30
