"""What exporters leave behind: odd biases, idle clamps, attention as a dense layer, and arithmetic on constants."""

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.quantizing import kinds, trial


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic", "weight-only"])
@pytest.mark.parametrize("layer", [lambda b, x: b.conv(x, 8), lambda b, x: b.dense(x, 8)])
def test_a_bias_with_several_axes_is_quantized(tmp_path, layer, mode, effort):
    b = Builder()
    model = b.model(layer(b, b.input((1, 6, 6, 8))))
    next(model.operators()).operand(2).shape = (1, 1, 1, 8)
    result = trial(tmp_path, model, b.samples(), mode=mode, effort=effort)
    assert result.sqnr > 30
    assert mode == "int16" or undelegated(result.model) == []


def clamped_twice(first, second, between=lambda b, x: x):
    b = Builder()
    y = between(b, b.conv(b.input((1, 6, 6, 4)), 8, activation=first))
    return b.model(b.conv(b.op(second, [y]), 4)), [5 * np.float32(each) for each in b.samples()]


@pytest.mark.parametrize(
    ("first", "second", "between", "stays"),
    [
        ("RELU6", "RELU", lambda b, x: x, False),
        ("RELU", "RELU", lambda b, x: b.op("CONCATENATION", [x, x], (1, 6, 6, 16), axis=3), False),
        ("RELU", "RELU6", lambda b, x: x, True),
        ("RELU_N1_TO_1", "RELU", lambda b, x: x, True),
        ("RELU", "RELU", lambda b, x: b.op("CONCATENATION", [x, b.op("NEG", [x])], (1, 6, 6, 16), axis=3), True),
        ("RELU", "RELU", lambda b, x: b.op("MINIMUM", [x, np.linspace(-3, 3, 8)]), True),
    ],
)
def test_a_clamp_goes_only_if_it_can_do_nothing(tmp_path, first, second, between, stays):
    result = trial(tmp_path, *clamped_twice(first, second, between), mode="weight-only")
    assert (second in kinds(result.model)) == stays
    assert result.sqnr > 35


def one_head_of_attention():
    b = Builder()
    x = b.input((1, 12, 16))
    queries, keys = b.dense(x, 16), b.op("RESHAPE", [b.dense(x, 16), [12, 16]], (12, 16))
    return b.model(b.op("FULLY_CONNECTED", [queries, keys, None], (1, 12, 12), keep_num_dims=True)), b.samples()


@pytest.mark.parametrize("target", ["npu", "tflite-micro", "ethos-u"])
def test_a_dense_layer_with_computed_weights_becomes_integer(tmp_path, target):
    result = trial(tmp_path, *one_head_of_attention(), target=target)
    assert result.wide == {}
    assert result.sqnr > 30


def test_xnnpack_takes_a_dense_layer_with_computed_weights(tmp_path):
    result = trial(tmp_path, *one_head_of_attention(), mode="dynamic")
    assert undelegated(result.model) == []
    assert result.sqnr > 35


@pytest.mark.parametrize(
    "options", [{"target": "tflite-micro"}, {"target": "npu"}, {"target": "gpu"}, {"mode": "int8"}]
)
def test_a_table_of_sines_is_computed_ahead_for_a_device(tmp_path, options):
    b = Builder()
    periods = b.op("POW", [100.0, b.op("FLOOR_DIV", [np.arange(16.0), 8.0])])
    positions = b.op("SIN", [b.op("DIV", [50 * np.arange(12.0).reshape(1, 12, 1), periods])])
    x = b.op("ADD", [b.input((1, 12, 16)), positions])
    result = trial(tmp_path, b.model(b.dense(x, 300)), b.samples(), **options)
    assert not {"POW", "DIV", "SIN"}.intersection(kinds(result.model))
    assert result.sqnr > 30


def test_tied_weights_are_stored_once_and_in_int8(tmp_path):
    b = Builder()
    weights = b.constant(b.weights(64, 256))
    codes = b.dense(b.input((1, 256)), 64, weights=weights)
    decoded = b.op("FULLY_CONNECTED", [codes, b.op("TRANSPOSE", [weights, [1, 0]], (256, 64)), None], (1, 256))
    result = trial(tmp_path, b.model(decoded), b.samples(), mode="int8")
    assert result.report["output"]["bytes"] < 2.3 * weights.size


def test_a_dense_layer_on_six_axes_keeps_its_computed_weights(tmp_path):
    b = Builder()
    rows = b.input((1, 1, 2, 2, 3, 16))
    keys = b.op("RESHAPE", [b.dense(rows, 16), [12, 16]], (12, 16))
    scores = b.op("FULLY_CONNECTED", [rows, keys, None], (1, 1, 2, 2, 3, 12), keep_num_dims=True)
    assert trial(tmp_path, b.model(scores), b.samples(), mode="dynamic").sqnr > 35


