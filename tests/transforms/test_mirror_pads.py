"""For LiteRT, a mirrored padding is spelled with what XNNPACK takes."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from tests.support import litert
from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.quantizing import kinds, trial

SHAPE = (1, 24, 24, 8)


def padded(height, width, mode=0, shape=SHAPE, layer=True):
    b = Builder()
    paddings = [[0, 0], height, width, [0, 0]]
    y = b.op("MIRROR_PAD", [b.input(shape), paddings], np.sum(paddings, 1) + shape, mode=mode)
    y.shape = tuple(map(int, y.shape))
    return b.model(b.conv(y, 8) if layer else y), b.samples(16)


@pytest.mark.parametrize("mode", ["int8", "uint8", "dynamic", "float16"])
def test_xnnpack_takes_all_of_the_result(tmp_path, mode):
    result = trial(tmp_path, *padded([4, 4], [1, 1]), mode=mode)
    assert "MIRROR_PAD" not in kinds(result.model)
    assert undelegated(result.model) == []
    assert result.sqnr > 30
    assert qtool.check(result.model)["findings"] == []


@pytest.mark.parametrize("kernels", ["xnnpack", "builtin"])
@pytest.mark.parametrize(("mode", "name"), [(0, "reflect"), (1, "symmetric")])
@pytest.mark.parametrize("size", [(24, 24), (9, 40)])
def test_it_pads_the_same_values_at_any_size(tmp_path, mode, name, size, kernels):
    model, _ = padded([5, 1], [0, 2], mode, layer=False)
    qtool.targets.TARGETS["litert"].finish(model)
    assert "MIRROR_PAD" not in kinds(model)
    qtool.save(model, tmp_path / "model.tflite")
    interpreter = Interpreter(str(tmp_path / "model.tflite"), experimental_op_resolver_type=litert.RESOLVERS[kernels])
    image = np.random.default_rng(0).normal(size=(2, *size, 8)).astype(np.float32)
    interpreter.resize_tensor_input(port := interpreter.get_input_details()[0]["index"], image.shape)
    interpreter.allocate_tensors()
    interpreter.set_tensor(port, image)
    interpreter.invoke()
    actual = interpreter.get_tensor(interpreter.get_output_details()[0]["index"])
    assert np.array_equal(actual, np.pad(image, [[0, 0], [5, 1], [0, 2], [0, 0]], name))


@pytest.mark.parametrize("case", [padded([6, 6], [0, 0]), padded([1, 1], [1, 1], shape=(1, 4, 4, 8))])
def test_a_wide_or_a_tiny_padding_stays(tmp_path, case):
    assert "MIRROR_PAD" in kinds(trial(tmp_path, *case).model)


def test_within_a_size_no_bytes_go_to_the_slices(tmp_path):
    assert "MIRROR_PAD" in kinds(trial(tmp_path, *padded([4, 4], [1, 1]), max_bytes=4000).model)
