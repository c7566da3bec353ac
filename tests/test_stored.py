"""Files that version 0.1 saved must go on opening and applying. Never write stored/release-0.1 again.

The recipe is of samples/digits.tflite, at --min-sqnr 48. The rest is of three small convolutions with uneven channels,
calibrated on the digits' calibration samples and compared on the first 100 of their test samples.
"""

import base64
import json

import numpy as np
import pytest

import qtool
from qtool.model.origins import stored_origins
from tests.support import litert
from tests.support.paths import ROOT, SAMPLES
from tests.support.reports import untimed

STORED = ROOT / "tests/stored/release-0.1"
BASELINE = STORED / "tiny.baseline.json"
CALIBRATION, TEST = SAMPLES / "digits_calibration.npy", SAMPLES / "digits_test.npy"


@pytest.fixture
def tiny(tmp_path):
    """The float model and the quantized one."""
    paths = tmp_path / "tiny.tflite", tmp_path / "tiny.int8.tflite"
    for path in paths:
        path.write_bytes(base64.b64decode((STORED / f"{path.name}.base64").read_bytes()))
    return paths


def sqnr(original, quantized):
    data = [np.load(TEST)[:100]]
    return litert.sqnr(litert.run(original, data), litert.run(quantized, data))


def test_found_rules_widen_the_same_operators(tmp_path):
    digits, output = SAMPLES / "digits.tflite", tmp_path / "q.tflite"
    result = qtool.quantize(digits, CALIBRATION, recipe=STORED / "digits.recipe.json", output=output)

    wide = [(op["type"], op["precision"]) for op in result.report["wide_operators"]]
    assert wide == [("FULLY_CONNECTED", "float32"), ("SOFTMAX", "float32")]
    assert result.report["sqnr_db"] > 48
    assert result.recipe["rules"] == json.loads((STORED / "digits.recipe.json").read_text())["rules"]


def test_ranges_give_the_scales_that_their_samples_do(tiny, tmp_path):
    options = {"mode": "int8", "prefer": "integer", "effort": "fast"}
    stored = qtool.quantize(tiny[0], ranges=STORED / "tiny.ranges.json", output=tmp_path / "q.tflite", **options)
    fresh = qtool.quantize(tiny[0], CALIBRATION, **options)

    scales = [
        [
            tensor.quantization.scale.item()
            for tensor in model.tensors()
            if tensor.quantization and not tensor.is_constant
        ]
        for model in (stored.model, fresh.model)
    ]
    assert len(scales[0]) == 4
    assert scales[0] == pytest.approx(scales[1], rel=1e-4)
    assert sqnr(tiny[0], tmp_path / "q.tflite") > 10


def test_a_baseline_passes_its_own_model_and_fails_a_worse_one(cli, tiny, tmp_path):
    qtool.quantize(tiny[0], CALIBRATION, output=tmp_path / "worse.tflite", effort="fast", prefer="integer")
    flags = ("--data", TEST, "--samples", 100, "--baseline", BASELINE, "--json")

    same, worse = (cli("compare", tiny[0], model, *flags) for model in (tiny[1], tmp_path / "worse.tflite"))
    assert (same.code, untimed(same.report)["warnings"], worse.code) == (0, [], 1)
    assert {gate["ok"] for gate in same.report["gates"]} == {True}


def test_origins_undo_the_scaling_of_channels(tiny):
    assert any(origin.factors is not None for origin in stored_origins(qtool.load(tiny[1])).values())
    now, then = qtool.compare(*tiny, np.load(TEST)[:100]), json.loads(BASELINE.read_text())

    assert now["traces"][0]["matching"] == "origins"
    found, saved = ({row["name"]: min(row["sqnr_db"], 100) for row in report["tensors"]} for report in (now, then))
    assert found == pytest.approx(saved, abs=0.5)
    assert sqnr(*tiny) == pytest.approx(then["sqnr_db"], abs=0.5)
    assert qtool.check(tiny[1])["ok"]
