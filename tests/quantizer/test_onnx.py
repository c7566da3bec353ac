import os
import shutil
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import onnx.parser
import pytest
from PIL import Image

import qtool
from qtool.api.onnx import converted
from qtool.api.onnx.parity import _agrees
from qtool.data import DataOptions, open_data
from tests.support.builder import Builder
from tests.support.programs import program

RANDOM = np.random.default_rng(0)
WEIGHTS = RANDOM.normal(size=(5, 3, 3, 3)).astype(np.float32)
SAMPLES = RANDOM.normal(size=(12, 3, 6, 8)).astype(np.float32)


def save_onnx(text, weights, **options):
    model = onnx.parser.parse_model(f'<ir_version: 8, opset_import: ["" : 17]> {text}')
    model.graph.initializer.extend(onnx.numpy_helper.from_array(values, name) for name, values in weights.items())
    onnx.save(model, "model.onnx", **options)


def save_convolution(shape="1,3,6,8", **options):
    text = f"g (float[{shape}] x) => (float[N,5,H,W] y) {{ y = Conv<pads=[1,1,1,1]>(x, w) }}"
    save_onnx(text, {"w": WEIGHTS}, **options)


def converter(weights=WEIGHTS, shape=(1, 6, 8, 3), last_line=""):
    """Behaves as onnx2tf does: it spoils its input, and writes a model with the channels last."""
    b = Builder()
    y = b.conv(b.input(shape, name="x"), 5, weights=weights.transpose(0, 2, 3, 1), bias=np.zeros(5))
    qtool.save(b.model(y), "made.tflite")
    script = 'echo "$@" > words; ls "$(dirname "$2")" > files; echo > "$2"; mkdir "$4"'
    Path("onnx2tf").write_text(f'#!/bin/sh\n{script}\ncp made.tflite "$4/model_float32.tflite"\n{last_line}\n')
    Path("onnx2tf").chmod(0o755)
    return "--converter", "./onnx2tf"


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    shutil.which("sh") or pytest.skip("needs a POSIX shell")
    monkeypatch.chdir(tmp_path)
    save_convolution()
    np.save("samples.npy", SAMPLES)


def test_it_is_quantized_and_compared_and_stays_as_it_was(cli):
    before, flags = Path("model.onnx").read_bytes(), ("--data", "samples.npy", *converter(), "--json")
    report = cli("quantize", "model.onnx", *flags, "--save-recipe", "recipe.json").report
    compared = cli("compare", "model.onnx", "model.int8.tflite", *flags).report

    assert Path("model.onnx").read_bytes() == before
    assert report["input"] == {"path": "model.onnx", "bytes": len(before)}
    assert min(report["sqnr_db"], compared["sqnr_db"]) > 30
    assert "converter" not in Path("recipe.json").read_text()
    for each in (report, compared):
        assert "input 'x' changed from [1, 3, 6, 8] in ONNX to [1, 6, 8, 3]" in str(each["warnings"])
        assert "output 'y' changed from [1, 5, 6, 8] in ONNX to [1, 6, 8, 5]" in str(each["warnings"])


def test_every_form_of_data_arrives_in_the_new_layout():
    model, _ = converted("model.onnx", {"converter": converter()[1]})
    pixels = RANDOM.integers(256, size=(1, 3, 6, 8)).astype(np.float32)
    moved = pixels.transpose(0, 2, 3, 1)
    pixels.tofile("flat.bin")
    np.savetxt("flat.csv", pixels.reshape(1, -1), delimiter=",")
    Image.fromarray(moved[0].astype(np.uint8)).save("photo.png")
    mean = (10, 20, 30)
    for data in (pixels, moved, {"x": pixels}, iter(pixels), "flat.bin", "flat.csv", "photo.png"):
        (samples,) = open_data(model, data, DataOptions(mean=mean, std=2))
        np.testing.assert_array_equal(samples[0][0], (moved - mean) / 2)
    assert not samples.frame.layout.channels_first


