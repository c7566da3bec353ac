"""A detector's scores saturate where 8 bits over all their logits would cost it boxes."""

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder

SIDE = 8


def detector(depth):
    """Each pixel is an anchor. Its logit is ten times its red, less `depth` times its green."""
    b = Builder()
    x = b.input((1, SIDE, SIDE, 3))
    boxes = b.conv(x, 4, size=1, weights=np.zeros((4, 1, 1, 3)), bias=np.array([0.0, 0, 4, 4]))
    scores = b.conv(x, 1, size=1, weights=np.reshape([10.0, -depth, 0], (1, 1, 1, 3)), bias=np.array([-5.0]))
    return b.model(*(b.op("RESHAPE", [y, [1, SIDE**2, -1]], (1, SIDE**2, y.shape[-1])) for y in (boxes, scores)))


def photos():
    random = np.random.default_rng(0)
    pixels = random.integers(0, 256, (64, SIDE, SIDE, 3)).astype("f") / 255
    pixels[..., 1] = random.random((64, SIDE, SIDE)) > 0.1
    return pixels


def saturates(report):
    return any(each["code"] == "task-flags" and "--logits 1" in each["message"] for each in report["diagnostics"])


@pytest.mark.parametrize("options", [{"target": "npu"}, {"mode": "int8"}, {"mode": "int8", "effort": "fast"}], ids=str)
def test_wide_logits_saturate_as_with_the_flag(options):
    model, data = detector(1270), photos()
    result = qtool.quantize(model, data, **options)
    assert saturates(result.report)
    assert qtool.compare(model, result.model, data)["task"]["figures"]["ap50"] > 95
    told = qtool.quantize(model, data, logits=1, **options)
    assert not saturates(told.report)
    assert told.report["sqnr_db"] == result.report["sqnr_db"]


def test_the_raw_values_stay_where_a_goal_is_set_on_them():
    model, data = detector(1270), photos()
    result = qtool.quantize(model, data, target="npu", min_sqnr=30)
    assert not saturates(result.report)
    assert qtool.compare(model, result.model, data)["task"]["figures"]["ap50"] < 90


def test_the_raw_values_stay_where_a_rule_names_them():
    model = detector(1270)
    layer, scores = [op.name for op in model.operators() if op.kind == "CONV_2D"][1], model.graphs[0].outputs[1].name
    for rule in ({"keep_float": layer}, {"set_range": {scores: (-1300, 6)}}):
        assert not saturates(qtool.quantize(model, photos(), mode="int8", **rule).report)


def test_the_scores_are_told_from_an_output_that_has_their_position_as_its_name():
    model, data = detector(1270), photos()
    model.graphs[0].outputs[0].name, model.graphs[0].outputs[1].name = "1", "2"
    result = qtool.quantize(model, data, mode="int8")
    assert any("--logits 2" in warning for warning in result.report["warnings"])
    assert qtool.compare(model, result.model, data)["task"]["figures"]["ap50"] > 95


def test_the_raw_values_stay_where_that_costs_nothing():
    assert not saturates(qtool.quantize(detector(10), photos(), target="npu").report)
    assert not saturates(qtool.quantize(detector(1270), photos()).report)
