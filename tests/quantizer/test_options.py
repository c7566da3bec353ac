"""The flags that steer a plan, and the Python functions that take them."""

import io
import warnings

import numpy as np
import pytest

import qtool
from qtool import formats
from tests.support import devices, litert
from tests.support.builder import Builder
from tests.support.flow_models import perceptron
from tests.support.format_models import attention, convolutional
from tests.support.quantizing import kinds, noise_for, trial, written

DATA = noise_for(perceptron())


def with_sine():
    b = Builder()
    return b.model(b.dense(b.op("SIN", [b.dense(b.input((1, 64)), 8)], name="wave"), 4))


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(("pattern", "name"), [("mid*", "middle"), ("tanh", "squashed"), ("c1", "hidden")])
def test_keep_float_matches_results_types_and_weights(tmp_path, pattern, name, effort):
    result = trial(tmp_path, perceptron(), DATA, keep_float=[pattern], effort=effort)
    assert result.wide[name] == f"asked for by --keep-float {pattern}"
    assert result.report["operators"]["int8"] == 3
    assert result.sqnr > 28


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
def test_set_range_is_obeyed_exactly(tmp_path, effort):
    result = trial(tmp_path, perceptron(), DATA, set_range={"x": (-10, 10), "hid*": (0, 5.1)}, effort=effort)
    first = next(op for op in result.model.operators() if op.kind == "FULLY_CONNECTED")
    assert first.inputs[0].quantization.scale == pytest.approx(20 / 255)
    assert first.outputs[0].quantization.scale == pytest.approx(5.1 / 255)


def test_an_operator_without_a_kernel_is_listed_or_refused(tmp_path):
    result = trial(tmp_path, with_sine(), DATA)
    assert result.wide == {"wave": "LiteRT has no int8 kernel for SIN"}
    assert result.sqnr > 28
    with pytest.raises(qtool.GateError, match="SIN wave"):
        qtool.quantize(with_sine(), DATA, strict=True, output=tmp_path / "strict.tflite")
    assert not (tmp_path / "strict.tflite").exists()
    assert qtool.quantize(with_sine(), DATA, strict=True, keep_float="SIN").report["ok"]


def test_a_layer_whose_input_is_mislabelled_as_integers_is_an_error_of_the_file():
    b = Builder()
    model = b.model(b.dense(b.op("GATHER", [b.weights(16, 8), b.input((1, 4), "int32")], (1, 4, 8), "int32"), 8))
    with pytest.raises(qtool.FileError, match="does not work"):
        qtool.quantize(model, np.arange(64).reshape(16, 4) % 16, effort="fast")


def test_a_layer_whose_output_is_mislabelled_is_an_error_of_the_file():
    b = Builder()
    model = b.model(b.op("NEG", [b.dense(b.input((1, 8)), 4)], dtype="bool"))
    with pytest.raises(qtool.FileError):
        qtool.quantize(model, b.samples())


def test_cut_at_makes_tensors_the_outputs():
    result = qtool.quantize(perceptron(), DATA, cut_at=["middle", "hidden"]).model
    assert [tensor.name for tensor in result.graphs[0].outputs] == ["middle", "hidden"]
    assert "TANH" not in kinds(result)
    model = perceptron()
    model.graphs[0].outputs = [op.outputs[0] for op in model.graphs[0].operators[1::-1]]
    assert litert.sqnr(*(devices.outputs(each, [DATA[0][:, None]], "litert") for each in (model, result))) > 30


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"mode": "int7"}, "at mode"),
        ({"mode": ["int8"]}, "at mode"),
        ({"colour": 1}, "colour"),
        ({"threads": 0}, "at threads"),
        ({"threads": "2"}, "at threads"),
        ({"samples": 1.5}, "at samples"),
        ({"strict": "no"}, "at strict"),
        ({"min_sqnr": "30"}, "at min_sqnr"),
        ({"min_sqnr": float("nan")}, "finite"),
        ({"keep_float": 3}, "at keep_float"),
        ({"keep_float": "nothing"}, "matches no tensor"),
        ({"cut_at": "nothing"}, "no operator"),
        ({"set_range": {"x": 3}}, "at set_range"),
        ({"set_range": {"x": (1, -1)}}, "lower one first"),
        ({"set_range": {"c1": (-1, 1)}}, "matches no float activation"),
        ({"rules": [{"tensor": "x", "precision": "int3"}]}, "at rules"),
        ({"rules": [{"tensor": "y", "precision": "uint8"}], "target": "ethos-u"}, "cannot run uint8"),
        ({"output": "model.cc"}, "qtool convert"),
        ({"set_range": {"y": (0, 1e-7)}}, "too narrow"),
        ({"ranges": 3}, "ranges"),
        ({"block_size": 32}, "--block-size"),
        ({"mode": "dynamic", "input_type": "int8"}, "full-integer"),
        ({"mode": "dynamic", "target": "tflite-micro"}, "cannot run"),
        ({"calibration": None, "mode": "int8"}, "needs real samples"),
        ({"calibration": None, "target": "ethos-u"}, "--calibration"),
        ({"calibration": None, "sequence": True}, "--calibration"),
        ({"calibration": 3}, "must be a path"),
        ({"model": b"TFL3"}, "a path or a Model"),
    ],
)
def test_wrong_options_are_usage_errors(options, words):
    with pytest.raises(qtool.UsageError, match=words):
        qtool.quantize(**{"model": perceptron(), "calibration": DATA} | options)


