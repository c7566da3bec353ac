"""Outputs whose plain SQNR is high although what the model knows is lost."""

import numpy as np
import pytest

import qtool
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import trial, weight_types


def hidden(b, x, width):
    return b.dense(b.dense(x, 32, "RELU"), width)


def step(b, x):
    return b.op("ADD", [x, b.op("MUL", [hidden(b, x, 24), 0.005])]), lambda x, y: y - x


def pressures(b, x):
    return b.op("ADD", [hidden(b, x, 24), 1013.0]), lambda _, y: y - 1013


def field(b, x):
    return b.op("RESHAPE", [pressures(b, x)[0], [1, 4, 6]], (1, 4, 6)), lambda _, y: y - 1013


def wide(b, x):
    return b.op("MUL", [hidden(b, x, 24), np.where(np.arange(24) < 4, 300.0, 1.0)]), lambda _, y: y[..., 4:]


def channels_first(b, x):
    scaled = b.op("MUL", [hidden(b, x, 24), np.where(np.arange(24) < 8, 300.0, 1.0)])
    return b.op("RESHAPE", [scaled, [1, 3, 8]], (1, 3, 8)), lambda _, y: y[..., 1:, :]


@pytest.mark.parametrize("head", [step, pressures, field, wide, channels_first])
def test_the_default_keeps_it_and_compare_sees_it_lost(tmp_path, head):
    b = Builder()
    output, knowledge = head(b, b.input((1, 24)))
    model, (data,) = b.model(output), b.samples(200)

    result = trial(tmp_path, model, [data], effort="normal")
    outputs = (litert.run(tmp_path / name, [data])[0] for name in ("float.tflite", "quantized.tflite"))
    integer = qtool.quantize(model, data, strict=True, allow_broken=True).model
    report = qtool.compare(model, integer, data, tensor_samples=0)

    assert litert.sqnr(*([knowledge(data[:, None], each)] for each in outputs)) > 30
    assert result.report["task"]["name"] == "regress"
    assert (report["sqnr_db"] > 30, report["verdict"]["grade"]) == (True, "poor")


def test_a_small_series_counts_as_much_as_a_large_one(tmp_path):
    b = Builder()
    x = b.input((1, 24))
    level = b.op("MEAN", [x, [1]], (1, 1), keep_dims=True)
    shape = hidden(b, b.op("DIV", [x, level]), 8)
    model = b.model(b.op("ADD", [b.op("MUL", [shape, level]), level]))
    data = (1 + 0.1 * b.samples(200)[0]) * np.geomspace(1, 300, 200, dtype=np.float32)[np.arange(200) * 77 % 200, None]

    trial(tmp_path, model, [data], effort="normal")
    wanted, got = (litert.run(tmp_path / name, [data])[0] for name in ("float.tflite", "quantized.tflite"))
    integer = qtool.quantize(model, data, input_type="int8", output_type="int8", allow_broken=True).model
    report = qtool.compare(model, integer, data, tensor_samples=0)

    assert litert.sqnr(*([each / data.mean(1)[:, None, None]] for each in (wanted, got))) > 35
    assert (report["sqnr_db"] > 25, report["verdict"]["grade"]) == (True, "poor")


def test_each_column_of_a_state_has_its_own_correction():
    b = Builder()
    x, means = b.input((1, 3)), np.float32([1013, 15, 60])
    model = b.model(b.op("ADD", [x, b.op("MUL", [hidden(b, b.op("SUB", [x, means]), 3), 0.05])]))
    task = qtool.quantize(model, b.samples(100)[0] + means, mode="weight-only").report["task"]
    assert (task["name"], 35 < task["figures"]["sqnr"] < 60) == ("regress", True)


@pytest.mark.parametrize(("offset", "shape"), [(-12.0, (1, 8, 8, 4)), (180.0, (1, 8, 8, 3))])
def test_a_heat_map_or_a_picture_is_no_map_of_quantities(offset, shape):
    b = Builder()
    model = b.model(b.conv(b.input((1, 8, 8, 3)), shape[3], bias=np.full(shape[3], offset)))
    assert qtool.quantize(model, b.samples(24)).report["task"] is None


def test_a_correction_as_large_as_its_input_changes_nothing():
    b = Builder()
    x = b.input((1, 24))
    assert qtool.quantize(b.model(b.op("ADD", [x, hidden(b, x, 24)])), b.samples()).report["task"] is None


def test_a_waveform_is_not_a_row_of_logits():
    b = Builder()
    tones = np.sin(np.arange(1, 9) * np.linspace(0, 2 * np.pi, 512, endpoint=False)[:, None])
    model = b.model(b.dense(b.input((1, 8)), 512, weights=tones + 0.01 * b.weights(512, 8)))
    assert qtool.quantize(model, b.samples()).report["task"] is None


def test_logits_that_all_rise_and_fall_together_are_no_waveform():
    b = Builder()
    model = b.model(b.dense(b.input((1, 32)), 512, weights=np.eye(512, 32) * 12 + b.weights(512, 32) + np.arange(32)))
    assert qtool.quantize(model, np.eye(32, dtype=np.float32)).report["task"]["name"] == "classify"


def test_experts_that_an_index_picks_get_small_weights_without_data(tmp_path):
    b = Builder()
    model = b.model(b.op("GATHER_ND", [b.weights(4, 32, 32), b.input((1, 1), "int32")], (1, 32, 32)))
    result = trial(tmp_path, model, [np.int32([[0], [3]])], calibration=None)
    assert (weight_types(result.model), result.sqnr > 35) == ({"int8"}, True)
