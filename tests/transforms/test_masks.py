import numpy as np
import pytest

import qtool
from qtool.transforms.canonicalize.tame_masks import tame_masks
from qtool.transforms.useful_ranges import useful_ranges
from tests.support.builder import Builder
from tests.support.devices import fidelity
from tests.support.quantizing import noise_for, trial
from tests.support.transforming import observe, transformed

MASKS = {
    "product": lambda b, keep: b.op("MUL", [b.op("SUB", [1.0, keep]), -1e9]),
    "shifted": lambda b, keep: b.op("ADD", [b.op("MUL", [keep, 1e4]), -1e4]),
    "reshaped": lambda b, keep: b.op("MUL", [b.op("RESHAPE", [b.op("SUB", [1.0, keep]), [1, 8]], (1, 8)), -1e9]),
    "compared": lambda b, keep: b.op("MUL", [b.op("CAST", [b.op("EQUAL", [keep, 0.0], dtype="bool")]), -1e9]),
}


@pytest.mark.parametrize("mask", MASKS.values(), ids=MASKS)
def test_a_computed_mask_shrinks_and_still_masks(tmp_path, mask):
    b = Builder()
    logits = b.op("ADD", [b.dense(b.input((1, 8)), 8), mask(b, b.input((1, 8)))])
    model = b.model(b.op("SOFTMAX", [logits], beta=1.0))
    x, keep = noise_for(model)
    keep[:, 0] = 1
    arrays = [x, (keep > 0).astype(np.float32)]
    result, _ = transformed(model, tame_masks, arrays)
    assert max(np.abs(tensor.real()).max() for tensor in result.tensors() if tensor.is_constant) < 100
    assert trial(tmp_path, model, arrays).sqnr > 24


@pytest.mark.parametrize("granularity", ["per-channel", "per-tensor"])
@pytest.mark.parametrize("fill", [-1e9, -3e38, -np.inf])
def test_a_mask_in_a_bias_shrinks_and_still_masks(tmp_path, fill, granularity):
    b = Builder()
    model = b.model(b.op("SOFTMAX", [b.dense(b.input((1, 8)), 8, bias=np.r_[np.zeros(5), [fill] * 3])], beta=1.0))
    result, _ = transformed(model, tame_masks)
    assert result.graphs[0].operators[0].inputs[2].real().min() > -100
    quantized = trial(tmp_path, model, noise_for(model), granularity=granularity)
    assert quantized.sqnr > 24
    assert not quantized.wide


def test_padding_saturates_behind_a_factor_for_each_channel():
    b = Builder()
    padded = b.op("PADV2", [b.input((1, 4, 2)), [[0, 0], [1, 1], [0, 0]], -1e30], (1, 6, 2))
    model = b.model(b.op("REDUCE_MAX", [b.op("MUL", [padded, [0.5, 2.0]]), [1]], (1, 2)))
    stats = observe(model, noise_for(model))
    lowest_result = stats.ranges[model.graphs[0].outputs[0]][0]
    assert useful_ranges(model.graphs[0], stats, lambda _: "int8")[padded][0] == min(
        lowest_result * 2, lowest_result / 2
    )


def test_an_ordinary_product_is_left_alone():
    b = Builder()
    model = b.model(b.op("SOFTMAX", [b.op("MUL", [b.op("RELU", [b.input((1, 8))]), 100.0])], beta=1.0))
    result, _ = transformed(model, tame_masks)
    assert result.graphs[0].operators[1].inputs[1].real() == 100


@pytest.mark.parametrize(("kind", "low", "high"), [("RELU6", 0, 6), ("LOGISTIC", -6.5, 6.5), ("TANH", -3.25, 3.25)])
def test_a_range_ends_where_its_reader_saturates(kind, low, high):
    b = Builder()
    x = b.input((1, 8))
    model = b.model(b.op(kind, [b.op("RESHAPE", [x, [8]], (8,))]))
    stats = observe(model, [noise_for(model)[0] * 20])
    assert useful_ranges(model.graphs[0], stats, lambda _: "int8")[x] == (low, high)
    model.graphs[0].outputs.append(x)
    assert useful_ranges(model.graphs[0], stats, lambda _: "int8")[x] == stats.ranges[x]


def test_a_mask_that_is_cast_to_bool_runs_on_a_microcontroller():
    b = Builder()
    features, mask = b.dense(b.input((1, 8, 8)), 8), b.input((1, 8, 8), "int32")
    model = b.model(b.op("SELECT_V2", [b.op("CAST", [mask], dtype="bool"), features, 0.0]))
    arrays = [b.samples(16)[0], b.random.integers(-1, 2, (16, 8, 8), np.int32)]
    result = qtool.quantize(model, arrays, target="tflite-micro", effort="fast").model
    assert fidelity(model, result, arrays, "tflite-micro") > 30


@pytest.mark.parametrize(
    ("options", "least"),
    [({"target": "npu"}, 20), ({"mode": "int16"}, 40), ({"prefer": "integer", "keep_float": ["MEAN", "RSQRT"]}, 20)],
)
def test_a_row_of_padding_does_not_take_the_codes_of_a_normalization(tmp_path, options, least):
    b = Builder()
    x = b.input((1, 8, 32))
    root = b.op("RSQRT", [b.op("ADD", [b.op("MEAN", [b.op("MUL", [x, x]), [0, 2]], (8,)), 1e-12])])
    model, (rows,) = b.model(b.op("MUL", [x, b.op("RESHAPE", [root, [1, 8, 1]], (1, 8, 1))])), b.samples()
    rows[:, -2:] = 0
    assert trial(tmp_path, model, [rows], **options).sqnr > least


def test_the_root_of_a_count_keeps_its_whole_range(tmp_path):
    b = Builder()
    x, counts = b.input((1, 32)), b.input((1, 32))
    model = b.model(b.op("MUL", [x, b.op("RSQRT", [b.op("MAXIMUM", [counts, 1.0])])]))
    arrays = [b.samples()[0], np.float32(b.random.integers(0, 4, (64, 32)))]
    arrays[1][:, 0] = 3000
    assert trial(tmp_path, model, arrays, mode="int8", keep_float=["MAXIMUM", "RSQRT"]).sqnr > 30


@pytest.mark.parametrize(
    ("shape", "spread", "is_wide"),
    [((1, 2, 700), 0.01, True), ((1, 700), 0.01, True), ((1, 700), 5, False), ((1, 4, 700), 5, False)],
)
def test_a_long_flat_softmax_does_not_abort_a_microcontroller(shape, spread, is_wide):
    b = Builder()
    model = b.model(b.op("SOFTMAX", [b.input(shape)], beta=1.0))
    arrays = [spread * b.samples(16)[0]]
    result = qtool.quantize(model, arrays, target="tflite-micro", effort="fast")
    assert bool(result.report["wide_operators"]) == is_wide
    assert fidelity(model, result.model, arrays, "tflite-micro") > 20
