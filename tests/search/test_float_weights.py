"""Float weights come last, and go only to the layers that int8 weights fail."""

import numpy as np
import pytest

import qtool


@pytest.fixture
def case(b, trial):
    """Large layers that int8 suits, and a small head in which a nearly silent input has huge weights."""
    x = b.input((1, 128))
    for _ in range(6):
        x = b.dense(x, 128, weights=np.linalg.qr(b.weights(128, 128))[0])
    gains = np.where(np.arange(32), 1, 1e-3 / 4)
    features = b.op("TANH", [b.dense(x, 32, weights=b.weights(32, 128) * gains[:, None], bias=np.zeros(32))])
    return trial(b.dense(features, 16, weights=b.weights(16, 32) / gains, name="head"))


def float_layers(verdict):
    wide = verdict.report["wide_operators"]
    return {op["name"] for op in wide if (op["type"], op["precision"]) == ("FULLY_CONNECTED", "float32")}


@pytest.mark.parametrize("options", [{}, {"min_sqnr": 30}, {"max_bytes": 140_000}, {"min_sqnr": 30, "weights": "int4"}])
def test_a_small_head_stays_float_and_the_file_small(case, options):
    narrow = case.quantize(mode="weight-only", allow_broken=True)
    assert narrow.sqnr < 15
    verdict = case.quantize(**options)
    assert verdict.sqnr > 30
    assert "head" in float_layers(verdict)
    assert verdict.report["output"]["bytes"] < 1.2 * narrow.report["output"]["bytes"]


def test_int4_goes_to_int8_before_any_weights_are_float(b, trial):
    x = b.input((1, 64))
    for _ in range(6):
        x = b.dense(x, 64, weights=np.linalg.qr(b.weights(64, 64))[0])
    verdict = trial(x).quantize(weights="int4", min_sqnr=30)
    assert verdict.sqnr > 29
    assert not float_layers(verdict)


def test_a_recipe_repeats_a_goal_that_needed_nothing_widened(case):
    first = qtool.quantize(case.model, case.calibration, min_sqnr=-10)
    again = qtool.quantize(case.model, case.calibration, recipe=first.recipe, allow_broken=True)
    assert again.report["operators"] == first.report["operators"]
