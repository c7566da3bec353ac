"""Forms that Keras's exports take, each on the runtime that used to get it wrong."""

import numpy as np
import pytest

import qtool
from qtool.errors import UsageError
from qtool.transforms.legalize.masks_and_ids import legalize_masks_and_ids
from qtool.transforms.legalize.tile_as_resize import tile_as_resize
from tests.support import keras_models
from tests.support.builder import Builder
from tests.support.keras_models import sqnr_on
from tests.support.quantizing import kinds, noise_for, trial, weight_types
from tests.support.transforming import transformed


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_an_embedding_with_negative_ids_and_a_mask(dtype):
    model, ids = keras_models.masked_embedding(dtype), Builder().random.integers(-16, 16, (64, 8)).astype(dtype)
    result = qtool.quantize(model, ids, target="tflite-micro", effort="fast")
    assert sqnr_on("tflite-micro", model, result.model, [ids]) > 30
    assert any("is int32, not int64" in warning for warning in result.report["warnings"]) == (dtype == "int64")


def test_an_npu_leaves_an_embedding_s_work_on_its_ids_to_the_cpu():
    b = Builder()
    ids, zero, length = b.input((1, 8), "int32"), b.constant(0, "int32"), b.constant(16, "int32")
    wrapped = [b.op("LESS", [ids, zero], dtype="bool"), b.op("ADD", [ids, length], dtype="int32"), ids]
    rows = b.op("GATHER", [b.random.normal(size=(16, 8)), b.op("SELECT_V2", wrapped, dtype="int32")], (1, 8, 8))
    model, data = b.model(b.dense(rows, 4)), b.random.integers(-16, 16, (64, 8), np.int32)

    result = qtool.quantize(model, data, target="npu", effort="fast")

    assert sqnr_on("litert", model, result.model, [data]) > 30
    assert any("LESS may run on the CPU" in warning for warning in result.report["warnings"])


def test_an_embedding_runs_on_onert_once_its_shapes_are_fixed():
    model, ids = keras_models.masked_embedding(), Builder().random.integers(-16, 16, (64, 8), np.int32)
    with pytest.raises(qtool.GateError, match=r"(?s)no int32 kernel for SELECT_V2.*--input-shape"):
        qtool.quantize(model, ids, target="onert", effort="fast")
    result = qtool.quantize(model, ids, target="onert", effort="fast", input_shape={"x0": [1, 8]})
    assert sqnr_on("onert", model, result.model, [ids]) > 30


@pytest.mark.parametrize("otherwise", [0.0, -2.0])
def test_a_target_without_select_multiplies_by_the_mask(otherwise):
    b = Builder()
    x = b.input((1, 4, 8))
    mask = b.op("REDUCE_ANY", [b.op("GREATER", [x, 1.5], dtype="bool"), [-1]], (1, 4, 1), "bool", keep_dims=True)
    model = b.model(b.op("SELECT_V2", [mask, x, otherwise]))
    result, _ = transformed(model, lambda graph, stats: legalize_masks_and_ids(graph, stats, lambda _: False))
    assert {"SELECT_V2", "REDUCE_ANY"}.isdisjoint(kinds(result))


@pytest.mark.parametrize(("rows", "columns"), [(2, 2), (41, 3), (1, 5)])
@pytest.mark.parametrize("kind", ["RESIZE_NEAREST_NEIGHBOR", "CONCATENATION"])
def test_upsampling_needs_no_tile(rows, columns, kind):
    def spell(graph, stats):
        tile_as_resize(graph, stats, lambda op: op.kind in ("RESHAPE", kind))

    result, _ = transformed(keras_models.upsampling(rows, columns), spell)
    assert set(kinds(result)) - {"RESHAPE"} == {"CONV_2D", kind}


def test_upsampling_is_one_operator_on_tflite_micro():
    model = keras_models.upsampling(2, 3)
    result = qtool.quantize(model, arrays := noise_for(model), target="tflite-micro", effort="fast").model
    assert kinds(result) == ["CONV_2D", "RESIZE_NEAREST_NEIGHBOR"]
    assert sqnr_on("tflite-micro", model, result, arrays) > 30