def test_a_layout_that_the_shapes_do_not_show_is_found_by_the_values():
    save_convolution("1,3,3,3")
    model, _ = converted("model.onnx", {"converter": converter(shape=(1, 3, 3, 3))[1]})
    assert model.conversion.inputs["x"].axes == (0, 2, 3, 1)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"weights": WEIGHTS * 1.01}, "is wrong: its output 'y' differs from ONNX Runtime's by up to"),
        ({"weights": WEIGHTS[::-1]}, "is wrong: its output 'y' differs"),
        ({"shape": (1, 6, 6, 3)}, "is wrong: its inputs have the shapes"),
        ({"last_line": 'echo no > "$4/model_float32.tflite"'}, "is wrong: this is not a TFLite"),
        ({"last_line": 'rm -r "$4"'}, "wrote no float32 model"),
        ({"last_line": "echo No such operator >&2; exit 1"}, "No such operator"),
    ],
)
def test_a_failed_or_wrong_conversion_writes_nothing(cli, fault, message):
    outcome = cli("quantize", "model.onnx", "-o", "out.tflite", *converter(**fault))
    assert (outcome.code, os.path.exists("out.tflite")) == (3, False)
    assert "model.onnx: " in outcome.err
    assert message in outcome.err


def test_a_sample_on_which_the_original_magnifies_rounding_decides_nothing():
    """Only negative inputs reach a sine that no two runtimes compute alike."""
    text = """g (float[1,3,6,8] x) => (float[1,5,6,8] y) {
        low = Min(x, zero)  fast = Mul(low, large)  noise = Sin(fast)  sum = Add(x, noise)
        y = Conv<pads=[1,1,1,1]>(sum, w) }"""
    save_onnx(text, {"w": WEIGHTS, "zero": np.array(0, np.float32), "large": np.array(1e7, np.float32)})
    assert converted("model.onnx", {"converter": converter()[1]})[0].conversion
    with pytest.raises(qtool.FileError, match="differs"):
        converted("model.onnx", {"converter": converter(WEIGHTS * 1.01)[1]})


@pytest.mark.parametrize(("factor", "is_right"), [(1, True), (1.01, False)])
def test_a_mask_that_hides_every_token_decides_nothing(factor, is_right):
    """PyTorch's attention guards such a row, and onnx2tf drops the guard."""
    text = """g (float[1,8] x, int32[1,8] mask) => (float[1,8] y) {
        seen = Cast<to=1>(mask)  any = ReduceMax(seen)  y = Mul(x, any) }"""
    save_onnx(text, {})
    flags, b = converter(), Builder()
    x, _ = b.input((1, 8), name="x"), b.input((1, 8), name="mask", dtype="int32")
    qtool.save(b.model(b.op("MUL", [x, float(factor)], name="y")), "made.tflite")

    with nullcontext() if is_right else pytest.raises(qtool.FileError, match="differs"):
        assert converted("model.onnx", {"converter": flags[1]})[0].conversion


def test_wrong_scores_do_not_hide_behind_large_boxes():
    rows = RANDOM.uniform(size=(1, 100, 5)) * [640, 640, 640, 640, 0.3]
    assert _agrees(rows, rows * (1 + 1e-6), 1e-3, ranks_rows=False)
    assert not _agrees(rows, rows * [1, 1, 1, 1, 2], 1e-3, ranks_rows=False)


def test_a_sigmoid_that_sees_nothing_may_be_off_by_its_own_error_and_no_more():
    faint = np.r_[2e-4, np.full(999, 1e-9)]
    assert _agrees(faint, faint + 1e-7, 1e-3, ranks_rows=False)
    assert not _agrees(faint, faint * 1.1, 1e-3, ranks_rows=False)
    assert not _agrees(faint / 1e3, faint * 0, 1e-3, ranks_rows=False)


@pytest.mark.parametrize(("shift", "is_right"), [(-14.5, True), (-4.0, False)])
def test_a_sigmoid_that_is_all_within_the_original_s_own_error_tells_nothing(shift, is_right):
    save_onnx(
        "g (float[1,64] x) => (float[1,64] y) { t = Tanh(x) s = Add(t, shift) y = Sigmoid(s) }",
        {"shift": np.float32([-14.5])},
    )
    flags, b = converter(), Builder()
    logits = b.op("ADD", [b.op("TANH", [b.input((1, 64), name="x")]), shift])
    qtool.save(b.model(b.op("LOGISTIC", [logits], name="y")), "made.tflite")

    with nullcontext() if is_right else pytest.raises(qtool.FileError, match="differs"):
        assert converted("model.onnx", {"converter": flags[1]})[0].conversion


