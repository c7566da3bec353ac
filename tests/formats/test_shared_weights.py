"""Tensors that share their weights also share the parameters of those, in the file."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.model import ArrayBuffer, Model, Quantization, Signature, Tensor
from qtool.model.dtypes import pack_int4
from tests.support import litert
from tests.support.builder import Builder

SIZE = 128


def quantized(form):
    random = np.random.default_rng(0)
    shape = SIZE if form == "channels" else (SIZE, SIZE // 32)
    scale = (random.integers(1, 1000, shape) / 2**14).astype(np.float32)  # exact in float16
    zero_point = random.integers(-3, 4, shape) if form == "offset blocks" else np.zeros(shape, np.int64)
    parameters = Quantization(scale, zero_point, block_size=0 if form == "channels" else 32)
    return Tensor("w", (SIZE, SIZE), "int4", ArrayBuffer(pack_int4(random.integers(-7, 8, (SIZE, SIZE)))), parameters)


def twin(weights, factor=1):
    """The same buffer, with parameters in arrays of their own."""
    own = weights.quantization
    return weights.replace(quantization=own._replace(scale=own.scale * factor, zero_point=own.zero_point.copy()))


def with_signatures(*layers):
    """One signature for each list of weights, which it applies in turn."""
    model = Model([])
    for index, chain in enumerate(layers):
        b = Builder(name=f"s{index}")
        y = x = b.input((index + 1, SIZE))
        for weights in chain:
            y = b.dense(y, SIZE, weights=weights, bias=np.zeros(SIZE))
        model.graphs.append(b.finish(y))
        model.signatures.append(Signature(f"s{index}", b.graph, {"x": x}, {"y": y}))
    return model


def copies(path, values, dtype):
    return path.read_bytes().count(values.astype(dtype).tobytes())


def assert_computes(path, *layers):
    interpreter = Interpreter(str(path))
    for index, chain in enumerate(layers):
        expected = x = np.random.default_rng(index).normal(size=(index + 1, SIZE)).astype(np.float32)
        for weights in chain:
            expected = expected @ weights.real().T
        assert litert.sqnr([expected], [interpreter.get_signature_runner(f"s{index}")(x=x)["y"]]) > 30


@pytest.mark.parametrize("share", [twin, lambda weights: weights], ids=["one buffer", "one tensor"])
@pytest.mark.parametrize(("form", "dtype"), [("blocks", "float16"), ("channels", "float32")])
def test_three_signatures_store_their_scales_once(saved, form, dtype, share):
    weights = quantized(form)
    layers = [weights], [share(weights)], [share(weights), share(weights)]
    first = saved(with_signatures(*layers))
    circle = saved(qtool.load(first), "converted.circle")
    back = saved(qtool.load(circle), "back.tflite")
    for path in first, circle, back:
        assert copies(path, weights.data.read(), "uint8") == copies(path, weights.quantization.scale, dtype) == 1
    assert back.read_bytes() == first.read_bytes()
    assert_computes(first, *layers)


def test_zero_points_are_stored_once(saved):
    blocks, channels = quantized("offset blocks"), quantized("channels")
    channels.quantization.zero_point[:] = np.arange(SIZE) % 7 + 1
    first = saved(with_signatures(*([twin(blocks), twin(channels)] for _ in range(3))))
    for path in first, saved(qtool.load(first), "again.tflite"):
        assert copies(path, blocks.quantization.zero_point, "int32") == 1
        assert copies(path, channels.quantization.zero_point, "int64") == 1


def test_other_scales_on_the_same_weights_stay_apart(saved):
    weights = quantized("blocks")
    layers = [weights], [twin(weights, 2)], [twin(weights)]
    copy = qtool.load(saved(with_signatures(*layers)))
    for graph, (original,) in zip(copy.graphs, layers, strict=True):
        np.testing.assert_array_equal(graph.operators[0].inputs[1].real(), original.real())


def test_weights_of_their_own_keep_scales_of_their_own(saved):
    path = saved(with_signatures([weights := quantized("blocks")], [quantized("blocks")]))
    assert copies(path, weights.quantization.scale, "float16") == 2
