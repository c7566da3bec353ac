import numpy as np
import pytest

import qtool
from qtool.transforms.legalize.lower_circle import lower_circle_operators
from tests.support import litert
from tests.support.builder import Builder


@pytest.fixture
def lowered(tmp_path):
    """Runs a Circle model on LiteRT, by way of a file so that it is validated too."""

    def run(model, samples):
        qtool.save(model, tmp_path / "model.circle")
        model = qtool.load(tmp_path / "model.circle")
        graph = model.graphs[0]
        before = list(graph.tensors)
        lower_circle_operators(model)
        assert graph.tensors[: len(before)] == before
        assert set(graph.used_tensors()) <= set(graph.tensors)
        qtool.save(model, tmp_path / "model.tflite")
        assert qtool.load(tmp_path / "model.tflite").graphs
        return litert.run(tmp_path / "model.tflite", samples)

    return run


def assert_close(actual, expected):
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=2e-5)


def test_rms_norm(lowered):
    b = Builder()
    gamma = b.weights(6)
    model = b.model(b.op("RMS_NORM", [b.input((1, 3, 6)), gamma], epsilon=0.1))
    [x] = b.samples(4)
    assert_close(lowered(model, [x])[0], x / np.sqrt((x**2).mean(-1, keepdims=True) + 0.1) * gamma)


@pytest.mark.parametrize(("shape", "axes", "spread"), [((1, 4, 5, 3), (1, 2), (3,)), ((1, 3, 7), 2, (3, 1))])
def test_instance_norm(lowered, shape, axes, spread):
    b = Builder()
    gamma, beta = b.weights(3), b.weights(3)
    y = b.op("INSTANCE_NORM", [b.input(shape), gamma, beta], shape, epsilon=0.1, fused_activation_function="RELU")
    [x] = b.samples(4)
    normalized = (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 0.1)
    expected = np.maximum(normalized * gamma.reshape(spread) + beta.reshape(spread), 0)
    assert_close(lowered(b.model(y), [x])[0], expected)


@pytest.mark.parametrize("mode", [0, 1])
def test_rope(lowered, mode):
    b = Builder()
    sin, cos = b.weights(1, 1, 3, 8), b.weights(1, 1, 3, 8)
    model = b.model(b.op("ROPE", [b.input((1, 2, 3, 8)), sin, cos], mode=mode))
    [x] = b.samples(4)
    turned = np.stack([-x[..., 1::2], x[..., ::2]], -1) if mode else np.concatenate([-x[..., 4:], x[..., :4]], -1)
    assert_close(lowered(model, [x])[0], x * cos + turned.reshape(x.shape) * sin)


@pytest.mark.parametrize("return_sequences", [False, True])
@pytest.mark.parametrize("biases", [True, False])
@pytest.mark.parametrize("leading", [(5, 1), (1, 5)])
def test_gru(lowered, leading, biases, return_sequences):
    b = Builder()
    w, u, h = b.weights(12, 3), b.weights(12, 4), b.weights(1, 4)
    w_bias, u_bias = b.weights(12) * biases, b.weights(12) * biases
    inputs = [b.input((*leading, 3)), w, w_bias if biases else None, u, u_bias if biases else None, h]
    y = b.op("GRU", inputs, (*leading, 4) if return_sequences else (1, 1, 4), return_sequences=return_sequences)
    x, states = b.weights(5, 3), []
    for step in x:
        p, q = np.split(w @ step + w_bias, 3), np.split(u @ h.ravel() + u_bias, 3)
        z, r = 1 / (1 + np.exp(-p[0] - q[0])), 1 / (1 + np.exp(-p[1] - q[1]))
        states.append(h := z * h.ravel() + (1 - z) * np.tanh(p[2] + r * q[2]))
    assert_close(lowered(b.model(y), [x[None]])[0], np.array(states if return_sequences else h))


def test_shapes_that_do_not_fit_are_refused(lowered):
    b = Builder()
    with pytest.raises(qtool.FileError, match="cannot take inputs of shapes"):
        lowered(b.model(b.op("RMS_NORM", [b.input((1, 6)), b.weights(5)], (1, 6))), [])


@pytest.mark.parametrize("name", ["tico_mlp_rmsnorm", "tico_instance_norm", "tico_embedding_swiglu"])
def test_agrees_with_torch(lowered, shared, name):
    with np.load(shared / "circle" / f"{name}.npz") as reference:
        for index, result in enumerate(lowered(qtool.load(shared / "circle" / f"{name}.circle"), [reference["x0"]])):
            assert_close(result, reference[f"out{index}"])
