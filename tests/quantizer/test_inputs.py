"""Models as they come: compressed, partly quantized, with custom operators or dynamic shapes, and in Circle."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import qtool
from qtool.model import Operator, Tensor, constant
from qtool.transforms.cut import before_opaque_operators
from tests.support import devices, litert
from tests.support.builder import Builder
from tests.support.flow_models import perceptron
from tests.support.format_models import normalizing_circle, sparse
from tests.support.quantizing import kinds, noise_for, trial, weight_types

TICO = "cnn cnn_flatten embedding_swiglu instance_norm mlp_layernorm_rsqrt mlp_rmsnorm transformer_block"


@pytest.mark.parametrize("mode", ["float16", "dynamic", "weight-only"])
def test_compressed_weights_become_full_integer(tmp_path, mode):
    model = qtool.quantize(perceptron(), mode=mode).model
    result = trial(tmp_path, model, noise_for(model))
    assert set(result.report["operators"]) == {"int8"}
    assert result.sqnr > 28


def test_a_partly_quantized_model_is_completed(tmp_path):
    data = noise_for(perceptron())
    model = qtool.quantize(perceptron(), data, keep_float="middle").model
    result = trial(tmp_path, model, data)
    assert weight_types(result.model) == {"int8"}
    assert kinds(result.model).count("DEQUANTIZE") == 1
    assert result.sqnr > 28


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
def test_sparse_weights(tmp_path, dtype, mode):
    model, _ = sparse(dtype=dtype)
    result = trial(tmp_path, model, noise_for(model), mode=mode)
    assert weight_types(result.model) == {"int8"}
    assert result.sqnr > 30


def test_a_quantized_model_gets_a_plain_answer():
    data = noise_for(perceptron())
    with pytest.raises(qtool.FileError, match="this model is already quantized"):
        qtool.quantize(qtool.quantize(perceptron(), data).model, data)
    with pytest.raises(qtool.FileError, match="weights are already quantized"):
        qtool.quantize(qtool.quantize(perceptron()).model)


def test_weights_that_are_not_finite_are_refused():
    b = Builder()
    with pytest.raises(qtool.FileError, match="NaN or infinity"):
        qtool.quantize(b.model(b.dense(b.input((1, 4)), 4, weights=np.full((4, 4), np.nan))))


def detector():
    b = Builder()
    x = b.input((1, 6, 8))
    boxes, scores = b.dense(x, 4, name="boxes"), b.op("LOGISTIC", [b.dense(x, 3)], name="scores")
    anchors = b.constant([[centre, centre, 0.1, 0.1] for centre in np.linspace(0.1, 0.9, 6)])
    options = {"max_detections": 3, "max_classes_per_detection": 1, "num_classes": 2, "use_regular_nms": False}
    options |= {"nms_score_threshold": 0.0, "nms_iou_threshold": 0.5}
    options |= {"y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    outputs = [Tensor(f"detections:{i}", shape) for i, shape in enumerate([(1, 3, 4), (1, 3), (1, 3), (1,)])]
    custom = {"custom_code": "TFLite_Detection_PostProcess", "custom_options": bytes(flexbuffers.Dumps(options))}
    b.graph.operators.append(Operator("CUSTOM", [boxes, scores, anchors], outputs, **custom))
    return b.model(*outputs)


@pytest.mark.parametrize("options", [{}, {"effort": "normal"}, {"target": "tflite-micro"}, {"mode": "dynamic"}])
def test_detection_post_processing_stays_float(tmp_path, options):
    model = detector()
    data = noise_for(model)
    result = trial(tmp_path, model, data, **options)
    assert weight_types(result.model) == {"int8", "float32"}  # the anchors stay
    assert [part["name"] for part in result.report["outputs"]] == ["boxes", "scores"]
    expected, actual = (litert.run(tmp_path / name, data)[2] for name in ("float.tflite", "quantized.tflite"))
    assert litert.sqnr([expected], [actual]) > 30


def test_the_float16_weights_of_a_custom_operator_are_not_taken_for_outputs():
    b = Builder()
    weights = b.op("DEQUANTIZE", [constant("weights", np.ones((1, 8)), "float16")], (1, 8))
    hidden = b.dense(b.input((1, 8)), 8)
    model = b.model(b.op("CUSTOM", [hidden, weights], name="unknown"))
    b.graph.operators[-1].custom_code = "Mystery"
    (part,) = before_opaque_operators(model).graphs
    assert (part.outputs, [op.kind for op in part.operators]) == ([hidden], ["FULLY_CONNECTED"])


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "ethos-u", "one", "onert"])
def test_an_unknown_custom_operator_is_kept(target):
    b = Builder()
    unknown = b.op("CUSTOM", [b.dense(b.input((1, 8)), 8)], name="unknown")
    vars(b.graph.operators[-1]).update(custom_code="Mystery", custom_options=b"secret")
    model = b.model(b.dense(unknown, 4, name="after"))
    result = qtool.quantize(model, b.samples(), target=target)
    (custom,) = (op for op in result.model.operators() if op.kind == "CUSTOM")
    assert (custom.custom_options, custom.inputs[0].dtype) == (b"secret", "float32")
    assert [op["name"] for op in result.report["wide_operators"]] == ["unknown", "after"]
    assert ("float32" in weight_types(result.model)) == (target in ("tflite-micro", "ethos-u"))  # which need data
    assert any("latency is that of the part" in warning for warning in result.report["warnings"]) == (
        target == "litert"
    )
    assert (result.report["sqnr_db"], result.report["outputs"]) == (None, [])
    assert any("not measured" in warning for warning in result.report["warnings"])
    given = qtool.quantize(model, b.samples(), target=target, set_range={"unknown": (-4, 4), "after": (-4, 4)})
    assert [op["name"] for op in given.report["wide_operators"]] == ["unknown"]


@pytest.mark.parametrize("options", [{"effort": "fast"}, {"effort": "best"}, {"mode": "dynamic"}])
def test_dynamic_shapes_stay_dynamic(options):
    b = Builder()
    model = b.model(b.depthwise(b.conv(b.input((1, 1, 1, 3)), 8, activation="RELU")))
    for tensor in model.tensors():
        tensor.shape_signature = None if tensor.is_constant else (-1, -1, -1, tensor.shape[-1])
    images = [b.random.normal(size=(1, 4 + i % 3, 5 + i % 4, 3)).astype(np.float32) for i in range(24)]
    result = qtool.quantize(model, iter(images), **options).model
    graph = result.graphs[0]
    assert [port.shape_signature[:3] for port in graph.inputs + graph.outputs] == [(-1, -1, -1)] * 2
    larger = [b.random.normal(size=(2, 3, 9, 9, 3)).astype(np.float32)]
    assert litert.sqnr(*(devices.outputs(each, larger, "litert") for each in (model, result))) > 25


def upsampling_of_unknown_rank(b):
    operands = [[1, 8, 8, 4], b.weights(4, 2, 2, 4), b.input((1, 4, 4, 4)), np.zeros(4)]
    return b.op("TRANSPOSE_CONV", operands, (), padding="SAME", stride_w=2, stride_h=2)


def sum_that_turns_out_scalar(b):
    return b.op("SUM", [b.dense(b.input((1, 16)), 8), [0, 1]], (8,))


@pytest.mark.parametrize("build", [upsampling_of_unknown_rank, sum_that_turns_out_scalar])
def test_a_shape_that_only_the_runtime_knows(build):
    b = Builder()
    model = b.model(build(b))
    result, fresh = qtool.quantize(model, b.samples(64)).model, [x[:, None] for x in b.samples(32)]
    assert litert.sqnr(*(devices.outputs(each, fresh, "litert") for each in (model, result))) > 25


@pytest.mark.parametrize(("mode", "least"), [("uint8", 25), ("int16", 65)])
def test_circle_operators_stay_whole(tmp_path, mode, least):
    model = normalizing_circle()
    report = qtool.quantize(model, noise_for(model), mode=mode, output=tmp_path / "out.circle").report
    result = qtool.load(tmp_path / "out.circle")
    assert {op.outputs[0].dtype for op in result.operators() if op.kind.endswith("_NORM")} == {mode}
    assert weight_types(result) == {mode}
    assert report["proof"] == "simulated"
    assert report["sqnr_db"] > least


def test_ranges_recorded_in_a_circle_file_replace_data(tmp_path):
    model, (data,) = perceptron(), noise_for(perceptron())
    recorded = {entry["name"]: entry for entry in qtool.calibrate(model, data)["tensors"]}
    for tensor in model.tensors():
        if entry := recorded.get(tensor.name):
            tensor.recorded_range = np.float32([min(entry["min"])]), np.float32([max(entry["max"])])
    qtool.save(model, tmp_path / "recorded.circle")
    result = qtool.quantize(tmp_path / "recorded.circle")
    assert result.report["operators"] == {"uint8": 4}
    expected = devices.outputs(model, [data[:, None]], "litert")
    assert litert.sqnr(expected, devices.outputs(result.model, [data[:, None]], "float")) > 28


@pytest.mark.parametrize("name", TICO.split())
def test_tico_models_become_uint8(shared, name):
    path = shared / "circle" / f"tico_{name}.circle"
    result = qtool.quantize(path, path.with_suffix(".npz"))
    layers = [op for op in result.model.operators() if "CONV" in op.kind or op.kind in ("FULLY_CONNECTED", "GATHER")]
    assert {op.outputs[0].dtype for op in layers} == {"uint8"}
    floats = sum(tensor.dtype == "float32" for tensor in qtool.load(path).tensors())
    assert sum(tensor.dtype == "uint8" for tensor in result.model.tensors()) > floats / 2
    assert qtool.check(result.model, "one")["ok"]
    assert result.report["sqnr_db"] > 25


def test_a_default_circle_result_is_right_on_onert(shared):
    path = shared / "circle" / "tico_cnn_flatten.circle"
    with np.load(path.with_suffix(".npz")) as arrays:
        data, expected = arrays["x0"][:, None], arrays["out0"][:, None]
    assert litert.sqnr([expected], devices.outputs(qtool.quantize(path, data).model, [data], "onert")) > 20


def test_a_circle_loop_with_a_custom_operator_passes_through(shared):
    path = shared / "circle" / "one_while_000.circle"
    assert kinds(qtool.quantize(path).model) == kinds(qtool.load(path))
