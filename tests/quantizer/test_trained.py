"""Quantization-aware models keep what training chose, and need no data."""

import numpy as np
import pytest

import qtool
from qtool.model import Quantization
from tests.support.builder import Builder
from tests.support.quantizing import kinds, noise_for, trial

WEIGHT_SCALES = np.linspace(0.01, 0.02, 8, dtype=np.float32)  # far coarser than the weights' own extremes would give


def pair(b, x, scale, zero_point):
    codes = b.op("QUANTIZE", [x], dtype="uint8")
    codes.quantization = Quantization(np.atleast_1d(scale).astype(np.float32), np.full(np.size(scale), zero_point))
    return b.op("DEQUANTIZE", [codes])


def fake(b, x, scale, zero_point):
    return b.op("FAKE_QUANT", [x], min=-zero_point * scale, max=(255 - zero_point) * scale, num_bits=8)


def trained(simulate):
    b = Builder()
    filters, matrix = b.weights(8, 3, 3, 2), b.weights(4, 32)
    scales = WEIGHT_SCALES if simulate is pair else 0.01
    x = b.conv(
        simulate(b, b.input((1, 4, 4, 2)), 0.03, 120), 8, activation="RELU", weights=simulate(b, filters, scales, 128)
    )
    window = {"padding": "VALID", "stride_w": 2, "stride_h": 2, "filter_width": 2, "filter_height": 2}
    x = b.op("RESHAPE", [b.op("MAX_POOL_2D", [x], (1, 2, 2, 8), **window), [1, 32]], (1, 32))
    x = b.dense(simulate(b, x, 0.01, 0), 4, weights=simulate(b, matrix, 0.01, 128))
    return b.model(simulate(b, x, 0.04, 100)), np.rint(filters / np.reshape(scales, (-1, 1, 1, 1)))


@pytest.mark.parametrize("simulate", [pair, fake])
@pytest.mark.parametrize("with_data", [False, True])
def test_scales_and_codes_are_those_of_training(tmp_path, simulate, with_data):
    model, codes = trained(simulate)
    arrays = noise_for(model)
    result = trial(tmp_path, model, arrays, calibration=arrays if with_data else None, effort=None)
    assert kinds(result.model) == ["QUANTIZE", "CONV_2D", "MAX_POOL_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE"]
    _, conv, _, _, dense, _ = result.model.graphs[0].operators
    assert np.array_equal(conv.operand(1).array(), codes)
    found = [
        (t.quantization.scale[0], t.quantization.zero_point[0])
        for t in (conv.operand(0), *conv.outputs, *dense.outputs)
    ]
    assert np.allclose(found, [(0.03, -8), (0.01, -128), (0.04, -28)], rtol=1e-6)
    assert result.sqnr > 45


def test_a_tensor_with_other_readers_is_not_clipped_for_them(tmp_path):
    b = Builder()
    hidden = b.dense(pair(b, b.input((1, 8)), 0.03, 128), 8)
    model = b.model(b.dense(pair(b, hidden, 0.002, 128), 4), b.dense(hidden, 4))
    assert trial(tmp_path, model, b.samples(), prefer="integer").sqnr > 28


def test_without_data_a_layer_that_training_left_out_stays_float_with_a_warning():
    b = Builder()
    hidden = pair(b, b.dense(pair(b, b.input((1, 8)), 0.03, 128), 8), 0.03, 128)
    report = qtool.quantize(b.model(b.dense(hidden, 4, name="head"))).report
    assert [op["name"] for op in report["wide_operators"]] == ["head"]
    assert report["warnings"]


@pytest.mark.parametrize("zero_point", [0, 20, 235])
@pytest.mark.parametrize("with_data", [False, True])
@pytest.mark.parametrize(
    "options", [{}, {"mode": "int16"}, {"keep_float": "FULLY_CONNECTED"}], ids=["int8", "int16", "float32"]
)
def test_a_trained_range_clips_at_any_precision(tmp_path, zero_point, with_data, options):
    b = Builder()
    hidden = pair(b, b.dense(pair(b, b.input((1, 8)), 0.03, 128), 8), 0.004, zero_point)
    model = b.model(pair(b, b.dense(hidden, 4), 0.02, 128))
    arrays = noise_for(model)
    result = trial(tmp_path, model, arrays, calibration=arrays if with_data else None, **options)
    assert result.sqnr > 28
    assert options or kinds(result.model) == ["QUANTIZE", "FULLY_CONNECTED", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert "keep_float" in options or not result.wide


def test_keep_float_holds_for_the_layer_that_writes_the_output(tmp_path):
    model, _ = trained(pair)
    result = trial(tmp_path, model, noise_for(model), keep_float="FULLY_CONNECTED")
    (dense,) = (op for op in result.model.operators() if op.kind == "FULLY_CONNECTED")
    assert {tensor.dtype for tensor in (*dense.operands, *dense.outputs)} == {"float32"}
    assert result.sqnr > 30