@pytest.mark.parametrize("kind", ["IF", "WHILE"])
@pytest.mark.parametrize("options", [{"calibration": None}, {"prefer": "integer"}])
def test_weights_that_are_passed_to_a_call_are_quantized(tmp_path, kind, options):
    model = keras_models.passed_weights(kind)
    result = trial(tmp_path, model, noise_for(model), **options)
    assert weight_types(result.model) == {"int8"}
    assert result.report["output"]["bytes"] < 0.5 * result.report["input"]["bytes"]
    assert result.sqnr > 28


def test_an_int16_input_widens_too_if_it_cannot_hold_raw_features():
    b, means, stds = Builder(), np.array([1e5, 20, 0.5, 3]), np.array([500, 5, 0.01, 1])
    model = b.model(b.dense(b.op("MUL", [b.op("SUB", [b.input((1, 4)), means]), 1 / stds]), 4))
    data = (b.random.normal(size=(64, 4)) * stds + means).astype(np.float32)
    result = qtool.quantize(model, data, target="tflite-micro", mode="int16").model
    assert result.graphs[0].inputs[0].dtype == "float32"
    assert sqnr_on("tflite-micro", model, result, [data]) > 35


def test_the_default_input_type_widens_for_raw_features():
    b, means, stds = Builder(), np.array([1000, 20, 0.5, 5e4]), np.array([10, 5, 0.01, 9e3])
    model = b.model(b.dense(b.op("MUL", [b.op("SUB", [b.input((1, 4)), means]), 1 / stds]), 4))
    data = (b.random.normal(size=(64, 4)) * stds + means).astype(np.float32)
    result = qtool.quantize(model, data, target="tflite-micro")
    assert [port.dtype for port in result.model.graphs[0].inputs + result.model.graphs[0].outputs] == [
        "float32",
        "int8",
    ]
    assert any("x0 is float32, not int8" in warning for warning in result.report["warnings"])
    assert sqnr_on("tflite-micro", model, result.model, [data]) > 30
    asked = qtool.quantize(model, data, target="tflite-micro", input_type="int8", allow_broken=True)
    assert asked.model.graphs[0].inputs[0].dtype == "int8"
    assert any("--input-type" in warning for warning in asked.report["warnings"])
    for target in ("npu", "ethos-u"):  # which compute nothing in float
        (warning,) = qtool.quantize(model, data, target=target, allow_broken=True).report["warnings"]
        assert "already normalized" in warning
        assert "--input-type" not in warning
        assert "--strict" not in warning


@pytest.mark.parametrize("by_layers", [False, True])
def test_a_spectrogram_stays_float_and_the_network_does_not(tmp_path, by_layers):
    b = Builder()
    frames = b.op("MUL", [b.input((1, 4, 1, 32)), np.hanning(32)])
    if by_layers:
        angles = 2 * np.pi * np.outer(np.arange(17), np.arange(32)) / 32
        parts = [b.dense(frames, 17, weights=wave(angles), bias=np.zeros(17)) for wave in (np.cos, np.sin)]
        spectrum = b.op("ADD", [b.op("SQUARE", [part]) for part in parts])
    else:
        spectrum = b.op("COMPLEX_ABS", [b.op("RFFT2D", [frames, [1, 32]], (1, 4, 1, 17), "complex64")])
    mel = b.dense(spectrum, 8, weights=np.abs(b.weights(8, 17)), bias=np.full(8, 1e-6))
    model = b.model(b.dense(b.op("LOG", [mel]), 4, name="network"))
    sound = (b.samples()[0] * np.logspace(-3, 0, 64).reshape(-1, 1, 1, 1)).astype(np.float32)
    result = trial(tmp_path, model, [sound], prefer="integer")
    assert result.sqnr > 30
    assert mel.name in result.wide
    assert "network" not in result.wide


