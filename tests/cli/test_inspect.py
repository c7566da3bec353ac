import numpy as np
import pytest

import qtool
from qtool.model import ArrayBuffer, Quantization, Tensor
from qtool.model.dtypes import pack_int4
from qtool.model.names import short_names
from tests.support.builder import Builder
from tests.support.paths import SAMPLES

LONG_NAME = "[bold]block/" * 12 + "\x1b[2Jend"
CODES = np.arange(-8, 8).repeat(8).reshape(2, 64)


def saved(tmp_path, weights):
    builder = Builder()
    qtool.save(builder.model(builder.dense(builder.input((1, 64)), 2, weights=weights)), tmp_path / "m.tflite")
    return tmp_path / "m.tflite"


@pytest.mark.parametrize("name", ["digits.tflite", "digits.circle"])
def test_a_model_is_listed_in_full(cli, name):
    model, report = qtool.load(SAMPLES / name), cli("inspect", SAMPLES / name, "--json").report
    assert (report["format"], report["bytes"]) == (name[7:], (SAMPLES / name).stat().st_size)
    assert [op["type"] for op in report["graphs"][0]["operators"]] == [op.kind for op in model.operators()]
    text = cli("inspect", SAMPLES / name).out
    assert all(name in text for name in short_names(model).values())


def test_long_names_are_shortened_to_fit_80_columns(cli, tmp_path, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(tmp_path)
    weights = Tensor(LONG_NAME, (2, 64), data=ArrayBuffer(np.float32(CODES * 1.2345e-5)))
    path = saved(tmp_path, weights).name
    listing, tensor = cli("inspect", path).out, cli("inspect", "tensor", path, LONG_NAME).out
    assert max(map(len, listing.splitlines())) <= 80
    assert [line for line in tensor.splitlines() if len(line) > 80] == [ascii(LONG_NAME)[1:-1]]
    short = cli("inspect", "tensor", path, LONG_NAME, "--json").report["short_name"]
    assert short in listing
    assert cli("inspect", "tensor", path, short).out == tensor


@pytest.mark.parametrize(
    ("dtype", "scale", "block_size", "shown"),
    [
        ("int8", [0.5], 0, "scale 0.5 zp 0"),
        ("int8", [0.5, 2], 0, "scale 0.5..2 zp 0 axis 0"),
        ("int4", [[0.5, 1], [2, 4]], 32, "scale 0.5..4 zp 0 blocks of 32"),
    ],
)
def test_quantized_weights(cli, tmp_path, dtype, scale, block_size, shown):
    parameters = Quantization(np.float32(scale), np.zeros(np.shape(scale), np.int64), 0, block_size)
    stored = pack_int4(CODES) if dtype == "int4" else CODES.astype(dtype)
    path = saved(tmp_path, Tensor("w", (2, 64), dtype, ArrayBuffer(stored), parameters))
    real = CODES * np.repeat(scale, CODES.size // np.size(scale)).reshape(CODES.shape)
    report = cli("inspect", "tensor", path, "w", "--json").report
    figures = [report["statistics"][key] for key in ("min", "max", "mean", "std")]
    assert figures == pytest.approx([real.min(), real.max(), real.mean(), real.std()])
    assert report["codes"] == {"min": -8, "max": 7, "used": 16, "available": 16 if dtype == "int4" else 256}
    assert shown in cli("inspect", path).out
    assert "16 of" in cli("inspect", "tensor", path, "w").out


def test_float_weights_get_a_forecast_that_rounding_bears_out(cli, tmp_path):
    weights = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32) * np.float32([[1], [100]])
    report = cli("inspect", "tensor", saved(tmp_path, weights), "1", "--json").report
    (forecast,) = [f for f in report["if_quantized"] if (f["dtype"], f["axis"]) == ("int8", 0)]
    scale = np.abs(weights).max(axis=1, keepdims=True) / 127
    error = weights - np.round(weights / scale) * scale
    assert forecast["scale"] == pytest.approx(scale.ravel())
    assert forecast["sqnr_db"] == pytest.approx(10 * np.log10(np.sum(weights**2) / np.sum(error**2)), abs=0.01)
    assert forecast["max_error"] == pytest.approx(np.abs(error).max(), rel=1e-3)


def test_an_activation_has_parameters_but_no_values(cli):
    alias = next(iter(qtool.load(SAMPLES / "digits.tflite").signatures[0].inputs))
    report = cli("inspect", "--json", "tensor", SAMPLES / "digits.tflite", alias).report
    assert (report["kind"], report["statistics"], len(report["read_by"])) == ("activation", None, 1)


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (np.float32([1, np.nan, -np.inf, 0, 5]), {"nan": 1, "infinite": 1, "zeros": 1, "mean": 2}),
        (np.float16([np.nan]), {"min": None, "histogram": None}),
        (np.float64([-1.7e308, 1.7e308]), {"mean": 0, "std": 1.7e308}),
        (np.float32([-3.4e38, 3.4e38]), {"mean": 0}),
        (np.float64([5e-324, 1e-323]), {"count": 2}),
        (np.float32(2.5), {"count": 1, "std": 0, "histogram": {"edges": [2.5, 2.5], "counts": [1]}}),
        (np.zeros((0, 3)), {"count": 0, "min": None}),
        (np.uint64([0, 2**64 - 1]), {"max": 2**64 - 1}),
        (np.array([True, True, False]), {"histogram": {"edges": [0, 1, 2], "counts": [1, 2]}}),
        (np.complex64([3 + 4j]), {"max": 5}),
        (np.asfortranarray(np.arange(6, dtype=">i2").reshape(2, 3)), {"mean": 2.5}),
    ],
)
def test_array_files(cli, tmp_path, values, expected):
    np.save(tmp_path / "a.npy", values)
    statistics = cli("inspect", "tensor", tmp_path / "a.npy", "--json").report["statistics"]
    assert {key: statistics[key] for key in expected} == expected
    assert cli("inspect", "tensor", tmp_path / "a.npy").code == 0


def test_archives_and_text(cli, tmp_path):
    np.savez(tmp_path / "a.npz", first=[1], second=[2])
    (tmp_path / "a.h").write_text("const int a[] = {1, 2};")
    for arguments in ([tmp_path / "a.npz", "second"], [tmp_path / "a.npz", "1"], [tmp_path / "a.h"]):
        assert cli("inspect", "tensor", *arguments, "--json").report["statistics"]["max"] == 2
    assert "first, second" in cli("inspect", "tensor", tmp_path / "a.npz").err


def test_a_tensor_that_is_not_there(cli, tmp_path):
    path = saved(tmp_path, None)
    for arguments, message in [((), "name or index"), (("connected",), "'fully_connected0'?"), (("99",), "no tensor")]:
        outcome = cli("inspect", "tensor", path, *arguments)
        assert outcome.code == 2
        assert message in outcome.err


def test_real_circle_files(cli, shared):
    for path in (shared / "circle").glob("*.circle"):
        tensors = cli("inspect", path, "--json").report["graphs"][0]["tensors"]
        for tensor in {(t["dtype"], t["kind"]): t for t in tensors}.values():
            assert cli("inspect", "tensor", path, tensor["index"], "--json").report["name"] == tensor["name"]
