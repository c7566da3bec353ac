"""Layers whose channels are dead, shared or of very different sizes stay accurate, wholly in int8."""

import numpy as np
import pytest

import qtool
from qtool.model import ArrayBuffer
from tests.accuracy.blocks import concatenate, reshape, transpose

GAINS = np.geomspace(0.005, 1, 12)


@pytest.mark.parametrize("activation", ["RELU", "RELU6"])
def test_uneven_channels_are_equalized(b, trial, activation):
    weights = b.weights(12, 1, 1, 6) * GAINS.reshape(-1, 1, 1, 1)
    expanded = b.conv(b.input((1, 6, 6, 6)), 12, 1, activation, weights, bias=GAINS / 10)
    filtered = b.depthwise(expanded, activation, bias=GAINS / 10)
    case = trial(b.conv(filtered, 6, 1, weights=b.weights(6, 1, 1, 12) / GAINS))
    assert case.quantize(effort="fast", mode="int8").sqnr < 15
    verdict = case.quantize()
    assert verdict.sqnr > 30
    assert not verdict.wide


def uneven_conv(b, activation):
    weights = b.weights(12, 1, 1, 6) * GAINS.reshape(-1, 1, 1, 1)
    return b.conv(b.input((1, 4, 4, 6)), 12, 1, activation, weights, bias=GAINS / 10)


@pytest.mark.parametrize("activation", ["RELU", "RELU6"])
def test_uneven_channels_are_equalized_where_they_come_first(b, trial, activation):
    image = b.op(activation, [transpose(b, uneven_conv(b, "NONE"), 0, 3, 1, 2)])
    rows = b.op("MEAN", [image, [3]], (1, 12, 4))
    y = b.dense(reshape(b, rows, 1, 48), 6, weights=b.weights(6, 48) / np.repeat(GAINS, 4))
    verdict = trial(y).quantize()
    assert verdict.sqnr > 30
    assert not verdict.wide


@pytest.mark.parametrize("smallest_gain", [1, 0.01])
def test_channels_keep_room_for_classes_that_calibration_did_not_see(b, trial, smallest_gain):
    def photos(count):
        (x,) = b.samples(count)
        x[np.arange(count), :, :, b.random.integers(192, size=count)] += 20  # each class has a channel
        return [x]

    gains = np.geomspace(smallest_gain, 1, 192)
    features = b.conv(b.input((1, 3, 3, 192)), 192, 1, "RELU", np.diag(gains)[:, None, None], bias=np.zeros(192))
    y = b.dense(b.op("MEAN", [features, [1, 2]], (1, 192)), 16, weights=b.weights(16, 192) / gains)
    assert trial(y, calibration=photos(100), fresh=photos(200)).quantize(mode="int8").sqnr > 27


def test_dense_units_keep_room_for_classes_that_calibration_did_not_see(b, trial):
    def rows(count):
        (x,) = b.samples(count)
        x[np.arange(count), b.random.integers(192, size=count)] += 20
        return [x]

    gains = np.geomspace(0.01, 1, 192)
    units = b.dense(b.input((1, 192)), 192, "RELU", np.diag(gains), bias=np.zeros(192))
    y = b.dense(units, 16, weights=b.weights(16, 192) / gains)
    assert trial(y, calibration=rows(100), fresh=rows(200)).quantize(mode="int8").sqnr > 27


def test_averages_keep_room_for_classes_that_calibration_did_not_see(b, trial):
    def photos(count):
        x = np.zeros((count, 8, 8, 192), np.float32)
        x[:, 0, 0] = b.random.uniform(3, 4, (count, 192))  # so every channel of the map shows its peak
        x[:, 0, 0, -1] *= 4  # and has room to grow
        x[np.arange(count), :, :, b.random.integers(192, size=count)] = 4
        return [x]

    gains = np.geomspace(0.01, 1, 192)
    features = b.conv(b.input((1, 8, 8, 192)), 192, 1, "RELU", np.diag(gains)[:, None, None], bias=np.zeros(192))
    y = b.dense(b.op("MEAN", [features, [1, 2]], (1, 192)), 16, weights=b.weights(16, 192) / gains)
    assert trial(y, calibration=photos(100), fresh=photos(200)).quantize(mode="int8").sqnr > 22


