"""Files whose stored shapes are not those that LiteRT computes."""

import numpy as np
import pytest
from flatbuffers import flexbuffers

import qtool
from qtool.model import Operator, Tensor
from tests.support import format_models, litert
from tests.support.builder import Builder
from tests.support.quantizing import kinds


def with_an_open_batch(model, *open_lists):
    """As TensorFlow's converter stores it, with 1 for every open axis."""
    for tensor in (tensor for tensor in model.tensors() if not tensor.is_constant):
        count = 2 if tensor in open_lists else 1
        tensor.shape, tensor.shape_signature = ((side,) * count + tensor.shape[count:] for side in (1, -1))
    return model


def test_a_dilation_by_batches_is_fitted(tmp_path):
    b = Builder()
    x = b.conv(b.input((1, 8, 8, 4)), 8)
    phases = b.conv(b.op("SPACE_TO_BATCH_ND", [x, [2, 2], [[0, 0], [0, 0]]], (4, 4, 4, 8)), 8)
    y = b.op("BATCH_TO_SPACE_ND", [phases, [2, 2], [[0, 0], [0, 0]]], x.shape)
    qtool.save(with_an_open_batch(b.model(b.conv(y, 4))), original := tmp_path / "float.tflite")

    qtool.quantize(original, b.samples(), output=(result := tmp_path / "int8.tflite"))

    fresh = b.samples(8)
    assert litert.sqnr(litert.run(original, fresh), litert.run(result, fresh)) > 28


def test_a_detector_whose_lists_are_open_is_recognized():
    b = Builder()
    x = b.input((1, 8, 8, 3))
    boxes = b.op("RESHAPE", [b.conv(x, 4), [1, -1, 4]], (1, 64, 4))
    logits = b.op("RESHAPE", [b.conv(x, 2, bias=np.full(2, -2.8)), [1, -1, 2]], (1, 64, 2))
    scores = b.op("LOGISTIC", [logits])
    model, data = with_an_open_batch(b.model(boxes, scores), boxes, logits, scores), b.samples(24)

    result = qtool.quantize(model, data)

    assert result.report["task"]["name"] == qtool.compare(model, result.model, data)["task"]["name"] == "detect"
    assert [tensor.shape_signature for tensor in result.model.graphs[0].outputs] == [(-1, -1, 4), (-1, -1, 2)]
    assert boxes.shape == (1, 1, 4)


@pytest.mark.parametrize("mode", ["int8", "dynamic", "weight-only"])
def test_speech_commands_from_toco_are_measured_and_no_slower(tmp_path, mode):
    b = Builder()
    sound, spectrum = b.input((512, 1)), Tensor("spectrum", ())
    options = bytes(flexbuffers.Dumps({"window_size": 32, "stride": 32, "magnitude_squared": False}))
    b.graph.operators.append(
        Operator("CUSTOM", [sound], [spectrum], custom_code="AudioSpectrogram", custom_options=options)
    )
    image = b.op("RESHAPE", [spectrum, [1, 16, 17, 1]], ())
    window = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    filters = b.random.normal(size=(1, 6, 6, 32))
    features = b.op("DEPTHWISE_CONV_2D", [image, filters, np.zeros(32)], (), depth_multiplier=32, **window)
    model = b.model(b.op("CONV_2D", [features, b.weights(8, 3, 3, 32), np.zeros(8)], (), **window))
    qtool.save(model, original := tmp_path / "float.tflite")
    data = b.random.normal(size=(24, 512, 1)).astype(np.float32)

    result = qtool.quantize(original, data, mode=mode)

    assert min(result.report["sqnr_db"], qtool.compare(original, result.model, data)["sqnr_db"]) > 28
    assert 0.1 < result.report["latency"]["estimated_ratio"] < 1.05
    assert kinds(result.model).count("DEPTHWISE_CONV_2D") <= 1


@pytest.mark.parametrize("mode", [None, "dynamic"])
@pytest.mark.parametrize("size", [1, 3])
def test_layers_whose_shapes_a_custom_operator_hides_get_small_weights(mode, size):
    b = Builder()
    unknown = b.op("CUSTOM", [b.input((1, 8, 8, 32))], ())
    b.graph.operators[-1].custom_code = "Unknown"
    window = {"padding": "SAME", "stride_h": 1, "stride_w": 1}
    features = b.op("DEPTHWISE_CONV_2D", [unknown, b.weights(1, 3, 3, 32), np.zeros(32)], (), **window)
    model = b.model(b.op("CONV_2D", [features, b.weights(64, size, size, 32), np.zeros(64)], (), **window))

    result = qtool.quantize(model, mode=mode).model

    assert [tensor.dtype for tensor in result.tensors() if tensor.is_constant and tensor.size > 1000] == ["int8"]


def test_a_sparse_model_that_stores_no_shape_for_a_layer(tmp_path):
    model, weights = format_models.sparse()
    model.graphs[0].outputs[0].shape = ()
    qtool.save(model, original := tmp_path / "float.tflite")
    rows = [np.eye(weights.shape[1], dtype=np.float32)]

    qtool.quantize(original, rows, output=(output := tmp_path / "quantized.tflite"))

    assert litert.sqnr(litert.run(original, rows), litert.run(output, rows)) > 30
