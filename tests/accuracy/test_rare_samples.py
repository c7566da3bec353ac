"""A corrupt sample is set aside by name; a rare real one keeps its place in the ranges."""

import re

import numpy as np
import pytest

from tests.accuracy.blocks import reshape


def two_layers(b):
    return b.dense(b.dense(b.input((1, 24)), 24, "RELU"), 6)


@pytest.mark.parametrize(("corrupt", "gain"), [([37], 100), ([0], 1e20), ([5, 80, 81, 150], 1000)])
def test_corrupt_samples_are_named_and_set_aside(b, trial, corrupt, gain):
    y = two_layers(b)
    (samples,) = b.samples(160)
    samples[corrupt] *= gain
    verdict = trial(y, calibration=[samples]).quantize()
    assert verdict.sqnr > 31
    assert not verdict.wide
    assert re.findall(r"sample (\d+)\D* set aside", verdict.warnings) == list(map(str, corrupt))
    assert verdict.report["samples"]["used"] == len(samples) - len(corrupt)


def test_keep_outliers_makes_room_for_them(b, trial):
    y = two_layers(b)
    (samples,) = b.samples(160)
    samples[37] *= 100
    case = trial(y, calibration=[samples], fresh=[samples[37:38]])
    assert case.quantize().sqnr < 3
    kept = case.quantize(keep_outliers=True)
    assert kept.sqnr > 25
    assert "set aside" not in kept.warnings


@pytest.mark.parametrize(("events", "gain"), [([9], 20), ([9, 70], 60), ([3, 9, 70, 71, 120], 100)])
def test_large_events_are_data(b, trial, events, gain):
    y = two_layers(b)
    (samples,) = b.samples(160)
    samples[events] *= gain
    verdict = trial(y, calibration=[samples], fresh=[samples[events]]).quantize()
    assert verdict.report["samples"]["used"] == len(samples)
    assert verdict.sqnr > 25


def test_sound_samples_are_all_used(b, trial):
    verdict = trial(two_layers(b)).quantize()
    assert not verdict.warnings
    assert verdict.report["samples"]["used"] == 160


@pytest.mark.parametrize(("loudness", "reshaped"), [(2, False), (40, False), (40, True)])
def test_rare_event_is_not_clipped_away(b, trial, loudness, reshaped):
    call = b.random.choice([-1.0, 1.0], 48)
    evidence = b.dense(b.input((1, 48)), 1, "RELU", weights=[call / (4 * loudness)], bias=[0.0])
    score = b.op("LOGISTIC", [b.dense(evidence, 1, weights=[[1.0]], bias=[-6.0])])
    (calibration,), (fresh,) = b.samples(300), b.samples(100)
    calibration[123] += loudness * call
    fresh[::2] += loudness * call
    y = reshape(b, score, 1) if reshaped else score
    verdict = trial(y, calibration=[calibration], fresh=[fresh]).quantize()
    assert verdict.actual[0][::2].min() > 0.9
    assert verdict.sqnr > 40
    assert not verdict.wide
    assert "set aside" not in verdict.warnings


def test_output_range_is_never_clipped(b, trial):
    y = b.dense(b.input((1, 64, 4)), 4, weights=np.eye(4), bias=np.zeros(4))
    samples = np.float32(b.random.laplace(size=(160, 64, 4)))
    verdict = trial(y, calibration=[samples], fresh=[samples]).quantize()
    step = np.ptp(samples) / 255
    assert np.abs(verdict.actual[0] - verdict.expected[0]).max() < 2 * step
