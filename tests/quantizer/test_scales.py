"""Ranges so unlike that integer kernels would refuse them, or compute wrongly."""

import numpy as np
import pytest

import qtool
from qtool.errors import FileError, GateError
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import trial

ROW = (1, 16)


def test_a_far_finer_scale_is_reached_without_overflow(tmp_path):
    b = Builder()
    x = b.input(ROW)
    huge = b.op("MUL", [b.op("RELU", [x]), 1e6])
    model = b.model(b.op("MINIMUM", [huge, b.op("TANH", [x])]), huge)
    assert trial(tmp_path, model, b.samples(), mode="int16").sqnr > 40


def test_hard_swish_with_a_tiny_output_loads(tmp_path):
    b = Builder()
    x = b.input(ROW)
    model = b.model(b.op("ADD", [b.op("HARD_SWISH", [x]), x]))
    assert trial(tmp_path, model, [-np.abs(b.samples()[0]) * 100 - 2.99]).sqnr > 30


def test_a_squared_difference_of_equal_values_does_not_abort(tmp_path):
    b = Builder()
    x, y = b.input(ROW), b.input(ROW)
    model = b.model(b.op("ADD", [b.op("SQUARED_DIFFERENCE", [x, y]), x]))
    assert trial(tmp_path, model, [b.samples()[0] * 100] * 2).sqnr > 30


@pytest.mark.parametrize("mode", ["int8", "int16"])
@pytest.mark.parametrize(("lowest", "stays_float"), [(0.05, True), (0.3, False)])
def test_division_stays_float_where_tiny_quotients_would_saturate(tmp_path, mode, lowest, stays_float):
    b = Builder()
    model = b.model(b.op("DIV", [b.input((1, 256)), b.input((1, 256))]))
    arrays = [b.random.random((16, 256)) ** 4, b.random.uniform(lowest, 1, (16, 256))]
    options = {"mode": mode, "prefer": "integer", "oldest_runtime": "litert-2.2"}  # the first with an int8 DIV
    result = trial(tmp_path, model, [array.astype(np.float32) for array in arrays], **options)
    assert bool(result.wide) == stays_float
    assert result.sqnr > 35


def test_a_comparison_stays_float_where_its_input_shares_a_range_too_wide(tmp_path):
    b = Builder()
    x = b.input(ROW)
    test = b.op("GREATER", [x, 0.0], dtype="bool", name="test")
    model = b.model(test, b.op("CONCATENATION", [x, b.op("MUL", [x, 1.3])], (1, 32), axis=1))
    result = trial(tmp_path, model, [np.sign(b.samples()[0]) * 110], input_type="int8")
    assert list(result.wide) == ["test"]
    assert result.sqnr > 30
    with pytest.raises(GateError, match="GREATER test"):
        qtool.quantize(model, [np.sign(b.samples()[0]) * 110], input_type="int8", strict=True)


def test_ids_packed_with_features_do_not_lend_them_their_range(tmp_path):
    b = Builder()
    x = b.input((1, 9))
    ids = b.op("CAST", [b.op("SLICE", [x, [0, 0], [1, 1]], (1, 1))], dtype="int32")
    rows = b.op("GATHER", [b.weights(500, 8), ids], (1, 1, 8))
    model = b.model(rows, b.dense(b.op("SLICE", [x, [0, 1], [1, 8]], (1, 8)), 4))
    (data,) = b.samples()
    data[:, 0] = b.random.integers(0, 500, len(data))
    assert trial(tmp_path, model, [data]).sqnr > 30


@pytest.mark.parametrize("output_type", ["int8", "float32"])
def test_a_poor_result_names_the_part_and_a_remedy(tmp_path, output_type):
    b = Builder()
    x = b.input(ROW)
    parts = [b.op("MUL", [x, 500.0]), b.op("LOGISTIC", [x], name="scores")]
    model = b.model(b.op("CONCATENATION", parts, (1, 32), axis=1))
    options = {"output_type": output_type, "strict": True, "allow_broken": True}
    (warning,) = trial(tmp_path, model, b.samples(), **options).report["warnings"]
    assert "scores has an SQNR" in warning
    assert ("--output-type" in warning) == (output_type == "int8")


@pytest.mark.parametrize("seed", range(4))
def test_a_mean_is_not_shifted_on_litert_without_its_delegate(tmp_path, seed):
    b = Builder(seed)
    x = b.op("RELU", [b.input((1, 7, 7, 64))])
    model, path = b.model(b.op("MEAN", [x, [1, 2]], (1, 1, 1, 64), keep_dims=True)), tmp_path / "out.tflite"
    samples = b.samples(16)
    qtool.quantize(model, samples, output_type="int8", strict=True, effort="fast", output=path)

    (step,) = next(op for op in qtool.load(path).operators() if op.kind == "MEAN").outputs[0].quantization.scale
    (own,), (delegated,) = (litert.run(path, samples, kernels) for kernels in ("builtin", "xnnpack"))
    assert abs((own - delegated).mean()) < 0.15 * step


def test_logits_well_below_the_lowest_maximum_seen_do_not_tie():
    b = Builder()
    model = b.model(b.op("SOFTMAX", [b.input((1, 4))], beta=1.0))
    levels = np.linspace(-300, -50, 32)[:, None]
    data, fresh = np.float32(levels - 200 * (np.arange(4) != 2)), np.float32([[-480, -340, -480, -480]])

    result = qtool.quantize(model, data, mode="int8", effort="fast")

    assert qtool.compare(model, result.model, fresh, tensor_samples=0)["sqnr_db"] > 30


def test_a_weight_that_makes_a_scale_overflow_is_named_as_damage():
    b = Builder()
    weights = b.random.normal(size=(16, 16))
    weights[0, 0] = 1e30
    y = b.dense(b.input(ROW), 16, weights=weights)
    squares = b.op("SQUARED_DIFFERENCE", [y, b.op("MEAN", [y, [1]], (1, 1), keep_dims=True)], name="squares")
    model = b.model(b.op("MEAN", [squares, [1]], (1, 1), keep_dims=True))
    (data,) = b.samples()
    data[:, 0] = 0

    with pytest.raises(FileError, match="weights ahead of squares are so large"):
        qtool.quantize(model, data, mode="int8", strict=True, effort="fast")
