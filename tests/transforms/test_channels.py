"""The transforms that even out channels."""

import numpy as np
import pytest

from qtool.transforms.equalize import equalize
from qtool.transforms.rotate import rotate
from qtool.transforms.smooth import smooth
from tests.support.builder import Builder
from tests.support.quantizing import kinds
from tests.support.transforming import observe, transformed

UNEVEN = np.geomspace(0.02, 1, 8)
POOL = {"padding": "SAME", "stride_w": 1, "stride_h": 1, "filter_width": 2, "filter_height": 2}


def unevenness(seen, tensor):
    lows, highs = seen.channels[tensor]
    peaks = np.maximum(-lows, highs)
    return peaks.max() / np.median(peaks)


def uneven_conv(b, x, activation="RELU"):
    return b.conv(x, 8, 1, activation, b.weights(8, 1, 1, x.shape[-1]) * UNEVEN[:, None, None, None], np.zeros(8))


BETWEEN = {
    "nothing": lambda b, x, y: y,
    "depthwise": lambda b, x, y: b.depthwise(y, "RELU"),
    "pool": lambda b, x, y: b.op("MAX_POOL_2D", [y], y.shape, **POOL),
    "residual": lambda b, x, y: b.op("ADD", [y, uneven_conv(b, x, "NONE")]),
    "gate": lambda b, x, y: b.op("MUL", [y, b.op("LOGISTIC", [b.conv(x, 1)])]),
    "concatenation": lambda b, x, y: b.op("CONCATENATION", [uneven_conv(b, x), y], (1, 4, 4, 16), axis=3),
    "padding": lambda b, x, y: b.op("PAD", [y, [[0, 0], [0, 0], [0, 0], [3, 1]]], (1, 4, 4, 12)),
    "mean": lambda b, x, y: b.op("MEAN", [y, [1, 2]], (1, 1, 1, 8), keep_dims=True),
}


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_equalize(between, per_tensor):
    b = Builder()
    x = b.input((1, 4, 4, 4))
    y = uneven_conv(b, x)
    model = b.model(b.conv(between(b, x, y), 4))
    result, seen = transformed(model, lambda graph, seen: equalize(graph, seen, frozenset(), per_tensor))
    before = unevenness(observe(model, b.samples()), y)
    assert unevenness(seen, result.graphs[0].operators[0].outputs[0]) < 0.7 * before


def test_equalize_stops_at_what_does_not_commute():
    b = Builder()
    model = b.model(b.conv(b.op("TANH", [uneven_conv(b, b.input((1, 4, 4, 4)))]), 4))
    result, _ = transformed(model, lambda graph, seen: equalize(graph, seen))
    assert [tensor.data for tensor in result.tensors()] == [tensor.data for tensor in model.tensors()]


def test_smooth_evens_out_both_sides_of_a_layer():
    b = Builder()
    x = b.op("MUL", [b.input((1, 64, 8)), UNEVEN**2])
    model = b.model(b.op("SIN", [b.dense(x, 8, weights=b.weights(8, 8) * UNEVEN[:, None] ** 2, bias=np.zeros(8))]))
    result, seen = transformed(model, lambda graph, seen: smooth(graph, seen, lambda op: op.kind != "FULLY_CONNECTED"))
    assert kinds(result) == ["MUL", "MUL", "FULLY_CONNECTED", "MUL", "SIN"]
    source, smoothed, written, restored, _ = (op.outputs[0] for op in result.operators())
    assert unevenness(seen, smoothed) < unevenness(seen, source) / 2
    assert unevenness(seen, written) < unevenness(seen, restored) / 2


def test_rotate_spreads_an_outlier_channel():
    b = Builder()
    x = b.op("MUL", [b.input((1, 4, 64)), np.r_[100.0, np.ones(63)]])
    model = b.model(b.dense(x, 8), b.dense(x, 4))
    result, _ = transformed(model, lambda graph, _: rotate(graph, lambda _: True))
    first, second = (op.inputs[0] for op in result.graphs[0].operators[-2:])
    assert first is second
    assert unevenness(observe(result, b.samples()), first) < 1.5