def test_large_channels_shrink_beside_an_input_that_cannot_grow(b, trial):
    x = b.input((1, 6))
    large = b.dense(x, 6, "RELU", weights=200 * b.weights(6, 6))
    verdict = trial(b.dense(concatenate(b, x, large), 6, weights=b.weights(6, 12) / np.repeat([1, 200], 6))).quantize()
    assert verdict.sqnr > 30
    assert not verdict.wide


def test_uneven_channels_are_equalized_into_rows_of_unstated_size(b, trial):
    rows = b.op("RESHAPE", [uneven_conv(b, "RELU"), [-1, 12]], (1, 1))
    rows.shape_signature = (-1, -1)
    y = b.op("FULLY_CONNECTED", [rows, b.weights(6, 12) / GAINS, np.zeros(6)], (16, 6))
    verdict = trial(y).quantize()
    assert verdict.sqnr > 30
    assert not verdict.wide


@pytest.mark.parametrize("reshaped", [False, True])
def test_unfolded_batch_norm_is_folded(b, trial, reshaped):
    raw = b.dense(b.input((1, 20)), 12, weights=b.weights(12, 20) * GAINS[:, None], bias=GAINS / 10)
    scaled = b.op("MUL", [1 / GAINS, reshape(b, raw, 1, 1, 12) if reshaped else raw])
    verdict = trial(b.op("ADD", [scaled, np.linspace(-0.5, 0.5, 12)])).quantize()
    assert verdict.sqnr > 33
    assert not verdict.wide


@pytest.mark.parametrize("remnant", [0, 1e-7, 1e-30])
def test_dead_channel_keeps_its_bias(b, trial, remnant):
    weights, bias = b.weights(6, 3, 3, 3), np.linspace(-2, 2, 6)
    weights[:2] *= remnant
    verdict = trial(b.conv(b.input((1, 5, 5, 3)), 6, weights=weights, bias=bias)).quantize()
    assert np.abs(verdict.actual[0][..., :2] - bias[:2]).max() < 0.05
    assert verdict.sqnr > 36
    assert not verdict.wide


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_dead_unit_keeps_its_bias_beside_int4_weights(b, trial, effort):
    weights, bias = b.weights(8, 16), np.linspace(-2, 2, 8)
    weights[:2] *= 1e-9
    case = trial(b.dense(b.input((1, 16)), 8, weights=weights, bias=bias))
    verdict = case.quantize(weights="int4", mode="int8", effort=effort, allow_broken=True)
    assert np.abs(verdict.actual[0][..., :2] - bias[:2]).max() < 0.05

    model = qtool.load(verdict.path)
    layer = next(op for op in model.operators() if op.kind == "FULLY_CONNECTED")
    layer.operand(2).data = ArrayBuffer(4 * layer.operand(2).array())
    assert any("overflows" in finding["message"] for finding in qtool.check(model)["findings"])


def test_branch_that_never_fires_has_a_usable_range(b, trial):
    x = b.input((1, 12))
    silent = b.dense(x, 6, "RELU", bias=np.full(6, -500.0))
    verdict = trial(b.op("ADD", [b.dense(silent, 6), b.dense(x, 6)])).quantize()
    assert verdict.sqnr > 30
    assert not verdict.wide


def test_shared_bias_suits_the_input_scale_of_each_user(b, trial):
    shared = {"weights": b.constant(b.weights(12, 12)), "bias": b.constant(b.random.normal(size=12))}
    small = b.op("MUL", [b.dense(b.input((1, 12)), 12, **shared), 0.02])
    verdict = trial(b.dense(small, 12, **shared)).quantize()
    assert verdict.sqnr > 43
    assert not verdict.wide


def test_abs_of_negatives_has_a_range_of_its_own(b, trial):
    y = b.op("ABS", [b.input((1, 40))])
    verdict = trial(y, draw=lambda count: [np.float32(b.random.uniform(-7, 0, (count, 40)))]).quantize()
    assert verdict.sqnr > 50
    assert not verdict.wide