def test_a_sum_of_rows_and_columns_stays_the_smaller_form(tmp_path):
    b = Builder()
    grid = b.op("ADD", [b.weights(1, 6, 1, 16), b.weights(1, 1, 6, 16)])
    model = b.model(b.dense(b.op("ADD", [b.input((1, 6, 6, 16)), grid]), 2000))
    assert kinds(trial(tmp_path, model, b.samples(8), target="tflite-micro").model).count("ADD") == 2


def test_the_indices_of_a_resize_do_not_make_the_file_larger(tmp_path):
    b = Builder()
    pixels = b.op("RESHAPE", [b.dense(b.input((1, 128)), 256), [256]], (256,))
    parts = []
    for _ in range(16):
        rows = b.op("BROADCAST_TO", [b.random.integers(256, size=(64, 1)), [64, 64]], (64, 64), "int32")
        parts.append(b.op("GATHER", [pixels, rows], (64, 64)))
    result = trial(tmp_path, b.model(b.op("ADD_N", parts)), b.samples(), mode="dynamic")
    assert result.report["output"]["bytes"] < result.report["input"]["bytes"]
    assert result.sqnr > 35


def one_dimensional(b, x, sides):
    """A convolution of [1, 8, 20], as PyTorch exports it."""
    image = b.op("TRANSPOSE", [b.op("RESHAPE", [x, [1, 8, *sides]], (1, 8, *sides)), [0, 2, 3, 1]], (1, *sides, 8))
    y = b.op("TRANSPOSE", [b.conv(image, 8, size=1), [0, 3, 1, 2]], (1, 8, *sides))
    return b.op("RESHAPE", [y, [1, 8, 20]], (1, 8, 20))


@pytest.mark.parametrize("options", [{"target": "tflite-micro"}, {"mode": "dynamic"}])
@pytest.mark.parametrize("sides", [(1, 20), (20, 1)])
def test_one_dimensional_convolutions_are_transposed_only_at_the_ends(tmp_path, sides, options):
    b = Builder()
    first = one_dimensional(b, b.input((1, 8, 20)), sides)
    scaled = b.op("ADD", [b.op("MUL", [first, np.linspace(0.5, 2, 8)[:, None]]), np.linspace(-1, 1, 20)])
    second = one_dimensional(b, b.op("RELU", [scaled]), sides)
    y = one_dimensional(b, b.op("ADD", [first, second]), sides)
    result = trial(tmp_path, b.model(y), b.samples(), **options)
    assert kinds(result.model).count("TRANSPOSE") == 2
    assert result.sqnr > 28


def test_the_error_of_a_transposed_result_is_laid_to_the_operator_that_computes_it():
    b = Builder()
    y = one_dimensional(b, b.op("TANH", [one_dimensional(b, b.input((1, 8, 20)), (1, 20))]), (1, 20))
    model, data = b.model(y), b.samples(8)
    result = qtool.quantize(model, data, target="tflite-micro", effort="fast").model
    tensors = qtool.compare(model, result, data)["tensors"]
    rounding = {each["operator"] for each in tensors if each["own_sqnr_db"] < 100}
    assert rounding == {"input", "CONV_2D", "TANH"}


def unrolled(steps, width):
    b = Builder()
    state, weights = b.input((1, width)), b.constant(b.weights(width, width))
    for _ in range(steps):
        state = b.op("TANH", [b.op("FULLY_CONNECTED", [state, weights, None], (1, width))])
    return b.model(state), b.samples()


def test_the_steps_of_an_unrolled_loop_get_no_biases_that_outweigh_their_weights(tmp_path):
    result = trial(tmp_path, *unrolled(20, 32), target="tflite-micro", effort="normal")
    assert not any(op.input(2) for op in result.model.operators())
    assert result.sqnr > 15


def test_a_result_that_is_larger_than_the_original_says_so(tmp_path):
    def codes(steps, width):
        return [each["code"] for each in trial(tmp_path, *unrolled(steps, width), target="npu").report["diagnostics"]]

    assert "hardly-smaller" in codes(20, 16)
    assert "hardly-smaller" not in codes(2, 64)


def test_a_slice_of_a_stored_state_is_computed_ahead(tmp_path):
    b = Builder()
    states = b.constant(b.weights(2, 16))
    first, second = (b.op("SLICE", [states, [row, 0], [1, 16]], (1, 16)) for row in range(2))
    y = b.op("MUL", [b.dense(b.op("ADD", [b.input((1, 16)), first]), 16), second])
    result = trial(tmp_path, b.model(y), b.samples(), target="gpu")
    assert "SLICE" not in kinds(result.model)
    assert result.sqnr > 30
