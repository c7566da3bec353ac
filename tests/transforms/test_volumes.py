import numpy as np
import pytest

import qtool
from qtool.runtime.litert import Program
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import kinds, trial


def video(size=(3, 3, 3), stride=(1, 1, 1), dilation=(1, 1, 1), padding="SAME", has_bias=True):
    b, sides = Builder(), np.array([7, 6, 8])
    spans = (np.array(size) - 1) * dilation + 1
    kept = -(-(sides if padding == "SAME" else sides - spans + 1) // stride)
    options = {f"stride_{axis}": each for axis, each in zip("dhw", stride, strict=True)}
    options |= {f"dilation_{axis}_factor": each for axis, each in zip("dhw", dilation, strict=True)}
    inputs = [b.input((1, *sides.tolist(), 4)), b.weights(*size, 4, 24), b.weights(24) if has_bias else None]
    result = b.op(
        "CONV_3D", inputs, (1, *kept.tolist(), 24), padding=padding, fused_activation_function="RELU", **options
    )
    return b.model(result), b.samples(16)


@pytest.mark.parametrize("padding", ["SAME", "VALID"])
@pytest.mark.parametrize(
    "form",
    [
        {},
        {"size": (1, 3, 3), "has_bias": False},
        {"size": (1, 1, 1), "stride": (2, 2, 2)},
        {"size": (4, 1, 2), "stride": (2, 1, 3)},
        {"size": (2, 3, 1), "stride": (4, 1, 1)},
        {"dilation": (3, 2, 1)},
    ],
)
def test_a_convolution_of_frames_gets_small_weights_and_computes_the_same(tmp_path, form, padding):
    result = trial(tmp_path, *video(padding=padding, **form), mode="weight-only")
    assert "CONV_3D" not in kinds(result.model)
    assert result.sqnr > 40


@pytest.mark.parametrize(
    "options", [{"mode": "int8", "effort": "normal"}, {"target": "npu"}, {"target": "tflite-micro"}]
)
def test_it_runs_in_integers(tmp_path, options):
    result = trial(tmp_path, *video(), **options)
    assert result.wide == {}
    assert result.sqnr > 30


def test_an_open_batch_stays_open(tmp_path):
    model, (clips,) = video()
    for tensor in (*model.graphs[0].inputs, *model.graphs[0].outputs):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    result = qtool.quantize(model, [clips], mode="int8").model
    with Program(result) as ours, Program(model) as exact:
        assert litert.sqnr(exact.session().run([clips[:3]]), ours.session().run([clips[:3]])) > 30


def test_one_that_is_to_stay_float_is_not_touched(tmp_path):
    assert "CONV_3D" in kinds(trial(tmp_path, *video(), keep_float="CONV_3D").model)


def test_any_other_rule_holds_for_the_new_layer(tmp_path):
    recipe = {"version": 1, "rules": [{"operator": "CONV_3D", "weights": "int4"}]}
    result = trial(tmp_path, *video(), mode="weight-only", recipe=recipe)
    assert "int4" in {tensor.dtype for tensor in result.model.tensors()}


def test_its_float_time_is_estimated_by_its_products(tmp_path):
    assert trial(tmp_path, *video(), mode="int8").report["latency"]["estimated_ratio"] < 1
