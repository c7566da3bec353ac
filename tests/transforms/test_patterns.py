"""Exporters' decompositions, in the spellings of litert-torch, onnx2tf and Keras."""

import math

import numpy as np
import pytest

import qtool
from qtool.plan import prepare
from qtool.runtime.probe import run_part
from qtool.transforms.editing import resized
from qtool.transforms.patterns.adaptive_pool import ADAPTIVE_POOL
from qtool.transforms.patterns.curves import ACTIVATIONS
from qtool.transforms.patterns.matcher import Context, replace_patterns
from qtool.transforms.patterns.unit_length import UNIT_LENGTH
from tests.support.builder import Builder
from tests.support.devices import fidelity, left_on_cpu
from tests.support.quantizing import kinds, noise_for
from tests.support.transforming import transformed

IMAGE = (1, 5, 7, 4)
SLOPES = np.array([0.1, -0.3, 0.5, 1.2])


def where(b, comparison, x, limit, chosen, otherwise):
    return b.op("SELECT", [b.op(comparison, [x, limit], dtype="bool"), chosen, otherwise])


def prelu_by_select(b, x):
    return where(b, "GREATER", x, 0.0, x, b.op("MUL", [x, SLOPES]))


def prelu_by_relus(b, x, slopes=SLOPES):
    negative = b.op("MUL", [x, -1.0], fused_activation_function="RELU")
    return b.op("SUB", [b.op("RELU", [x]), b.op("MUL", [negative, slopes])])


def prelu_by_abs(b, x):
    negative = b.op("MUL", [b.op("SUB", [x, b.op("ABS", [x])]), SLOPES / 2])
    return b.op("ADD", [negative, b.op("RELU", [x])])


def elu(b, x):
    return where(b, "GREATER_EQUAL", x, 0.0, x, b.op("SUB", [b.op("EXP", [x]), 1.0]))


def selu(b, x):
    negative = b.op("MUL", [b.op("SUB", [b.op("EXP", [x]), 1.0]), 1.7581])
    return where(b, "LESS", x, 0.0, negative, b.op("MUL", [x, 1.0507]))


def softplus(b, x, beta=1.0):
    z = b.op("MUL", [x, beta])
    smooth = b.op("MUL", [b.op("LOG", [b.op("ADD", [b.op("EXP", [z]), 1.0])]), 1 / beta])
    return where(b, "GREATER", z, 20.0, x, smooth)


def mish(b, x):
    return b.op("MUL", [x, b.op("TANH", [softplus(b, x)])])


def hard_swish(b, x):
    gate = b.op("ADD", [x, 3.0], fused_activation_function="RELU6")
    return b.op("MUL", [b.op("MUL", [x, gate]), 1 / 6])


def gelu_by_tanh(b, x):
    inner = b.op("ADD", [x, b.op("MUL", [b.op("POW", [x, 3.0]), 0.044715])])
    gate = b.op("ADD", [b.op("TANH", [b.op("MUL", [inner, math.sqrt(2 / math.pi)])]), 1.0])
    return b.op("MUL", [b.op("MUL", [x, 0.5]), gate])


def clamp_by_select(b, x):
    raised = b.op("RELU", [x])
    return where(b, "GREATER", raised, 1.5, np.full(x.shape, 1.5), raised)


def normalize(b, x, axis=3, epsilon=1e-12):
    shape = (*x.shape[:axis], 1, *x.shape[axis + 1 :])
    size = b.op("ABS", [x])
    length = b.op("SQRT", [b.op("SUM", [b.op("MUL", [size, size]), [axis]], shape[:axis] + shape[axis + 1 :])])
    return b.op("DIV", [x, b.op("ADD", [b.op("RESHAPE", [length, shape], shape), epsilon])])


def adaptive_pool(b, x, channels_first=False, overshoot=0):
    """To 2 x 3: each row of windows is 3 high, and each column 3 wide."""
    rows, columns = np.array([0, 2])[:, None] + np.arange(3), np.array([0, 2 + overshoot, 4])[:, None] + np.arange(3)
    windows = (2, 3, 3, 3)
    parts = [
        b.op("BROADCAST_TO", [i[..., None], (*windows, 1)], (*windows, 1), "int32")
        for i in (rows[..., None, None], columns)
    ]
    indices = b.op("CONCATENATION", parts, (*windows, 2), "int32", axis=4)
    gathered = b.op("GATHER_ND", [b.op("RESHAPE", [x, (5, 7, 1, 4)], (5, 7, 1, 4)), indices], (*windows, 1, 4))
    turned = b.op("TRANSPOSE", [gathered, [4, 5, 0, 1, 2, 3]], (1, 4, *windows))
    means = b.op("MEAN", [turned, [3, 5]], (1, 4, 2, 3))
    return means if channels_first else b.op("TRANSPOSE", [means, [0, 2, 3, 1]], (1, 2, 3, 4))


def model_of(function):
    b = Builder()
    return b.model(function(b, b.input(IMAGE)))