def test_a_cell_that_runs_away_is_widened():
    b = Builder()
    x, cell = b.input((1, 8), name="x"), b.input((1, 8), name="c")
    forget = b.op("LOGISTIC", [b.dense(x, 8, bias=np.array([8.0] * 2 + [0] * 6))])
    update = b.op("TANH", [b.dense(x, 8, bias=np.array([2.0] * 2 + [0] * 6))])
    cell = b.op("ADD", [b.op("MUL", [forget, cell]), update], name="next")
    model, steps = b.model(b.dense(b.op("TANH", [cell]), 4), cell), b.samples(200)[0]
    result = qtool.quantize(model, steps, state={"next": "c"}, prefer="integer")
    assert qtool.compare(model, result.model, steps, state={"next": "c"}, tensor_samples=0)["sqnr_db"] > 26
    assert weight_types(result.model) == {"int8"}


def test_state_shares_one_scale_even_if_the_ranges_do_not_mention_it():
    b = Builder()
    state = b.input((1, 8), name="h")
    model = b.model(b.dense(state, 8, weights=np.eye(8) / 4, name="next"))
    options = {"ranges": qtool.calibrate(model, b.samples()), "target": "tflite-micro"}
    graph = qtool.quantize(model, state={"next": "h"}, **options).model.graphs[0]
    assert graph.inputs[0].quantization.equals(graph.outputs[0].quantization)
    with pytest.raises(UsageError, match="no output 'no'"):
        qtool.quantize(model, state={"no": "such"}, **options)


def test_a_split_with_an_unread_part_is_quantized(tmp_path):
    b = Builder()
    model = b.model(b.dense(keras_models.split(b, b.dense(b.input((1, 8)), 16), 2)[0], 4))
    result = trial(tmp_path, model, b.samples(), strict=True)
    assert (result.wide, result.sqnr > 30) == ({}, True)


def test_a_branch_that_no_output_needs_is_dropped(tmp_path):
    b = Builder()
    hidden = b.dense(b.input((1, 8)), 16)
    b.op("TANH", [b.dense(hidden, 16)])
    result = trial(tmp_path, b.model(b.dense(hidden, 4)), b.samples(), strict=True)
    assert (result.wide, result.sqnr > 30, result.report["operators"]) == ({}, True, {"int8": 2})


@pytest.mark.parametrize("extremes", [(0, 1e300), (-1e30, 0), (0, 1e-40)])
def test_a_range_that_no_kernel_can_take_is_refused(extremes):
    model = keras_models.flattening()
    with pytest.raises(UsageError, match="larger end must lie between"):
        qtool.quantize(model, noise_for(model), set_range={"x0": extremes})


@pytest.mark.parametrize("mode", ["int8", "int16"])
def test_a_range_that_would_abort_a_sum_is_refused(mode):
    b = Builder()
    model = b.model(b.op("RESHAPE", [b.op("ADD", [b.input((1, 8)), b.input((1, 8))]), [1, 2, 4]], (1, 2, 4), name="y"))
    with pytest.raises(UsageError, match="set for y is too narrow for its integer ADD"):
        qtool.quantize(model, b.samples(), mode=mode, set_range={"y": (0, 1e-6)})


def test_a_spectrogram_without_a_batch_stays_float_though_nothing_is_measured():
    b = Builder()
    frames, angles = b.input((4, 32)), 2 * np.pi * np.outer(np.arange(17), np.arange(32)) / 32
    parts = [b.dense(frames, 17, weights=wave(angles), bias=np.zeros(17)) for wave in (np.cos, np.sin)]
    spectrum = b.op("ADD", [b.op("MUL", [part, part]) for part in parts])
    mel = b.dense(spectrum, 8, weights=np.abs(b.weights(8, 17)), bias=np.full(8, 1e-6))
    model = b.model(b.dense(b.op("LOG", [mel]), 4))
    sound = np.float32(b.random.normal(size=(64, 4, 32)) * np.logspace(-3, 0, 64).reshape(-1, 1, 1))

    result = qtool.quantize(model, ranges=qtool.calibrate(model, sound))

    assert qtool.compare(model, result.model, sound, tensor_samples=0)["outputs"][0]["sqnr_db"] > 30
