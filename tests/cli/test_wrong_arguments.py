"""Arguments that would lose a file, or give one that nothing reads, from the command line and from Python."""

import json
import shutil

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder
from tests.support.paths import SAMPLES

MODEL, DATA = SAMPLES / "digits.tflite", SAMPLES / "digits_calibration.npy"
FEW = {"samples": 8, "effort": "fast"}


@pytest.fixture
def contents(tmp_path, monkeypatch):
    """Fills the working folder, and gives a function that reads all of it."""
    monkeypatch.chdir(tmp_path)
    shutil.copy(MODEL, "m.tflite")
    shutil.copy(DATA, "d.npy")
    (tmp_path / "r.json").write_text(json.dumps({"version": 1, "calibration": "d.npy"}))
    (tmp_path / "sub").mkdir()
    return lambda: {path.name: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}


@pytest.mark.parametrize(
    ("line", "code"),
    [
        ("quantize m.tflite -o out.tflite --save-recipe out.tflite", 2),
        ("quantize m.tflite -o out.tflite --save-recipe sub/../out.tflite", 2),
        ("quantize m.tflite --save-recipe m.dynamic.tflite", 2),
        ("quantize m.tflite --recipe r.json --save-recipe r.json", 2),
        ("quantize m.tflite --recipe r.json --save-recipe d.npy", 3),
        ("quantize m.tflite --recipe r.json -o r.json", 3),
        ("quantize m.tflite -o ./m.tflite", 3),
        ("calibrate m.tflite d.npy -o d.npy", 3),
        ("convert m.tflite -o m.tflite", 3),
        ("compare m.tflite m.tflite --data d.npy --html d.npy", 3),
        ("compare m.tflite m.tflite --data d.npy --html out --junit out", 2),
        ("explore m.tflite --html m.tflite", 3),
    ],
)
def test_no_file_is_read_and_written_or_written_twice(cli, contents, line, code):
    before, outcome = contents(), cli(*line.split())
    assert (outcome.code, contents()) == (code, before)
    assert "never writes over" in outcome.err or "same path" in outcome.err


def test_python_keeps_its_recipe_too(contents):
    before = contents()
    with pytest.raises(qtool.FileError, match="never writes over"):
        qtool.quantize("m.tflite", recipe="r.json", output="r.json")
    assert contents() == before


@pytest.mark.parametrize(
    ("target", "name"), [("tflite-micro", "q.circle"), ("litert", "q.CIRCLE"), ("onert-micro", "q.tflite")]
)
def test_a_format_that_the_target_cannot_read_is_refused(cli, contents, target, name):
    before, outcome = contents(), cli("quantize", "m.tflite", "--data", "d.npy", "--target", target, "-o", name)
    assert (outcome.code, contents()) == (2, before)
    assert f"End {name} in ." in outcome.err


def test_without_an_extension_the_target_picks_the_format():
    assert qtool.quantize(SAMPLES / "digits.circle", target="litert").model.format == "tflite"


def test_numpy_types_name_port_types():
    result = qtool.quantize(MODEL, DATA, input_type=np.int8, output_type=np.dtype("uint8"), progress=None, **FEW)
    graph = result.model.graphs[0]
    assert (graph.inputs[0].dtype, graph.outputs[0].dtype) == ("int8", "uint8")
    assert json.loads(json.dumps(result.recipe))["input_type"] == "int8"


def test_calibrate_takes_no_progress():
    assert qtool.calibrate(MODEL, DATA, samples=8, progress=None)["samples"] == 8


@pytest.mark.parametrize(
    ("call", "words"),
    [
        (lambda: qtool.quantize(MODEL, DATA, input_type=np.int64), "input_type"),
        (lambda: qtool.quantize(MODEL, progress=True), "progress must be"),
        (lambda: qtool.compare(MODEL, MODEL, DATA, progress="bar"), "progress must be"),
        (lambda: qtool.quantize(MODEL, recipe=["r.json"]), "recipe must be"),
        (lambda: qtool.save("out.tflite", qtool.load(MODEL)), "a Model first"),
        (lambda: qtool.save(qtool.quantize(MODEL), "out.tflite"), "result.model"),
        (lambda: qtool.save(qtool.load(MODEL), None), "by its path"),
        (lambda: qtool.load(MODEL.read_bytes()), "by its path"),
        (lambda: qtool.check(None), "by its path"),
    ],
)
def test_an_argument_of_the_wrong_type_is_a_usage_error(contents, call, words):
    before = contents()
    with pytest.raises(qtool.UsageError, match=words):
        call()
    assert contents() == before


def test_a_goal_out_of_reach_advises_only_modes_of_the_target():
    b = Builder()
    model, data = b.model(b.dense(b.input((1, 8)), 8)), b.samples(16)
    messages = {}
    for target in ("litert", "tflite-micro"):
        with pytest.raises(qtool.GateError, match="out of reach") as failure:
            qtool.quantize(model, data, target=target, min_sqnr=199, effort="fast")
        messages[target] = str(failure.value)
    assert "--mode float16" in messages["litert"]
    assert "--mode" not in messages["tflite-micro"]