@pytest.mark.parametrize("options", [{"threads": 0}, {"mode": "int8"}, {"samples": "3"}])
def test_calibrate_checks_its_options(options):
    with pytest.raises(qtool.UsageError):
        qtool.calibrate(perceptron(), DATA, **options)


def test_an_output_named_as_another_frameworks_gets_a_warning(tmp_path):
    for name, count in [("model.ONNX", 1), ("model.lite", 0)]:
        report = qtool.quantize(perceptron(), output=tmp_path / name).report
        assert sum("is a .tflite model" in warning for warning in report["warnings"]) == count


def test_options_may_be_numpy_values_and_tuples(tmp_path):
    plain = {"samples": 16, "set_range": {"x": [-4, 4]}, "keep_float": ["y"]}
    fancy = {"samples": np.int64(16), "set_range": {"x": np.float32([-4, 4])}, "keep_float": ("y",)}
    assert written(tmp_path, perceptron(), DATA, **plain) == written(tmp_path, perceptron(), DATA, **fancy)


@pytest.mark.parametrize("build", [convolutional, attention])
@pytest.mark.parametrize("options", [{"effort": "best"}, {"mode": "dynamic", "effort": "best"}, {"target": "onert"}])
def test_the_model_and_data_are_left_alone_and_nothing_warns(build, options):
    def contents():
        formats.write(model, file := io.BytesIO(), "tflite")
        return file.getvalue(), data[0].tobytes()

    model, data = build(), noise_for(build(), 24)
    data[0][0] = 0
    before = contents()
    with warnings.catch_warnings(action="error"):
        qtool.quantize(model, data, **options)
        qtool.calibrate(model, data)
    assert contents() == before


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize("data", [DATA[0][:1], DATA[0][:2], DATA[0] * 0, DATA[0] * 1e-20, DATA[0] * 1e20])
def test_degenerate_data_still_gives_a_model_that_runs(data, effort):
    with warnings.catch_warnings(action="error"):
        report = qtool.quantize(perceptron(), data, effort=effort).report
    assert report["proof"] == "run"
    assert report["sqnr_db"] > 15


def test_the_summary_says_what_was_done(cli, tmp_path):
    qtool.save(with_sine(), tmp_path / "model.tflite")
    np.save(tmp_path / "data.npy", DATA[0])
    out = cli("quantize", tmp_path / "model.tflite", "--calibration", tmp_path / "data.npy").out
    assert all(words in out for words in ("model.int8.tflite", "2 int8, 1 float32", "run on LiteRT", "SIN wave"))
    assert "add --calibration DATA" in cli("quantize", tmp_path / "model.tflite").out
    assert cli("quantize", tmp_path / "model.tflite", "--data", tmp_path / "data.npy", "--strict").code == 1
    assert cli("quantize", tmp_path / "model.tflite", "--set-range", "x=1").code == 2
    assert "--calibration DATA" in cli("quantize", tmp_path / "model.tflite", tmp_path / "data.npy").err
