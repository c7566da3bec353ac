"""--cpu and --arithmetic, as far as any machine can judge them. test_arm.py holds them against emulated Arm."""

import numpy as np
import pytest

import qtool
from qtool.targets.costs import kernels_of
from qtool.targets.cpus import CPUS
from qtool.targets.float16_arithmetic import arithmetic_of
from tests.support.arm_models import convolutions, long_sums, separable
from tests.support.builder import Builder


def slower(report):
    return [each["message"] for each in report["diagnostics"] if each["code"] == "slower"]


def tiny():
    b = Builder()
    return b.model(b.op("TANH", [b.dense(b.input((1, 4)), 4)])), b.samples(8)


@pytest.mark.parametrize("cpu", CPUS[1:])
@pytest.mark.parametrize("make", [tiny, separable, convolutions])
def test_the_default_is_small_and_never_slower_than_float_by_the_costs(cpu, make):
    model, data = make()
    for calibration in (data, None):
        result = qtool.quantize(model, calibration, cpu=cpu, effort="fast")
        assert result.report["latency"]["estimated_ratio"] <= 1
        assert all(tensor.dtype == "int8" for tensor in result.model.tensors() if tensor.data and tensor.size > 500)


@pytest.mark.parametrize(("size", "precisions"), [(5, ["int8"]), (7, ["weight-only"] * 3), (11, ["dynamic"])])
def test_a_depthwise_filter_that_xnnpack_has_no_kernel_for_leaves_integers(size, precisions):
    b = Builder()
    x = b.depthwise(b.conv(b.input((1, 16, 16, 64)), 64), weights=b.weights(1, size, size, 64) * 8)
    graph = qtool.quantize(b.model(b.conv(x, 64)), b.samples(4), effort="fast").model.graphs[0]
    assert [each.precision for each in kernels_of(graph) if "CONV" in each.op.kind] == ["int8", *precisions, "int8"]


def test_a_grouped_convolution_in_dynamic_range_has_the_scales_that_its_kernel_needs():
    b = Builder()
    model = b.model(b.conv(b.input((1, 8, 8, 32)), 32, weights=b.weights(32, 3, 3, 8)))
    report = qtool.quantize(model, b.samples(4), mode="dynamic", granularity="per-tensor", effort="fast").report
    assert report["sqnr_db"] > 35


def test_an_lstm_is_integer_only_where_that_is_asked_for_since_that_kernel_is_slow():
    b = Builder()
    model, data = b.model(b.dense(b.lstm(b.input((1, 12, 32)), 64), 4)), b.samples(4)
    for options, is_integer in (({}, False), ({"prefer": "integer"}, True)):
        graph = qtool.quantize(model, data, effort="fast", **options).model.graphs[0]
        (lstm,) = (each for each in kernels_of(graph) if "LSTM" in each.op.kind)
        assert (lstm.precision == "int8") == is_integer
        assert {tensor.dtype for tensor in graph.tensors if tensor.is_constant and tensor.size > 1000} == {"int8"}


def test_the_warning_follows_the_named_cpu_and_not_this_machine():
    model, data = separable()
    integer = qtool.quantize(model, data, effort="fast", prefer="integer").model
    without_vnni, pi5 = (qtool.compare(model, integer, data, cpu=cpu, tensor_samples=0) for cpu in ("x86-avx2", "pi5"))
    assert "--cpu x86-avx2" in slower(without_vnni)[0]
    assert (slower(pi5), pi5["latency"]["cpu"]) == ([], "arm-dotprod")
    assert pi5["latency"]["ratio"] > 0


def test_a_generic_result_that_is_slower_here_names_the_flag(monkeypatch):
    monkeypatch.setattr("qtool.evaluation.latency.time_in_turns", lambda *_: [1.0, 2.0])
    model, data = tiny()
    assert "--cpu host" in slower(qtool.quantize(model, data).report)[0]
    assert not slower(qtool.quantize(model, data, cpu="pi4").report)


