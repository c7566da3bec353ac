"""How onnx2tf spells normalizations, attention, masks and shapes."""

import numpy as np
import pytest

import qtool
from qtool.model import Tensor
from tests.support import litert
from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.keras_models import sqnr_on
from tests.support.quantizing import kinds, trial


def normalization(spelling):
    """One token is a row of padding, whose divisor is tiny."""
    b = Builder()
    x = b.input((1, 8, 32))
    centred = b.op("SUB", [x, b.op("MEAN", [x, [2]], (1, 8, 1), keep_dims=True)])
    variance = b.op("MEAN", [b.op("MUL", [centred, centred]), [2]], (1, 8, 1), keep_dims=True)
    root = b.op("SQRT", [b.op("ADD", [variance, 1e-12])], name="root")
    y = b.op("DIV", [centred, root]) if spelling == "quotient" else b.op("MUL", [centred, b.op("DIV", [1.0, root])])
    (samples,) = b.samples()
    samples[:, -1] = 0
    return b.model(b.dense(y, 16)), [samples]


@pytest.mark.parametrize("target", ["npu", "tflite-micro", "ethos-u"])
@pytest.mark.parametrize("spelling", ["quotient", "reciprocal"])
def test_a_division_by_a_root_is_all_integer(tmp_path, spelling, target):
    result = trial(tmp_path, *normalization(spelling), target=target)
    assert result.wide == {}
    assert result.sqnr > 22


def test_a_root_that_a_rule_names_stays(tmp_path):
    assert "SQRT" in kinds(trial(tmp_path, *normalization("quotient"), keep_float=["root"]).model)


@pytest.mark.parametrize(("dividend", "activation"), [(2.0, "NONE"), (1.0, "RELU_N1_TO_1"), (1.0, "NONE")])
def test_a_division_by_a_root_keeps_its_factor_its_clamp_and_its_shape(tmp_path, dividend, activation):
    b = Builder()
    root = b.op("SQRT", [b.op("LOGISTIC", [b.dense(b.input((1, 4, 8)), 1)])])
    y = b.op("DIV", [np.full((1, 4, 8), dividend), root], fused_activation_function=activation)
    result = trial(tmp_path, b.model(b.dense(y, 8)), b.samples(), target="tflite-micro")
    assert "DIV" not in kinds(result.model)
    assert result.sqnr > 25


def guarded_attention(weight=1.0):
    b = Builder()
    chances = b.op("SOFTMAX", [b.dense(b.input((1, 8, 16)), 8)], beta=1.0)
    is_nan = b.op("CAST", [b.op("NOT_EQUAL", [chances, chances], dtype="bool")])
    y = b.op("ADD", [b.op("MUL", [is_nan, 0.0]), b.op("MUL", [b.op("SUB", [weight, is_nan]), chances])])
    return b.model(b.dense(y, 8)), b.samples()


def test_a_guard_against_nan_that_changes_nothing_goes(tmp_path):
    result = trial(tmp_path, *guarded_attention(), target="npu")
    assert result.wide == {}
    assert result.sqnr > 25


def test_a_guard_that_changes_the_values_stays(tmp_path):
    result = trial(tmp_path, *guarded_attention(weight=2.0), mode="weight-only")
    assert "NOT_EQUAL" in kinds(result.model)
    assert result.sqnr > 35


@pytest.mark.parametrize(("order", "stays"), [(np.arange(8), False), (np.arange(8)[::-1], True)])
def test_a_gather_of_every_row_in_its_order_is_a_change_of_shape(tmp_path, order, stays):
    b = Builder()
    column = b.op("RESHAPE", [b.dense(b.input((1, 16)), 8), [8, 1]], (8, 1))
    taken = b.op("GATHER", [column, order.reshape(1, 1, 1, 8)], (1, 1, 1, 8, 1))
    y = b.dense(b.op("RESHAPE", [taken, [1, 8]], (1, 8)), 8)
    result = trial(tmp_path, b.model(y), b.samples(), mode="dynamic")
    assert kinds(result.model).count("GATHER") == stays
    assert stays or "RESHAPE" not in kinds(result.model)
    assert result.sqnr > 35


def test_changes_of_shape_that_leave_the_batch_open_stay_so(tmp_path):
    b = Builder()
    pairs = b.op("RESHAPE", [b.dense(b.input((1, 16)), 8), [-1, 4, 2]], (1, 4, 2))
    model = b.model(b.op("RESHAPE", [pairs, [-1, 2, 4]], (1, 2, 4)))
    qtool.quantize(model, output=tmp_path / "small.tflite")
    assert litert.run_resized(tmp_path / "small.tflite", b.samples(3)[0])[0].shape == (3, 2, 4)


