import numpy as np
import pytest

import qtool
from qtool.analysis.layer import Replay, refusal
from qtool.data import open_data
from qtool.model import constant
from tests.support.builder import Builder
from tests.support.litert import has_fault
from tests.support.other_tool import quantized_case

RUNTIMES = ("litert", "litert-reference", "tflite-micro")


def window(b, kind, x, weights, shape, padding, stride=(1, 1), dilation=(1, 1), **options):
    options |= {"padding": padding, "stride_h": stride[0], "stride_w": stride[1]}
    options |= {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1]}
    return b.op(kind, [x, weights, b.random.normal(size=shape[-1])], shape, **options)


def every_kind_of_layer():
    b = Builder()
    x = b.input((1, 20, 17, 4))
    x = window(b, "CONV_2D", x, b.weights(6, 4, 3, 4), (1, 10, 17, 6), "SAME", stride=(2, 1))
    x = window(b, "CONV_2D", x, b.weights(4, 2, 3, 6), (1, 8, 15, 4), "VALID", dilation=(2, 1))
    x = b.conv(x, 4, activation="RELU_N1_TO_1")
    filters = b.random.normal(size=(1, 3, 2, 8)) * 2
    options = {"depth_multiplier": 2, "fused_activation_function": "RELU6"}
    x = window(b, "DEPTHWISE_CONV_2D", x, filters, (1, 4, 5, 8), "SAME", stride=(2, 3), **options)
    x = b.dense(x, 5, "RELU")
    x = b.op("RSQRT", [b.op("ADD", [x, [0.5]])])
    y = b.op("FULLY_CONNECTED", [x, b.weights(7, x.size), None], (1, 7))
    return b.model(y), b.samples(12)


def differences(model, data, runtime):
    if runtime == "tflite-micro":
        pytest.importorskip("tflite_micro")
    graph, (samples,) = model.graphs[0], open_data(model, data)
    return {
        op.name: sum(np.sum(s.codes != s.runtime_codes) for s in Replay(model, graph, op, runtime).steps(samples))
        for op in graph.operators
        if not refusal(op)
    }


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_every_kind_of_layer_equals_the_runtime(tmp_path, runtime, dtype):
    case = quantized_case(tmp_path, *every_kind_of_layer(), dtype=dtype)

    found = differences(qtool.load(case.quantized), case.data, runtime)

    assert list(found.values()) == [0] * 7


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
@pytest.mark.parametrize("options", [{"granularity": "per-tensor"}, {"mode": "uint8"}, {"weights": "int4"}])
def test_other_forms_of_weights_equal_the_runtime(runtime, options):
    if has_fault("DEPTHWISE_CONV_2D", "4c") and runtime == "litert-reference" and "weights" in options:
        pytest.skip("this LiteRT has no reference kernel for an int4 DEPTHWISE_CONV_2D")
    model, data = every_kind_of_layer()

    found = differences(
        qtool.quantize(model, calibration=data, effort="fast", prefer="integer", **options).model, data, runtime
    )

    assert len(found) >= 6
    assert not any(found.values())


@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("is_grouped", "has_bias"), [(False, False), (False, True), (True, True)])
def test_an_int16_layer_without_an_int64_bias_equals_the_runtime(runtime, is_grouped, has_bias):
    b = Builder()
    x = b.input((1, 3, 3, 8))
    y = b.conv(x, 64, weights=b.weights(64, 3, 3, 4)) if is_grouped else b.dense(x, 64)
    model, data = b.model(y), b.samples(60)
    result = qtool.quantize(model, data, mode="int16", effort="fast", oldest_runtime="litert-2.4").model
    layer = next(op for op in result.operators() if not refusal(op))
    narrow = constant("bias", np.arange(64), "int32").replace(quantization=layer.operand(2).quantization)
    layer.inputs[2] = narrow if has_bias else None
    result.graphs[0].tidy()

    assert list(differences(result, data, runtime).values()) == [0]


@pytest.mark.parametrize(
    "layer",
    [
        lambda b: b.dense(b.input((1, 9, 7)), 64),
        lambda b: b.depthwise(b.input((1, 9, 9, 3))),
        lambda b: b.depthwise(b.input((1, 9, 9, 20))),
        lambda b: window(b, "CONV_2D", b.input((1, 9, 9, 8)), b.weights(8, 3, 3, 4), (1, 9, 9, 8), "SAME"),
    ],
    ids=["odd rows", "few channels", "spare channels", "groups"],
)
def test_an_int4_layer_that_xnnpack_leaves_equals_the_runtime(layer):
    b = Builder()
    model, data = b.model(layer(b)), b.samples(200)
    result = qtool.quantize(model, data, mode="int8", weights="int4", effort="fast").model

    assert list(differences(result, data, "litert").values()) == [0]


@pytest.mark.parametrize("runtime", RUNTIMES[:2])
def test_a_grouped_convolution_equals_the_runtime(tmp_path, runtime):
    b = Builder()
    y = window(b, "CONV_2D", b.input((1, 6, 6, 8)), b.weights(6, 3, 3, 4), (1, 6, 6, 6), "SAME")
    case = quantized_case(tmp_path, b.model(y), b.samples(8))

    assert list(differences(qtool.load(case.quantized), case.data, runtime).values()) == [0]


@pytest.mark.parametrize("runtime", RUNTIMES[1:])
@pytest.mark.parametrize("name", ["kws", "resnet8"])
def test_every_layer_of_a_real_model_equals_the_runtime(tmp_path, shared, name, runtime):
    model = qtool.load(shared / "corpus" / name / "model.tflite")
    noise = np.random.default_rng(0).uniform(0, 60, (4, *model.graphs[0].inputs[0].shape[1:]))
    case = quantized_case(tmp_path, model, [noise])

    assert list(differences(qtool.load(case.quantized), case.data, runtime).values()) == [0] * 10
