"""Which layers give up their bytes for --max-bytes."""

import numpy as np

import qtool
from qtool.options.rules import Choice
from qtool.search.ladders import Rung
from qtool.search.sensitivity import KnownSensitivity
from tests.support.quantizing import weight_types


def test_int4_goes_to_the_layer_whose_rounding_a_fit_mends(b):
    """Rounded to the nearest code, the layer on eight directions would lose four times as much as the other."""
    few, many = b.input((1, 256)), b.input((1, 256))
    model = b.model(b.op("ADD", [b.dense(few, 256), b.dense(many, 256)]))
    directions = 2 * b.random.normal(size=(8, 256)) / np.sqrt(8)
    data = [np.float32(b.random.normal(size=(400, 8)) @ directions), np.float32(b.random.normal(size=(400, 256)))]

    result = qtool.quantize(model, data, max_bytes=120_000).model

    assert [op.operand(1).dtype for op in result.operators() if op.kind == "FULLY_CONNECTED"] == ["int4", "int8"]


def test_a_size_that_int8_weights_meet_takes_no_int4(b):
    x = b.input((1, 64))
    for _ in range(8):
        x = b.dense(x, 64, "RELU")
    model, data = b.model(x), b.samples(96)
    limit = qtool.quantize(model, data, mode="dynamic").report["output"]["bytes"] + 100

    result = qtool.quantize(model, data, max_bytes=limit).model

    assert "int4" not in weight_types(result)


def test_a_little_accuracy_is_not_worth_a_slow_layer():
    def int4_units(errors):
        delays = enumerate([0.6, 0.0])
        ladder = [[Rung({at: Choice(weights="int4")}, 50, delay=delay), Rung({}, 100)] for at, delay in delays]
        return list(KnownSensitivity(ladder, [[error, 0] for error in errors]).most_accurate_within(150)[0])

    assert int4_units([1, 1.1]) == [1]
    assert int4_units([1, 2]) == [0]


def test_a_layer_whose_int4_would_break_the_run_keeps_int8(b):
    """Its rows sum to 1, and to more once they are rounded to four bits. That takes the indices out of bounds."""
    x, weights = b.input((1, 128)), np.full((128, 128), 0.51 / 7)
    weights[:, 0] = 1
    averages = b.dense(x, 128, weights=weights / weights.sum(axis=1, keepdims=True), bias=np.zeros(128))
    indices = b.op("CAST", [b.op("MUL", [averages, 15.0])], (1, 128), "int32")
    picked = b.op("GATHER", [b.random.normal(size=16), indices], (1, 128), axis=0)
    model = b.model(picked, b.dense(b.dense(x, 128, "RELU"), 128))
    data = [np.float32(np.linspace(0.1, 1, 32)[:, None] * np.ones(128))]

    report = qtool.quantize(model, data, mode="weight-only", effort="fast", max_bytes=50_000).report

    assert report["output"]["bytes"] <= 50_000


def test_a_size_may_need_the_depthwise_filters_in_int4_too(b):
    model = b.model(b.depthwise(b.input((1, 16, 16, 256)), weights=b.weights(1, 5, 5, 256)))
    limit = qtool.quantize(model, weights="int4").report["output"]["bytes"] - 2000

    assert weight_types(qtool.quantize(model, weights="int4", max_bytes=limit).model) == {"int4"}