@pytest.mark.parametrize("shape", [(6, 32, 1), (2, 32, 3)])
def test_tokens_as_columns_get_a_dense_layer_with_a_scale_for_each_channel(tmp_path, shape):
    b = Builder()
    columns = b.op("RESHAPE", [b.input((1, 6, 32)), shape], shape)
    y = b.op("BATCH_MATMUL", [columns, b.weights(32, 24)], (shape[0], shape[2], 24), adj_x=True)
    result = trial(tmp_path, b.model(b.op("ADD", [y, 20 * np.ones(24)])), b.samples(), mode="int8")
    assert "BATCH_MATMUL" not in kinds(result.model)
    assert "ADD" not in kinds(result.model)
    assert result.sqnr > 35


def computing_lengths(converter):
    b = Builder()
    x = b.dense(b.input((1, 4, 16)), 16)
    shape = b.op("GATHER", [b.op("SHAPE", [x], (3,), "int32", "sides", out_type="int32"), [1, 2]], (2,), "int32")
    rows = b.op("RESHAPE", [x, shape], (4, 16))
    x.shape_signature, rows.shape_signature = (1, -1, -1), (-1, -1)
    model = b.model(b.op("TANH", [rows]))
    model.description = converter
    return model, b.samples()


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_lengths_that_follow_from_fixed_inputs_are_not_computed(tmp_path, mode):
    result = trial(tmp_path, *computing_lengths("onnx2tf flatbuffer_direct"), mode=mode)
    assert undelegated(result.model) == []
    assert result.sqnr > 25


def test_a_stored_recipe_may_name_the_operator_that_computes_lengths(tmp_path):
    recipe = {"version": 1, "rules": [{"tensor": "sides", "precision": "float32", "found": True}]}
    assert trial(tmp_path, *computing_lengths("onnx2tf flatbuffer_direct"), recipe=recipe).sqnr > 25


def squeezed_convolutions():
    b = Builder()
    x = b.input((1, 8, 32))
    for _ in range(2):
        x = b.op("TRANSPOSE", [b.op("EXPAND_DIMS", [x, 2], (1, 8, 1, 32)), [0, 2, 3, 1]], (1, 1, 32, 8))
        x = b.op("TRANSPOSE", [b.conv(x, 8, size=1), [0, 3, 1, 2]], (1, 8, 1, 32))
        x = b.op("TANH", [b.op("SQUEEZE", [x], (1, 8, 32), squeeze_dims=[2])])
    return b.model(x), b.samples()


def cropped():
    b = Builder()
    first = b.op("SLICE", [b.dense(b.input((1, 4, 16)), 16), [0, 0, 0], [1, 4, 16]], (1, 4, 16))
    return b.model(b.op("RESHAPE", [first, [1, 64]], (1, 64))), b.samples()


def columns():
    b = Builder()
    return b.model(b.op("BATCH_MATMUL", [b.input((1, 64, 1)), b.weights(64, 32)], (1, 1, 32), adj_x=True)), b.samples()


def long_mean():
    b = Builder()
    x = b.conv(b.input((1, 64, 64, 3)), 4, activation="RELU")
    return b.model(b.op("SUB", [x, b.op("MEAN", [x, [1, 2, 3]], (1, 1, 1, 1), keep_dims=True)])), b.samples(8)


@pytest.mark.parametrize(
    ("make", "shape"),
    [
        (lambda: computing_lengths("MLIR Converted."), (1, 7, 16)),
        (squeezed_convolutions, (1, 8, 64)),
        (cropped, (1, 9, 16)),
        (columns, (4, 64, 1)),
        (long_mean, (2, 32, 32, 3)),
        (guarded_attention, (3, 8, 16)),
    ],
)
def test_an_input_that_could_be_resized_still_can(tmp_path, make, shape):
    trial(tmp_path, *make(), mode="int8", prefer="integer")
    values = np.float32(Builder().random.normal(size=shape))
    assert (
        litert.sqnr(*(litert.run_resized(tmp_path / f"{name}.tflite", values) for name in ("float", "quantized"))) > 20
    )