def test_a_scalar_may_get_an_axis():
    save_onnx("g (float[1,4] x, float gain) => (float[1,4] y) { y = Mul(x, gain) }", {})
    flags, b = converter(), Builder()
    qtool.save(b.model(b.op("MUL", [b.input((1, 4), name="x"), b.input((1,), name="gain")])), "made.tflite")
    assert converted("model.onnx", {"converter": flags[1]})[0].conversion.inputs["gain"].shape == ()


def test_only_ranked_rows_may_change_places():
    rows = RANDOM.uniform(size=(1, 100, 6))
    assert _agrees(rows, rows[:, ::-1], 1e-3, ranks_rows=True)
    assert not _agrees(rows, rows[:, ::-1], 1e-3, ranks_rows=False)
    assert not _agrees(rows, rows[..., ::-1], 1e-3, ranks_rows=True)


def test_a_missing_converter_gets_the_command_that_installs_it(cli, monkeypatch):
    monkeypatch.setenv("PATH", ".")
    outcome = cli("quantize", "model.onnx")
    assert outcome.code == 3
    assert "uv tool install --python 3.12 onnx2tf" in outcome.err


def test_a_dynamic_shape_is_asked_for_and_passed_on(cli):
    save_convolution("N,3,H,8")
    command = ("convert", "model.onnx", "-o", "float.tflite", *converter())
    assert "--input-shape x=1,3,N,8" in cli(*command).err
    assert "in the ONNX model's order" in cli(*command, "--input-shape", "x=1,6,8,3").err
    assert cli(*command, "--input-shape", "x=1,3,6,8", "--json").report["input"]["format"] == "onnx"
    assert Path("words").read_text().endswith("-ois x:1,3,6,8\n")


def test_weights_in_a_file_of_their_own_go_along_and_count(cli):
    save_convolution(save_as_external_data=True, location="weights.data", size_threshold=0)
    report = cli("quantize", "model.onnx", *converter(), "--json").report
    assert Path("files").read_text().split() == ["model.onnx", "weights.data"]
    assert report["input"]["bytes"] == os.path.getsize("model.onnx") + WEIGHTS.nbytes


def test_a_cut_off_file_is_refused(cli):
    Path("model.onnx").write_bytes(Path("model.onnx").read_bytes()[:200])
    assert "ONNX Runtime cannot load" in cli("quantize", "model.onnx", *converter()).err


def test_explore_converts_once():
    report = qtool.explore("model.onnx", converter=converter(last_line="echo run >> runs")[1], test=SAMPLES)
    assert Path("runs").read_text() == "run\n"
    assert "model.onnx --converter ./onnx2tf" in report["candidates"][0]["command"]


@pytest.mark.runtimes
def test_the_real_converter(cli):
    text = """g (float[N,3,H,8] x, float[N,7,5] steps) => (float[N,5,H,8] y, float[N,7,5] z) {
        y = Conv<pads=[1,1,1,1]>(x, w)  z = MatMul(steps, m) }"""
    weights = {"w": WEIGHTS, "m": RANDOM.normal(size=(5, 5)).astype(np.float32)}
    save_onnx(text, weights, save_as_external_data=True, location="weights.data", size_threshold=0)
    np.savez("samples.npz", x=SAMPLES, steps=RANDOM.normal(size=(12, 7, 5)))
    before = Path("model.onnx").read_bytes()
    flags = ("--converter", program("onnx2tf", "onnx2tf"), "--input-shape", "x=1,3,6,8")

    report = cli("quantize", "model.onnx", "--calibration", "samples.npz", *flags, "--json").report

    assert report["sqnr_db"] > 30
    assert Path("model.onnx").read_bytes() == before
    assert [each.shape for each in qtool.load("model.int8.tflite").graphs[0].inputs] == [(1, 6, 8, 3), (1, 7, 5)]