def recognized(model, lacking=(), keep=()):
    def transform(graph, stats):
        context = Context(stats, "int8", True, True, lambda op: op.kind not in lacking, lambda _: True, run_part)
        kept = {tensor for tensor in graph.tensors if tensor.name in keep}
        replace_patterns(graph, (ADAPTIVE_POOL, UNIT_LENGTH, ACTIVATIONS), context, kept)

    result, stats = transformed(model, transform)
    assert all(op.outputs[0] in stats.ranges for op in result.operators() if op.outputs[0].dtype == "float32")
    return " ".join(kinds(result))


@pytest.mark.parametrize(
    ("function", "expected"),
    [
        (prelu_by_select, "PRELU"),
        (prelu_by_relus, "PRELU"),
        (prelu_by_abs, "PRELU"),
        (lambda b, x: prelu_by_relus(b, x, 0.2), "LEAKY_RELU"),
        (elu, "ELU"),
        (selu, "RELU MUL MINIMUM ELU MUL ADD"),
        (softplus, "RELU ABS MUL EXP ADD LOG ADD"),
        (lambda b, x: softplus(b, x, -2.0), "MUL RELU ABS MUL EXP ADD LOG ADD MUL"),
        (mish, "RELU ABS MUL EXP ADD LOG ADD TANH MUL"),
        (hard_swish, "HARD_SWISH"),
        (gelu_by_tanh, "GELU"),
        (clamp_by_select, "RELU MINIMUM"),
        (lambda b, x: normalize(b, x, 2), "MUL SUM MAXIMUM RSQRT MUL"),
    ],
)
def test_a_decomposition_is_written_back(function, expected):
    assert recognized(model_of(function)) == expected


def test_a_stored_recipe_may_name_the_steps_of_what_is_now_one_operator():
    model = model_of(hard_swish)
    rules = [{"tensor": op.name, "precision": "float32", "found": True} for op in model.operators()]
    result = qtool.quantize(model, noise_for(model), mode="int8", recipe={"version": 1, "rules": rules})
    assert (kinds(result.model), result.report["operators"]) == (["HARD_SWISH"], {"float32": 1})
    with pytest.raises(qtool.UsageError, match="matches no tensor"):
        qtool.quantize(model, noise_for(model), recipe={"version": 1, "rules": [rules[0] | {"tensor": "other"}]})


def test_lengths_that_differ_widely_get_the_operator():
    def uneven(b, x):
        return normalize(b, b.op("MUL", [x, np.geomspace(1, 100, 7)[:, None]]))

    assert recognized(model_of(uneven)) == "MUL L2_NORMALIZATION"


@pytest.mark.parametrize(
    "function",
    [
        lambda b, x: where(b, "GREATER", x, 0.01, x, b.op("MUL", [x, SLOPES])),
        lambda b, x: where(b, "GREATER", x, 1e5, b.op("NEG", [x]), b.op("RELU", [x])),
        lambda b, x: b.op("ADD", [prelu_by_relus(b, b.op("ADD", [x, 1e-6])), x]),
        lambda b, x: normalize(b, x, epsilon=0.1),
        lambda b, x: b.op("DIV", [1e-6, b.op("ADD", [b.op("EXP", [b.op("NEG", [b.op("TANH", [x])])]), 1.0])]),
        lambda b, x: b.op("DIV", [b.op("SUB", [b.op("EXP", [b.op("TANH", [x])]), 1.0]), 1e6]),
    ],
)
def test_what_only_resembles_a_pattern_computes_the_same(function):
    assert recognized(model_of(function)).split()[-1] in ("SELECT", "ADD", "DIV")


def test_factors_that_cancel_do_not_hide_a_swish():
    def twice_negated(b, x):
        return b.op("MUL", [b.op("MUL", [x, -1.0]), -1.0])

    def swish(b, x):
        x = b.op("ADD", [twice_negated(b, b.op("MUL", [x, 3.0])), 0.0])
        return b.op("MUL", [twice_negated(b, x), twice_negated(b, b.op("LOGISTIC", [x]))])

    arrays = noise_for(model := model_of(swish))
    result = qtool.quantize(model, arrays, prefer="integer", effort="fast").model
    assert [kind for kind in kinds(result) if "QUANTIZE" not in kind] == ["MUL", "LOGISTIC", "MUL"]
    assert fidelity(model, result, arrays) > 30


def test_an_epsilon_after_a_curve_stays():
    assert recognized(model_of(lambda b, x: b.op("ADD", [softplus(b, x), 1e-6]))).endswith("LOG ADD ADD")


def test_a_tensor_that_is_needed_elsewhere_stays():
    b = Builder()
    x = b.input(IMAGE)
    result = where(b, "GREATER", x, 0.0, x, sloped := b.op("MUL", [x, SLOPES], name="sloped"))
    assert recognized(b.model(result), keep=["sloped"]) == "MUL GREATER SELECT"
    assert recognized(b.model(result, b.op("TANH", [sloped]))) == "MUL GREATER SELECT TANH"


