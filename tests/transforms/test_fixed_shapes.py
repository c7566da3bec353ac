"""Fixed shapes, and what they make possible: dilated convolutions, and loops without TensorLists."""

import numpy as np
import pytest

import qtool
from qtool.errors import GateError, UsageError
from qtool.plan.prepare import plain_float
from qtool.runtime.probe import probe
from qtool.transforms.canonicalize.dilate import dilate_convolutions
from qtool.transforms.canonicalize.fix_shapes import fix_shapes
from qtool.transforms.legalize.unroll_loops import unroll_loops
from qtool.transforms.statistics import Statistics
from tests.support import devices, keras_models, litert
from tests.support.builder import Builder
from tests.support.keras_models import sqnr_on
from tests.support.quantizing import kinds, noise_for
from tests.support.transforming import assert_same_outputs, transformed


def fixed(model):
    result = model.copy()
    fix_shapes(result, {tensor: tensor.shape for tensor in result.graphs[0].inputs}, probe)
    for graph in result.graphs:
        graph.tidy()
    return result


def is_fixed(model):
    return all(-1 not in tensor.declared_shape for tensor in model.tensors())


def test_the_given_shape_is_written_and_nothing_computes_it():
    model, data = keras_models.flattening(), Builder().random.normal(size=(8, 3, 6, 6, 3)).astype(np.float32)
    result = qtool.quantize(model, data, input_shape={"x0": (3, 6, 6, 3)}, effort="fast", prefer="integer").model
    assert kinds(result) == ["QUANTIZE", "CONV_2D", "RESHAPE", "FULLY_CONNECTED", "DEQUANTIZE"]
    assert is_fixed(result)
    assert result.graphs[0].outputs[0].shape == (3, 4)
    assert litert.sqnr(*(devices.outputs(each, [data], "litert") for each in (model, result))) > 30


def test_a_shape_that_no_runtime_could_hold_is_refused():
    with pytest.raises(qtool.UsageError, match="over the limit"):
        qtool.quantize(keras_models.flattening(), input_shape={"x0": (10**11, 6, 6, 3)})


def test_onert_asks_for_fixed_shapes_where_it_fails_on_open_ones():
    pytest.importorskip("onert")
    model, data = keras_models.flattening(), Builder().random.normal(size=(16, 6, 6, 3)).astype(np.float32)
    with pytest.raises(qtool.FileError, match="Use --input-shape"):
        qtool.quantize(model, data, target="onert", effort="fast")
    assert qtool.quantize(model, data, target="onert", input_shape={"x0": (1, 6, 6, 3)}).report["sqnr_db"] > 25


def test_an_open_batch_stays_open_unless_it_is_asked_for():
    model = keras_models.flattening()
    assert not is_fixed(qtool.quantize(model, noise_for(model), effort="fast").model)


def test_a_device_needs_the_lengths_of_other_open_axes():
    model = keras_models.flattening()
    model.graphs[0].inputs[0].shape_signature = (-1, -1, 6, 3)
    with pytest.raises(UsageError, match="--input-shape x0="):
        qtool.quantize(model, noise_for(model), target="tflite-micro")


def test_a_shape_that_depends_on_values_stays_open():
    b = Builder()
    found = b.op("WHERE", [b.op("GREATER", [b.input((1, 8)), 0.0], dtype="bool")], (1, 2), "int64")
    model = keras_models.with_open_batch(b.model(b.op("SHAPE", [found], (2,), "int32", out_type="int32")))
    assert [tensor.name for tensor in fixed(model).tensors() if -1 in tensor.declared_shape] == [found.name]
    assert_same_outputs(model, fixed(model))


