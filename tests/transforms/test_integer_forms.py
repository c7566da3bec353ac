import numpy as np
import pytest

import qtool
from qtool.transforms.channels.equalize import equalize
from qtool.transforms.legalize.gates import gate_hard_swishes, gate_swishes, note_flat_swishes
from qtool.transforms.legalize.input_scaling import fold_input_scaling
from qtool.transforms.legalize.normalizations import normalizations_as_layers
from tests.support.builder import Builder
from tests.support.devices import left_on_cpu
from tests.support.quantizing import kinds, trial
from tests.support.transforming import transformed

IMAGE = (1, 8, 8, 3)
UNEVEN = np.geomspace(0.3, 60, 12)


def swish(b, x):
    return b.op("MUL", [x, b.op("LOGISTIC", [x])])


def hard_swish(b, x):
    return b.op("HARD_SWISH", [x])


def uneven(activation):
    b = Builder()
    y = activation(b, b.conv(b.input(IMAGE), 12, weights=b.weights(12, 3, 3, 3) * UNEVEN[:, None, None, None]))
    y = b.depthwise(y, weights=b.random.normal(size=(1, 3, 3, 12)) / UNEVEN / 3)
    return b.model(b.conv(y, 4)), b.samples(96)


@pytest.mark.parametrize("activation", [swish, hard_swish])
def test_a_gate_computes_the_same_and_lets_equalization_pass(activation):
    def gate_and_equalize(model, stats):
        note_flat_swishes(model, stats, "float32")
        assert gate_swishes(model, stats, set()) or gate_hard_swishes(model, stats, set(), lambda _: True)
        equalize(model, stats)

    model, data = uneven(activation)
    result, stats = transformed(model, gate_and_equalize, data, whole=True)
    highs = stats.channels[next(op for op in result.operators() if op.kind == "MUL").outputs[0]][1]
    assert kinds(result).count("DEPTHWISE_CONV_2D") == 2
    assert highs.max() / highs.min() < UNEVEN.max() / UNEVEN.min() / 10


@pytest.mark.parametrize("activation", [swish, hard_swish])
def test_gates_pay_on_an_npu_and_run_on_it(tmp_path, activation):
    model, data = uneven(activation)
    plain, gated = (trial(tmp_path, model, data, target="ethos-u", effort=effort) for effort in ("fast", "normal"))
    assert {"name": "gates", "kept": True} in gated.report["steps"]
    assert gated.sqnr > plain.sqnr + 10
    assert left_on_cpu(gated.model, tmp_path) == []


def test_gates_come_before_any_operator_is_left_in_float(tmp_path):
    model, data = uneven(swish)
    result = trial(tmp_path, model, data, prefer="integer", effort="normal")
    assert result.report["operators"].keys() == {"int8"}
    assert result.sqnr > trial(tmp_path, model, data, target="npu", effort="normal").sqnr - 1


def test_no_gate_is_added_where_it_gains_nothing():
    b = Builder()
    model = b.model(b.conv(hard_swish(b, b.conv(b.input(IMAGE), 12)), 4))
    assert "HARD_SWISH" in kinds(qtool.quantize(model, b.samples(96), target="ethos-u").model)


def test_the_flat_region_of_a_swish_is_left_out_of_its_range():
    model = qtool.quantize(*uneven(swish), effort="fast", mode="int8").model
    first = next(op for op in model.operators() if op.kind == "CONV_2D")
    params = first.outputs[0].quantization
    assert -10 < (-128 - params.zero_point[0]) * params.scale[0] < -7


LAYERS = {
    "padded": (lambda b, x: b.conv(x, 4), ["ADD", "CONV_2D"]),
    "pointwise": (lambda b, x: b.conv(x, 4, size=1), ["CONV_2D"]),
    "dense": (lambda b, x: b.dense(x, 4), ["FULLY_CONNECTED"]),
    "depthwise": (lambda b, x: b.depthwise(x), ["ADD", "DEPTHWISE_CONV_2D"]),
}


@pytest.mark.parametrize("name", LAYERS)
def test_an_inputs_rescaling_folds_as_far_as_that_is_exact(name):
    b, (layer, left) = Builder(), LAYERS[name]
    scaled = b.op("MUL", [b.op("SUB", [b.input(IMAGE), [1.2, 1.1, 1.0]]), [0.5, 0.6, 0.7]])
    result, _ = transformed(
        b.model(layer(b, scaled)), lambda model, stats: fold_input_scaling(model, stats, set()), whole=True
    )
    assert kinds(result) == left


def test_unlike_features_are_not_folded_into_one_scale():
    b = Builder()
    model = b.model(b.dense(b.op("MUL", [b.input((1, 3)), [1.0, 0.01, 100.0]]), 4))
    result, _ = transformed(model, lambda each, stats: fold_input_scaling(each, stats, set()), whole=True)
    assert kinds(result) == ["MUL", "FULLY_CONNECTED"]


def pre_activation(b, x, activation="RELU"):
    """As PyTorch exports a batch normalization, here with uneven channels."""
    mean, gain, offset = b.random.normal(size=(3, 1, 1, 1, 12))
    steps = b.op("MUL", [b.op("MUL", [b.op("SUB", [x, mean]), UNEVEN[::-1]], name="scaled"), gain / UNEVEN[::-1]])
    return b.op("ADD", [steps, offset], fused_activation_function=activation)


@pytest.mark.parametrize(("activation", "folds"), [("RELU", True), ("RELU6", True), ("NONE", False)])
def test_a_normalization_ahead_of_a_relu_becomes_one_layer(activation, folds):
    b = Builder()
    model = b.model(pre_activation(b, b.input((1, 4, 4, 12)), activation))
    result, _ = transformed(model, lambda graph, _: normalizations_as_layers(graph, lambda _: True, set()))
    assert kinds(result) == (["DEPTHWISE_CONV_2D"] if folds else kinds(model))


@pytest.mark.parametrize("target", ["npu", "tflite-micro"])
def test_a_normalization_that_follows_no_layer_survives_int8(tmp_path, target):
    b = Builder()
    model = b.model(b.conv(pre_activation(b, b.input((1, 8, 8, 12))), 4))
    assert trial(tmp_path, model, b.samples(), target=target).sqnr > 28


def test_a_normalization_keeps_a_step_that_the_user_names(tmp_path):
    b = Builder()
    model = b.model(b.conv(pre_activation(b, b.input((1, 8, 8, 12))), 4))
    assert "scaled" in trial(tmp_path, model, b.samples(), mode="int8", keep_float=["scaled"]).wide