def test_a_product_with_ones_that_only_broadcasts_is_not_stored(tmp_path):
    b = Builder()
    x = b.dense(b.input((1, 64, 32)), 32)
    length = b.op("SQRT", [b.op("SUM", [b.op("MUL", [x, x]), [2]], (1, 64, 1), keep_dims=True)])
    y = b.op("DIV", [x, b.op("MUL", [length, np.ones((1, 64, 32))])])
    result = trial(tmp_path, b.model(y), b.samples(), mode="dynamic")
    assert max(tensor.size for tensor in result.model.tensors() if tensor.is_constant) == 32 * 32
    assert result.sqnr > 35


@pytest.mark.parametrize("target", ["tflite-micro", "gpu"])
def test_ids_and_a_mask_in_int64_reach_a_device_that_cannot_cast_them(tmp_path, target):
    b = Builder()
    ids, mask = b.input((1, 8), "int64"), b.input((1, 8), "int64")
    tokens = b.op("GATHER", [b.weights(16, 16), b.op("CAST", [ids], dtype="int32")], (1, 8, 16))
    places = np.stack([np.zeros(8, int), np.arange(8)], -1).reshape(1, 1, 8, 1, 2)
    seen = b.op("GATHER_ND", [b.op("CAST", [mask], dtype="bool"), places], (1, 1, 8, 1), "bool")
    model = b.model(b.dense(b.op("MUL", [b.op("CAST", [seen]), tokens]), 8))
    data = [b.random.integers(16, size=(32, 8)), b.random.integers(2, size=(32, 8))]

    qtool.save(model, tmp_path / "float.tflite")
    result = qtool.quantize(model, data, target=target, effort="fast", output=tmp_path / "small.tflite")

    assert [port.dtype for port in result.model.graphs[0].inputs] == ["int32", "int32"]
    actual = litert.run(tmp_path / "small.tflite", [np.int32(each) for each in data])
    assert litert.sqnr(litert.run(tmp_path / "float.tflite", data), actual) > 30


def test_a_gather_of_stored_places_runs_on_onert():
    b = Builder()
    places = b.random.integers(4, size=(1, 6, 3)) * [0, 1, 1]
    model = b.model(b.op("GATHER_ND", [b.dense(b.input((1, 4, 8)), 4), places], (1, 6)))
    data = b.samples()
    assert sqnr_on("onert", model, qtool.quantize(model, data, target="onert", effort="fast").model, data) > 30


@pytest.mark.parametrize("is_merged", [True, False])
@pytest.mark.parametrize("is_time_major", [True, False])
def test_a_bidirectional_lstm_runs_on_a_microcontroller(is_time_major, is_merged):
    b = Builder()
    sides = (5, 1) if is_time_major else (1, 5)
    x = b.op("RESHAPE", [b.input((1, 5, 8)), [*sides, 8]], (*sides, 8))
    forward, backward = ([b.weights(6, 8) for _ in range(4)] + [b.weights(6, 6) for _ in range(4)] for _ in range(2))
    rest = [None] * 3 + [np.zeros(6)] * 4 + [None] * 2
    states = [Tensor(f"state{n}", (1, 6), is_variable=True) for n in range(4)]
    inputs = [x, *forward, *rest, *backward, *rest, *states, *[None] * 9]
    options = {"fused_activation_function": "TANH", "merge_outputs": is_merged, "time_major": is_time_major}
    b.op("BIDIRECTIONAL_SEQUENCE_LSTM", inputs, (*sides, 12 if is_merged else 6), **options)
    results = b.graph.operators[-1].outputs
    results += [] if is_merged else [Tensor("backward", (*sides, 6))]
    model, data = b.model(*results), b.samples()

    result = qtool.quantize(model, data, target="tflite-micro", effort="fast")

    assert kinds(result.model).count("UNIDIRECTIONAL_SEQUENCE_LSTM") == 2
    assert result.report["wide_operators"] == []
    assert sqnr_on("tflite-micro", model, result.model, data) > 28


@pytest.mark.parametrize(("offset", "steps"), [(0.0, []), (1.0, ["ADD"])])
def test_factors_of_one_and_offsets_of_zero_go(tmp_path, offset, steps):
    b = Builder()
    x = b.op("TANH", [b.dense(b.input((1, 4, 16)), 16)])
    y = b.op("ADD", [b.op("MUL", [x, np.ones((4, 1))]), np.full((4, 1), offset)])
    result = trial(tmp_path, b.model(b.dense(y, 8)), b.samples(), target="tflite-micro")
    assert [kind for kind in kinds(result.model) if kind in ("ADD", "MUL", "MAXIMUM")] == steps
    assert result.sqnr > 28