@pytest.mark.parametrize(
    ("lengths", "rates", "pads", "expected"),
    [
        ((17,), (4,), [[8, 0]], ["PAD", "RESHAPE", "CONV_2D", "RESHAPE"]),
        ((17,), (3,), [[3, 3]], ["RESHAPE", "CONV_2D", "RESHAPE"]),
        ((9,), (4,), [[0, 0]], ["RESHAPE", "CONV_2D", "RESHAPE"]),
        ((9, 11), (2, 3), [[2, 2], [3, 3]], ["CONV_2D"]),
        ((9, 11), (2, 2), [[0, 0], [1, 0]], ["PAD", "CONV_2D"]),
    ],
)
def test_batches_of_phases_become_a_dilated_convolution(lengths, rates, pads, expected):
    model = keras_models.dilated(lengths, rates, pads)
    result, _ = transformed(fixed(model), lambda graph, _: dilate_convolutions(graph))
    assert kinds(result) == [*expected, "RELU"]
    assert_same_outputs(model, result)


@pytest.mark.parametrize("model", [keras_models.dilated((17,), (4,), [[8, 0]]), keras_models.recurrent(False)])
def test_the_result_is_right_on_tflite_micro_from_samples_or_ranges(model):
    arrays = noise_for(model)
    for source in ({"calibration": arrays}, {"ranges": qtool.calibrate(model, arrays)}):
        result = qtool.quantize(model, **source, target="tflite-micro", effort="fast")
        assert is_fixed(result.model)
        assert result.report["wide_operators"] == []
        assert sqnr_on("tflite-micro", model, result.model, arrays) > 28
    assert qtool.compare(model, result.model, arrays, tensor_samples=4)["traces"][0]["matching"] == "origins"


def test_tensors_keep_their_places():
    model = keras_models.recurrent(True)
    before = {graph: list(graph.tensors) for graph in model.graphs}
    fix_shapes(model, {tensor: tensor.shape for tensor in model.graphs[0].inputs}, probe)
    assert "CUSTOM" not in kinds(model)
    for graph, tensors in before.items():
        assert graph.tensors[: len(tensors)] == tensors
        assert set(graph.used_tensors()) <= set(graph.tensors)


def test_tensor_lists_become_builtins():
    listed, sliced = keras_models.recurrent(True), keras_models.recurrent(False)
    assert_same_outputs(sliced, plain_float(listed))
    result = qtool.quantize(listed, arrays := noise_for(sliced), effort="fast")
    assert "CUSTOM" not in kinds(result.model)
    assert any("batch is fixed at 1" in warning for warning in result.report["warnings"])
    figure = sqnr_on("litert", sliced, result.model, arrays)
    assert figure > 28
    assert qtool.compare(listed, result.model, arrays, tensor_samples=0)["sqnr_db"] == pytest.approx(figure, abs=0.5)


def test_without_data_tensor_lists_stay_and_the_summary_says_so():
    result = qtool.quantize(keras_models.recurrent(True))
    assert kinds(result.model).count("CUSTOM") == 3
    assert any("Flex delegate" in warning for warning in result.report["warnings"])


def test_no_figure_is_claimed_past_a_list_operator_that_stays():
    model = keras_models.recurrent(True)
    next(op for op in model.operators() if op.custom_code.endswith("SetItem")).custom_code = "FlexTensorListPushBack"
    report = qtool.quantize(model, noise_for(model), effort="fast").report
    assert report["sqnr_db"] is None
    assert any("was not measured" in warning for warning in report["warnings"])
    with pytest.raises(GateError, match="cannot be measured"):
        qtool.quantize(model, noise_for(model), min_sqnr=10)


def test_the_cast_that_older_converters_leave_in_a_loop_does_not_keep_it_from_an_npu():
    model = keras_models.recurrent(False, casts=True)
    result = qtool.quantize(model, arrays := noise_for(model), target="npu", effort="fast")
    assert {"CAST", "DYNAMIC_UPDATE_SLICE"}.isdisjoint(kinds(result.model))
    assert sqnr_on("litert", model, result.model, arrays) > 28


def test_a_loop_is_written_out_for_a_target_that_cannot_run_it():
    model = keras_models.recurrent(False)
    result, stats = fixed(model), Statistics()
    unroll_loops(result, stats, lambda op: op.kind != "WHILE", probe)
    assert len(result.graphs) == 1
    assert {"WHILE", "GATHER", "DYNAMIC_UPDATE_SLICE"}.isdisjoint(kinds(result))
    assert kinds(result).count("TANH") == 6
    assert_same_outputs(model, result)
