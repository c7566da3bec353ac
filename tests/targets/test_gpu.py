"""What qtool writes for the GPU, as far as a CPU can tell. tests/runtime/test_gpu.py runs it on the accelerator."""

import numpy as np
import pytest

import qtool
from qtool.errors import GateError, UsageError
from qtool.runtime import gpu
from qtool.targets import TARGETS, gpu_hazards
from qtool.transforms.statistics import Statistics
from tests.support import litert
from tests.support.builder import Builder
from tests.support.devices import outputs
from tests.support.gpu_cases import (
    DECLINED,
    HAZARDS,
    MISCOMPUTED,
    OVERFLOWS,
    layer_norm,
    masked,
    share_of_sum,
    side_by_side,
)
from tests.support.operator_cases import build
from tests.support.quantizing import kinds, weight_types


@pytest.fixture(autouse=True)
def _without_a_driver(monkeypatch):
    monkeypatch.setattr(gpu, "has_driver", lambda: False)


def severities(model, target):
    return {finding["severity"] for finding in qtool.check(model, target)["findings"] if finding["rule"] == "gpu"}


def agreement(first, second, arrays, runtime="litert"):
    return litert.sqnr(outputs(first, arrays, runtime), outputs(second, arrays, runtime))


@pytest.mark.parametrize("name", HAZARDS)
def test_a_hazard_is_reported_and_written_in_an_equivalent_form(name, monkeypatch):
    case, options = HAZARDS[name]
    model, arrays = build(case)
    mended = qtool.quantize(model, arrays, effort="fast", **options).model
    monkeypatch.setattr(gpu_hazards, "avoid_hazards", lambda _: None)
    plain = qtool.quantize(model, arrays, effort="fast", **options).model
    assert (severities(plain, "litert"), severities(plain, "gpu")) == ({"warning"}, {"error"})
    assert severities(mended, "litert") == set()
    # Kernels round their sums differently, and dynamic range takes a scale from all the values that it is given.
    least = 100 if options["mode"] == "weight-only" or case == "EMBEDDING_LOOKUP" else 40
    assert min(agreement(plain, mended, arrays, runtime) for runtime in ("litert", "builtin")) > least


@pytest.mark.parametrize("name", ["groups and a stride", "flattened rows", "unpacked matrix", "unpacked multiplier"])
def test_an_equivalent_form_takes_any_batch(name):
    case, options = HAZARDS[name]
    model, (array,) = build(case)
    for tensor in (*model.graphs[0].inputs, *model.graphs[0].outputs):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    assert agreement(model, qtool.quantize(model, **options).model, [array[None, :3, 0]]) > 15


def test_a_cpu_that_stands_in_keeps_the_small_channels_of_a_depthwise_layer():
    b, sizes = Builder(), np.geomspace(1, 1000, 16)
    model = b.model(b.depthwise(b.input((1, 8, 8, 16)), weights=b.weights(1, 3, 3, 16) / sizes))
    arrays = [np.float32(b.samples(16)[0] * sizes)]
    assert agreement(model, qtool.quantize(model, arrays, target="gpu").model, [arrays[0][:, None]]) > 35


@pytest.mark.parametrize("mode", ["dynamic", "float16"])
def test_a_batch_of_constant_matrices_on_the_left_is_moved_unless_it_is_broadcast(mode):
    model, arrays = build(lambda b: b.op("BATCH_MATMUL", [b.weights(2, 70, 50), b.x((2, 50, 6))], (2, 70, 6)))
    assert agreement(model, qtool.quantize(model, target="gpu", mode=mode).model, arrays) > 30
    model, _ = build(lambda b: b.op("BATCH_MATMUL", [b.weights(2, 70, 50), b.x((3, 2, 50, 6))], (3, 2, 70, 6)))
    with pytest.raises(GateError, match="computed first operand"):
        qtool.quantize(model, target="gpu", mode=mode)


def test_int16_activations_are_warned_of():
    assert "GPU" in " ".join(qtool.quantize(*build("ADD"), mode="int16", effort="fast").report["warnings"])


@pytest.mark.parametrize("has_data", [False, True])
def test_what_is_legalized_computes_the_same(has_data):
    model, arrays = side_by_side([*OVERFLOWS, *DECLINED, *[share_of_sum] * has_data])
    exact = ["GATHER", "BATCH_MATMUL", "TRANSPOSE_CONV"]
    result = qtool.quantize(model, arrays if has_data else None, target="gpu", keep_float=exact)
    assert qtool.check(result.model, "gpu")["ok"]
    assert not qtool.check(model, "gpu")["ok"]
    assert agreement(model, result.model, arrays) > 90


