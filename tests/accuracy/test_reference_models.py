"""The figures promised for the reference models, by a judge that shares no code with qtool."""

import json
import runpy

import pytest

from tests.support.paths import SHARED

TRAPS = sorted(case.parent.name for case in SHARED.glob("traps/*/case.json")) or ["absent"]


@pytest.fixture
def score(shared, cli, tmp_path):
    judge = runpy.run_path(str(shared / "judge.py"))

    def quantize_and_score(case, *flags, calibrated=True):
        judge["unpack"](shared / case, tmp_path)
        data = ["--calibration", tmp_path / "calib.npz"] * calibrated
        outcome = cli("quantize", tmp_path / "model.tflite", "--output", tmp_path / "out.tflite", *data, *flags)
        assert outcome.code == 0, outcome.err
        found = judge["score"](shared / case, tmp_path / "out.tflite")
        return found | {"wide": {*found["float_ops"], *found["int16_ops"]}}

    return quantize_and_score


@pytest.mark.parametrize("name", TRAPS)
def test_trap(shared, score, name):
    about = json.loads((shared / "traps" / name / "case.json").read_text())
    found = score(f"traps/{name}", "--prefer", "integer", *about.get("flags", ()))
    assert found["sqnr_db"] >= about["min_sqnr_db"]
    assert found["wide"] <= set(about["may_stay_wide"])


@pytest.mark.parametrize(
    ("name", "effort", "figure"),
    [
        ("kws", "fast", 27),
        ("kws", "normal", 32.5),
        ("resnet8", "fast", 20.5),
        ("resnet8", "normal", 28),
        ("kws_hybrid", "normal", 26),
        ("mnist_lstm", "normal", 35),
    ],
)
def test_wholly_int8(score, name, effort, figure):
    found = score(f"corpus/{name}", "--effort", effort, "--prefer", "integer")
    assert found["sqnr_db"] >= figure
    assert not found["wide"]


def test_int16_activations(score):
    found = score("corpus/kws", "--mode", "int16")
    assert found["sqnr_db"] >= 36.2
    assert not found["float_ops"]


def test_resnet8_without_data_or_flags(score):
    found = score("corpus/resnet8", calibrated=False)
    assert found["sqnr_db"] >= 26.3
    assert found["bytes"] < 110_000