@pytest.mark.parametrize("overshoot", [0, 1])
def test_only_the_windows_of_adaptive_pooling_become_means(overshoot):
    model = model_of(lambda b, x: adaptive_pool(b, x, overshoot=overshoot))
    arrays = noise_for(model)
    result = qtool.quantize(model, arrays, prefer="integer", effort="fast").model
    assert ("GATHER_ND" in kinds(result), "BROADCAST_TO" in kinds(result)) == (bool(overshoot), False)
    assert fidelity(model, result, arrays) > 30


def test_a_pool_with_too_many_indices_to_fold_for_their_own_sake_is_recognized(monkeypatch):
    monkeypatch.setattr(prepare, "MAX_FOLDED", 16)
    model = model_of(adaptive_pool)
    assert "GATHER_ND" not in kinds(qtool.quantize(model, noise_for(model), effort="fast").model)


@pytest.mark.parametrize("axis", [1, 3])
@pytest.mark.parametrize("taken", [slice(None), slice(12), slice(12, None)])
def test_a_channel_shuffle_is_one_transposition_on_an_npu(taken, axis):
    b = Builder()
    order = np.arange(24).reshape(2, 12).T.ravel()[taken]
    before, after = (resized((1, 4, 4, 4), axis, channels) for channels in (24, order.size))
    model = b.model(b.conv(b.op("GATHER", [b.input(before), order], after, axis=axis), 8))
    arrays = noise_for(model)
    result = qtool.quantize(model, arrays, target="npu", effort="fast").model
    assert (kinds(result).count("TRANSPOSE"), "GATHER" in kinds(result)) == (1, False)
    assert len(kinds(result)) <= 6
    assert fidelity(model, result, arrays) > 30


ON_DEVICES = {
    "prelu": prelu_by_select,
    "selu": selu,
    "mish": mish,
    "gelu": gelu_by_tanh,
    "clamp": lambda b, x: b.op("RELU_0_TO_1", [x]),
    "normalize": lambda b, x: normalize(b, x, 2),
    "pool": lambda b, x: adaptive_pool(b, x, channels_first=True),
}


@pytest.mark.parametrize("target", ["npu", "tflite-micro", "ethos-u"])
@pytest.mark.parametrize("name", ON_DEVICES)
def test_it_is_all_int8_on_a_device(name, target, tmp_path):
    model = model_of(ON_DEVICES[name])
    arrays = noise_for(model)
    result, report, _ = qtool.quantize(model, arrays, target=target, effort="fast")
    assert {tensor.dtype for tensor in result.tensors() if not tensor.is_constant} == {"int8"}
    assert not any("CPU" in warning for warning in report["warnings"])
    runtime = target if target == "tflite-micro" else "builtin"
    assert fidelity(model, result, arrays, runtime) > 30
    assert target != "ethos-u" or left_on_cpu(result, tmp_path) == []


@pytest.mark.parametrize(("function", "name"), [(gelu_by_tanh, "GELU"), (selu, "ELU"), (mish, "Mish")])
def test_an_approximation_is_measured_and_named(function, name, cli, tmp_path):
    qtool.save(model := model_of(function), tmp_path / "float.tflite")
    np.save(tmp_path / "x.npy", (arrays := noise_for(model))[0])
    [approximation] = qtool.quantize(model, arrays, target="npu", effort="fast").report["approximations"]
    assert (approximation["function"], approximation["count"]) == (name, 1)
    assert 1e-4 < approximation["max_error"] < 1e-2
    flags = ("--calibration", tmp_path / "x.npy", "--effort", "fast", "--target")
    assert f"1 {name}, which the target lacks" in cli("quantize", tmp_path / "float.tflite", *flags, "npu").out
    assert qtool.quantize(model, arrays, target="ethos-u", effort="fast").report["approximations"] == []


def test_an_approximated_gelu_spends_no_codes_far_below_zero():
    model = model_of(lambda b, x: b.op("GELU", [x]))
    [x] = noise_for(model)
    result = qtool.quantize(model, [np.where(x < -2, 30 * x, x)], target="npu", effort="fast").model
    assert result.graphs[0].inputs[0].quantization.scale * 255 < 10


def test_a_decomposition_keeps_its_open_batch():
    model = model_of(selu)
    for tensor in model.tensors():
        tensor.shape_signature = None if tensor.is_constant else (-1, *IMAGE[1:])
    result = qtool.quantize(model, noise_for(model), prefer="integer", effort="fast").model
    assert "ELU" in kinds(result)
    assert {tensor.declared_shape[0] for tensor in result.tensors() if not tensor.is_constant} == {-1}


def test_softplus_stays_within_float16_on_the_gpu():
    model = model_of(softplus)
    result = qtool.quantize(model, arrays := [5 * noise_for(model)[0]], target="gpu", effort="fast").model
    assert " ".join(kinds(result)) == "RELU ABS MUL EXP ADD LOG ADD"
    assert fidelity(model, result, arrays) > 100