def test_the_search_chooses_float16_and_its_recipe_repeats_that(tmp_path):
    model, data = separable()
    first = qtool.quantize(model, data, cpu="pi5", output=tmp_path / "first.tflite")
    assert (arithmetic_of(first.model), first.report["proof"]) == ("float16", "simulated")
    assert (first.recipe["cpu"], first.recipe["arithmetic"]) == ("arm-dotprod", "float16")
    qtool.quantize(model, data, recipe=first.recipe, output=tmp_path / "again.tflite")
    assert (tmp_path / "first.tflite").read_bytes() == (tmp_path / "again.tflite").read_bytes()


@pytest.mark.parametrize("options", [{"cpu": "pi5"}, {"arithmetic": "float16"}])
def test_the_search_counts_the_operators_that_float16_adds_to_a_normalization(options):
    b = Builder()
    x = b.dense(b.input((1, 16, 64)), 64)
    squares = b.op("MEAN", [b.op("SQUARE", [x]), np.int32([2])], shape=(1, 16, 1), keep_dims=True)
    y = b.dense(b.op("MUL", [x, b.op("RSQRT", [squares])]), 64)
    result = qtool.quantize(b.model(y), [100 * b.samples(16)[0]], min_sqnr=45, **options)
    assert result.report["sqnr_db"] >= 45


def test_float16_is_not_chosen_where_it_overflows_or_is_not_measured():
    model, (images,) = separable()
    assert arithmetic_of(qtool.quantize(model, [images * 1e5], cpu="pi5").model) == "float32"
    assert arithmetic_of(qtool.quantize(model, cpu="pi5").model) == "float32"


def test_compare_shows_the_loss_that_this_machine_cannot_see():
    model, data = long_sums()
    plain, half = (
        qtool.compare(model, qtool.quantize(model, mode="float16", arithmetic=arithmetic).model, data)
        for arithmetic in ("float32", "float16")
    )
    assert (plain["simulated"], half["simulated"]) == (False, True)
    assert 30 < half["sqnr_db"] < plain["sqnr_db"] - 15


def test_a_model_keeps_the_arithmetic_that_it_asked_for():
    model, _ = tiny()
    model.metadata["reduced_precision_support"] = b"fp16accfp16"
    assert arithmetic_of(qtool.quantize(model).model) == "float16"
    assert arithmetic_of(qtool.quantize(model, arithmetic="float32").model) == "float32"


def test_float16_is_planned_for_the_cpu_that_has_it():
    latency = qtool.quantize(separable()[0], arithmetic="float16").report["latency"]
    assert (latency["cpu"], latency["estimated_ratio"] < 0.7) == ("arm-dotprod", True)


def test_the_command_line_records_what_host_stands_for(cli, tmp_path):
    model, (data,) = tiny()
    qtool.save(model, path := tmp_path / "model.tflite")
    np.save(tmp_path / "data.npy", data)
    report = cli("quantize", path, "--cpu", "host", "--json").report
    assert report["settings"]["cpu"] == report["latency"]["cpu"] in CPUS[1:]
    summary = cli("quantize", path, "--data", tmp_path / "data.npy", "--cpu", "Pi5", "--arithmetic", "float16").out
    assert all(words in summary for words in ("float16 simulated", "costs of --cpu arm-dotprod", "of this machine"))
    explored = cli("explore", path, "--cpu", "pi4", "--json").report
    assert all("--cpu arm-basic" in each["command"] for each in explored["candidates"])


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"cpu": "pi4", "arithmetic": "float16"}, "arm-basic has no float16"),
        ({"cpu": "pi5", "target": "tflite-micro"}, "--cpu describes LiteRT"),
        ({"cpu": "pentium"}, "cpu"),
    ],
)
def test_flags_that_do_not_fit_are_refused(options, words):
    with pytest.raises(qtool.UsageError, match=words):
        qtool.quantize(*tiny(), **options)