def test_what_the_gpu_would_miscompute_is_written_in_a_form_that_computes_the_same():
    model, arrays = side_by_side(MISCOMPUTED)
    result = qtool.quantize(
        model, arrays, target="gpu", keep_float=["FULLY_CONNECTED", "TRANSPOSE_CONV"], effort="fast"
    ).model
    assert len(qtool.check(model, "gpu")["findings"]) >= len(MISCOMPUTED) - 2  # two are mended as a precaution
    assert qtool.check(result, "gpu")["findings"] == []
    assert agreement(model, result, arrays) > 90


def test_a_normalization_that_data_shows_to_be_safe_stays():
    model, arrays = build(lambda b: b.dense(layer_norm(b, size=3), 32))
    assert kinds(qtool.quantize(model, arrays, target="gpu").model) == kinds(model)
    assert "REDUCE_MAX" in kinds(qtool.quantize(model, target="gpu").model)


def test_a_row_of_zeros_is_no_overflow():
    model, (array,) = build(lambda b: b.dense(layer_norm(b), 32))
    array[:, :, 0] = 0
    assert qtool.quantize(model, [array], target="gpu").report["sqnr_db"] > 30


def test_only_a_constant_that_ends_in_a_softmax_is_a_mask():
    model, _ = build(lambda b: [masked(b), b.op("MINIMUM", [b.x(), 1e9])])
    result = qtool.quantize(model, target="gpu").model
    assert sorted(t.real().item() for t in result.tensors() if t.is_constant and t.size == 1) == [-1e4, 0.5, 1e9]
    assert [finding["rule"] for finding in qtool.check(model, "gpu")["findings"]] == ["float16-range"]


def test_values_beyond_float16_are_refused():
    model, arrays = build(lambda b: b.dense(b.op("MUL", [b.x((1, 64), 0, 1e3), 1e3], name="large"), 32))
    with pytest.raises(GateError, match=r"ends at 65,504, and large reaches 99\d,\d{3}"):
        qtool.quantize(model, arrays, target="gpu")


def test_an_operator_that_it_declines_is_refused():
    with pytest.raises(GateError, match="has no kernel for SVDF"):
        qtool.quantize(build("SVDF")[0], target="gpu")


@pytest.mark.parametrize("mode", ["int16", "uint8", "weight-only"])
def test_a_mode_that_it_gets_wrong_is_refused(mode):
    with pytest.raises(UsageError, match="Use --mode dynamic, float16 or int8"):
        qtool.quantize(*build("FULLY_CONNECTED"), target="gpu", mode=mode)


def test_weights_too_small_for_a_float16_scale_stay_float():
    model, _ = build(lambda b: b.dense(b.dense(b.x((1, 64)), 64, weights=b.weights(64, 64) * 1e-5), 32))
    result = qtool.quantize(model, target="gpu").model
    assert [op.operand(1).dtype for op in result.operators()] == ["float32", "int8"]


def test_a_table_is_int8_among_float16_weights():
    model, _ = side_by_side(["EMBEDDING_LOOKUP", "FULLY_CONNECTED"])
    assert weight_types(qtool.quantize(model, target="gpu", mode="float16").model) == {"int8", "float16"}


def test_without_a_driver_nothing_is_claimed(cli, tmp_path):
    model, (array,) = build("FULLY_CONNECTED")
    qtool.save(model, path := tmp_path / "model.tflite")
    np.save(data := tmp_path / "data.npy", array)
    arguments = ("quantize", path, "--calibration", data, "--target", "gpu", "-o", tmp_path / "gpu.tflite")
    assert "gpu was not run" in cli(*arguments).out
    report = cli(*arguments, "--json").report
    assert (report["proof"], report["proved_on"]) == ("simulated", None)
    assert cli("check", tmp_path / "gpu.tflite", "--target", "gpu", "--json").report["ran_on"] is None
    outcome = cli("compare", path, tmp_path / "gpu.tflite", "--data", data, "--runtime", "gpu")
    assert (outcome.code, "Install a Vulkan driver" in outcome.err) == (3, True)


@pytest.mark.parametrize(("outlier", "warns"), [(1, False), (300, True)])
def test_a_loss_that_only_a_cpu_would_have_is_told(outlier, warns):
    b = Builder()
    weights = b.weights(64, 256) * (np.arange(256) > 0)
    model, (x,) = b.model(b.dense(b.input((1, 256)), 64, weights=weights)), b.samples(256)
    x[:, 0] = outlier  # which no weight reads, but which sets the scale of a CPU's input

    report = qtool.quantize(model, x, target="gpu").report

    assert report["sqnr_db"] > 30
    assert any("On a CPU" in warning for warning in report["warnings"]) == warns


def test_an_operator_that_loses_its_fifth_axis_loses_the_version_for_it():
    model, _ = build(lambda b: b.op("SUB", [b.x((1, 2, 3, 2, 4)), b.y((1, 1, 3, 2, 4))]))
    next(model.operators()).version = 3
    graph, stats = model.graphs[0], Statistics()
    TARGETS["gpu"].lower(graph, "dynamic", stats, set())
    assert [op.version for op in graph.operators if op.kind == "SUB"] == [1]
