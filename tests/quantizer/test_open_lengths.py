"""Models that are calibrated at one length and may run at another."""

import numpy as np
import pytest

import qtool
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import trial


def opened(model, mark):
    """As converters store it, with 1 for each open axis. The builder gave those the length `mark`."""
    for tensor in (tensor for tensor in model.tensors() if not tensor.is_constant and mark in tensor.shape):
        tensor.shape_signature = tuple(-1 if side == mark else side for side in tensor.shape)
        tensor.shape = tuple(map(abs, tensor.shape_signature))
    return model


def steps(count, length):
    return np.random.default_rng(length).normal(0.5, 1, (count, length, 32)).astype(np.float32)


def test_a_mean_that_is_spelled_as_a_sum_holds_at_any_length(tmp_path):
    b = Builder()
    features = b.dense(b.input((1, 7, 32)), 16, "RELU")
    total, count = (b.op("SUM", [x, [1]], (1, 16)) for x in (features, b.op("LOGISTIC", [features])))
    qtool.save(opened(b.model(b.dense(b.op("DIV", [total, count]), 4)), 7), original := tmp_path / "model.tflite")

    report = qtool.quantize(original, steps(48, 20), output=tmp_path / "result.tflite", prefer="integer").report

    assert report["operators"]["int8"] >= 2
    expected, actual = (litert.run_resized(path, steps(1, 500)) for path in (original, tmp_path / "result.tflite"))
    assert litert.sqnr(expected, actual) > 25


def test_a_shape_that_is_both_stored_and_computed_is_computed(tmp_path):
    b = Builder()
    x = b.input((1, 1, 4, 8))
    shape = b.op("GATHER", [b.op("SHAPE", [x], (4,), "int32", out_type="int32"), [0, 2, 3]], (3,), "int32")
    shape.data = b.constant([1, 4, 8], "int32").data  # as onnx2tf writes a Squeeze
    assert trial(tmp_path, b.model(b.dense(b.op("RESHAPE", [x, shape], (1, 4, 8)), 4)), b.samples()).sqnr > 30


def test_attention_is_priced_at_the_data_s_length(tmp_path):
    b = Builder()
    x = b.input((1, 7, 32))
    scores = b.op("BATCH_MATMUL", [b.dense(x, 32), b.dense(x, 32)], (1, 7, 7), adj_y=True)
    model = opened(b.model(b.dense(b.op("BATCH_MATMUL", [scores, x], (1, 7, 32)), 256)), 7)

    result = qtool.quantize(model, steps(24, 100), mode="int8")

    assert {op.outputs[0].dtype for op in result.model.operators() if op.kind == "BATCH_MATMUL"} == {"float32"}
    assert result.model.graphs[0].inputs[0].shape == (1, 1, 32)
    integer = qtool.quantize(model, steps(24, 100), prefer="integer").model
    short, long = (qtool.compare(model, integer, steps(2, n), tensor_samples=0)["latency"] for n in (1, 100))
    assert long["estimated_ratio"] > 2 * short["estimated_ratio"]


@pytest.mark.parametrize("data", [None, steps(8, 100)])
def test_the_float_model_is_priced_at_the_shape_that_was_fixed(data):
    b = Builder()
    model = opened(b.model(b.dense(b.input((1, 7, 32)), 256)), 7)
    assert qtool.quantize(model, data, input_shape={"x0": [1, 100, 32]}).report["latency"]["estimated_ratio"] < 1.1
