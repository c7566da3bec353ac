"""TFLITE_METADATA follows the model, and a uint8 image input takes pixels as they are."""

import numpy as np
import pytest

import qtool
from qtool.data import open_data
from qtool.formats import metadata
from qtool.formats.metadata_writer import updated_metadata
from qtool.model import Quantization
from tests.data.test_images import with_normalization
from tests.support.builder import Builder

DIM_PIXELS = np.random.default_rng(0).integers(0, 180, (16, 4, 6, 3)).astype(np.float32)


def convolution():
    b = Builder()
    return b.model(b.conv(b.input((1, 4, 6, 3)), 2))


def described_ports(model, side):
    file = metadata.Reader(model.metadata[metadata.KEY])
    return file, file.tables(file.tables(file.root(), metadata.MODEL_SUBGRAPHS)[0], side)


def statistics(model, side):
    file, tensors = described_ports(model, side)
    tables = [file.table(tensor, metadata.TENSOR_STATS) for tensor in tensors]
    return [t and file.floats(t, metadata.STATS_MIN) + file.floats(t, metadata.STATS_MAX) for t in tables]


@pytest.mark.parametrize(("mean", "std", "zero_point"), [(127.5, 127.5, 128), (0, 255, 0)])
@pytest.mark.parametrize("from_flags", [False, True])
def test_the_codes_of_a_uint8_image_are_its_pixels(mean, std, zero_point, from_flags):
    model = convolution() if from_flags else with_normalization(convolution(), mean, std)
    flags = {"mean": mean, "std": std} if from_flags else {}
    result = qtool.quantize(model, (DIM_PIXELS - mean) / std, input_type="uint8", **flags)
    params = result.model.graphs[0].inputs[0].quantization
    assert (params.scale[0], params.zero_point[0]) == (np.float32(1 / std), zero_point)
    assert result.report["sqnr_db"] > 30
    assert not any("raw pixels" in warning for warning in result.report["warnings"])


def test_ranges_that_lie_outside_those_of_pixels_are_refused():
    ranges = qtool.calibrate(convolution(), (DIM_PIXELS - 127.5) / 255)
    options = {"ranges": [ranges], "input_type": "uint8", "std": 255}
    qtool.quantize(convolution(), mean=127.5, **options)
    with pytest.raises(qtool.UsageError, match="a uint8 input holds only 0 to 1"):
        qtool.quantize(convolution(), mean=0, **options)


def test_a_mean_for_each_channel_cannot_be_a_zero_point():
    means = np.array([124, 116, 104], np.float32)
    result = qtool.quantize(with_normalization(convolution(), means, 58), (DIM_PIXELS - means) / 58, input_type="uint8")
    assert any("not raw pixels" in warning for warning in result.report["warnings"])


@pytest.mark.parametrize(("dtype", "ends"), [("uint8", (0, 255)), ("int8", (-128, 127)), ("float32", (-1, 1))])
def test_an_integer_input_is_described_by_its_codes(dtype, ends):
    model = with_normalization(convolution(), 127.5, 127.5, stats=(1, -1))
    result = qtool.quantize(model, DIM_PIXELS / 127.5 - 1, input_type=dtype, effort="fast").model
    assert statistics(result, metadata.SUBGRAPH_INPUTS) == [ends]
    with pytest.raises(qtool.FileError, match="the -1 to 1 that the metadata makes"):
        open_data(result, DIM_PIXELS / 255)


def test_no_damaged_byte_raises():
    model = with_normalization(convolution(), 127.5, 127.5, stats=(1, -1))
    quantized = qtool.quantize(model, DIM_PIXELS / 127.5 - 1, input_type="uint8", effort="fast").model
    whole, outcomes = model.metadata[metadata.KEY], set()
    for position in range(len(whole)):
        for byte in b"\0", b"\x7f", b"\xff":
            model.metadata[metadata.KEY] = whole[:position] + byte + whole[position + 1 :]
            outcomes.add(type(updated_metadata(model, quantized)))
    assert outcomes == {bytes, type(None)}


def test_real_metadata_follows_a_cut(shared):
    original = qtool.load(shared / "corpus/face_fp16/model.tflite")
    model = original.copy()
    graph = model.graphs[0]
    graph.outputs = [graph.outputs[1].replace(dtype="int8", quantization=Quantization.per_tensor(1))]
    model.metadata[metadata.KEY] = updated_metadata(original, model)
    assert statistics(model, metadata.SUBGRAPH_OUTPUTS) == [(-128, 127)]
    assert statistics(model, metadata.SUBGRAPH_INPUTS) == statistics(original, metadata.SUBGRAPH_INPUTS)
