"""Precisions are chosen by the target's costs, so these tests ask the real delegate and never a clock."""

import itertools
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import qtool
from qtool.evaluation import latency
from qtool.model import Signature
from qtool.numerics.min_cut import cheapest_split, saving
from qtool.targets.xnnpack import XNNPACK
from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.quantizing import kinds, trial, weight_types, written


def image_model(activation, size=24):
    b = Builder()
    y = b.input((1, size, size, 32))
    for _ in range(3):
        y = activation(b, b.conv(b.depthwise(y), 32, size=3))
    return b.model(b.conv(y, 32)), b.samples(24)


def prelu(b, x):
    return b.op("PRELU", [x, b.random.uniform(0, 0.3, (1, 1, 32))])


def hard_swish(b, x):
    return b.op("HARD_SWISH", [x])


def transformer():
    b = Builder()
    x = b.input((1, 48, 64))
    queries, keys, values = (b.dense(x, 64) for _ in range(3))
    weights = b.op("SOFTMAX", [b.op("BATCH_MATMUL", [queries, keys], (1, 48, 48), adj_y=True)], beta=1.0)
    y = b.op("ADD", [x, b.op("BATCH_MATMUL", [weights, values], values.shape)])
    return b.model(b.dense(b.op("GELU", [b.dense(y, 128)]), 64)), [x + 0.5 for x in b.samples(24)]


def precisions(result, kind):
    return {op.outputs[0].dtype for op in result.model.operators() if op.kind == kind}


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize("activation", [prelu, hard_swish])
def test_by_default_no_operator_is_left_to_a_slow_kernel(tmp_path, activation, effort):
    model, data = image_model(activation)
    fast, integer = (trial(tmp_path, model, data, effort=effort, prefer=prefer) for prefer in (None, "integer"))
    assert undelegated(fast.model) == []
    assert fast.report["latency"]["undelegated"] == {}
    assert "int8" in precisions(fast, "CONV_2D")
    assert all(op["for_speed"] for op in fast.report["wide_operators"])
    assert fast.report["output"]["bytes"] < 1.1 * integer.report["output"]["bytes"]
    assert fast.sqnr > integer.sqnr - 0.5
    assert integer.wide == {}


@pytest.mark.parametrize(
    "options", [{"prefer": "integer"}, {"strict": True}, {"input_type": "int8"}, {"target": "tflite-micro"}]
)
def test_what_suggests_an_npu_keeps_every_operator_integer(options):
    result = qtool.quantize(*image_model(prelu), effort="fast", **options)
    assert result.report["operators"] == {"int8": 10}


def test_a_model_that_xnnpack_takes_nearly_whole_stays_integer():
    b = Builder()
    features = b.op("MEAN", [b.conv(b.depthwise(b.input((1, 24, 24, 32))), 32, activation="RELU"), [1, 2]], (1, 32))
    report = qtool.quantize(b.model(b.op("SOFTMAX", [b.dense(features, 10)], beta=1.0)), b.samples(24)).report
    assert (report["operators"], report["latency"]["undelegated"]) == ({"int8": 5}, {"SOFTMAX": 1})
    assert report["latency"]["ratio"] == pytest.approx(
        report["latency"]["quantized_ms"] / report["latency"]["float_ms"], 0.1
    )


def test_a_time_survives_interruptions_and_a_cpu_clock_that_stands_still(monkeypatch):
    monkeypatch.setattr(latency, "os", SimpleNamespace(name="posix"))
    assert latency.best_time([(9.0, 3.1), (7.0, 3.0), (8.0, 3.2)]) == 3.1
    assert latency.best_time([(3.0, 3.1), (3.1, 0.0), (3.2, 3.2)]) == 3.0
    assert latency.best_time([(3.0, 0.0), (3.1, 0.0)]) == 3.0


def test_a_transformer_gets_dynamic_range_unless_the_mode_is_named(tmp_path):
    model, data = transformer()
    free, named = trial(tmp_path, model, data), trial(tmp_path, model, data, mode="int8")
    assert (precisions(free, "FULLY_CONNECTED"), weight_types(free.model)) == ({"float32"}, {"int8"})
    assert precisions(named, "FULLY_CONNECTED") == {"int8"}
    assert precisions(named, "BATCH_MATMUL") == {"float32"}
    assert undelegated(free.model) == []
    assert free.sqnr > named.sqnr


def test_a_saved_recipe_keeps_the_freedom_of_layers(tmp_path):
    model, data = transformer()
    recipe = qtool.quantize(model, data).recipe
    assert written(tmp_path, model, data, recipe=recipe) == written(tmp_path, model, data)


def test_in_dynamic_range_a_slow_hybrid_layer_keeps_small_weights_and_computes_in_float(tmp_path):
    model, data = image_model(prelu)
    fast, hybrid = (trial(tmp_path, model, data, calibration=None, prefer=prefer) for prefer in (None, "integer"))
    assert [op.kind for op in undelegated(hybrid.model)] == ["DEPTHWISE_CONV_2D"] * 3
    assert undelegated(fast.model) == []
    assert {t.dtype for t in fast.model.tensors() if t.is_constant and len(t.shape) == 4} == {"int8"}
    assert fast.sqnr > hybrid.sqnr


@pytest.mark.parametrize(
    ("options", "flag"),
    [
        ({"prefer": "integer"}, "--prefer speed"),
        ({"mode": "int16"}, "--mode int8"),
        ({"weights": "int4", "mode": "int8"}, "--weights int8"),
    ],
)
def test_a_slow_result_says_so_and_check_names_the_operators(options, flag):
    result = qtool.quantize(*image_model(prelu), effort="fast", **options)
    (warning,) = (warning for warning in result.report["warnings"] if "slower" in warning)
    assert flag in warning
    findings = [finding for finding in qtool.check(result.model)["findings"] if finding["rule"] == "not-delegated"]
    assert {finding["tensor"] for finding in findings} <= {op.name for op in undelegated(result.model)}
    assert any(flag in finding["remedy"] for finding in findings)


def test_only_costly_operators_are_blamed_for_a_slow_result():
    def cause(model, data):
        result = qtool.quantize(model, data, effort="fast", prefer="integer").model
        assert undelegated(result)
        return latency.why_slower(result.graphs[0], XNNPACK)

    b = Builder()
    pooled = b.op("MEAN", [b.conv(b.input((1, 24, 24, 32)), 32), [1, 2]], (1, 32))
    assert "takes all its costly operators" in cause(b.model(b.op("SOFTMAX", [pooled], beta=1.0)), b.samples(4))
    assert cause(*image_model(prelu)) == "XNNPACK does not take 3 PRELU."


def test_a_slow_result_is_blamed_on_the_signature_that_has_data():
    model, (images,) = image_model(prelu)
    b = Builder(name="first")
    model.graphs.insert(0, b.finish(b.op("RELU", [b.input((1, 4))])))
    model.signatures = [Signature(g.name, g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for g in model.graphs]
    report = qtool.quantize(model, {"main": {"x": images}}, effort="fast", prefer="integer").report
    assert report["latency"]["undelegated"] == {"PRELU": 3}
    assert any("does not take 3 PRELU" in warning for warning in report["warnings"])


def test_the_summary_names_the_flag_for_an_npu(cli, tmp_path):
    model, data = image_model(prelu)
    qtool.save(model, tmp_path / "model.tflite")
    np.save(tmp_path / "data.npy", data[0])
    outcome = cli("quantize", tmp_path / "model.tflite", "--calibration", tmp_path / "data.npy")
    assert "--prefer integer" in outcome.out
    assert "Latency" in outcome.out
    assert qtool.check(tmp_path / "model.int8.tflite", strict=True)["ok"]


def test_strict_legalizes_hard_swish_with_operators_that_xnnpack_takes(tmp_path):
    result = trial(tmp_path, *image_model(hard_swish), strict=True)
    assert "HARD_SWISH" not in kinds(result.model)
    assert (undelegated(result.model), result.wide) == ([], {})
    assert result.sqnr > 22


@given(
    gains=st.lists(st.integers(-20, 20), min_size=1, max_size=6),
    links=st.lists(
        st.tuples(st.integers(1, 15), st.lists(st.integers(0, 7), min_size=2, max_size=4)), min_size=1, max_size=7
    ),
)
def test_the_cut_is_the_cheapest_split(gains, links):
    gains, moved = dict(enumerate(gains)), {7}
    splits = (list(split) for count in range(len(gains) + 1) for split in itertools.combinations(gains, count))
    best = max(saving(split, gains, links, moved) for split in splits)
    assert saving(cheapest_split(gains, links, moved), gains, links, moved) == best


def test_layers_behind_a_custom_operator_get_their_fastest_form():
    b = Builder()
    unknown = b.op("CUSTOM", [b.conv(b.input((1, 32, 32, 8)), 32)], (1, 32, 32, 32))
    b.graph.operators[-1].custom_code = "Unknown"
    result = b.depthwise(unknown)

    report = qtool.quantize(b.model(result), b.samples(8)).report

    assert {each["name"]: each["precision"] for each in report["wide_operators"]}[result.name] == "weight-only"


def test_a_padding_between_a_float_input_and_a_float_layer_is_not_rounded():
    b = Builder()
    padded = b.op("PAD", [b.input((1, 6, 6, 3)), [[0, 0], [1, 1], [1, 1], [0, 0]]], (1, 8, 8, 3))
    first = b.conv(padded, 8)

    result = qtool.quantize(b.model(b.conv(first, 8)), b.samples(8), keep_float=[first.name])

    assert [op.kind for op in result.model.operators()][:3] == ["PAD", "CONV_2D", "QUANTIZE"]


def test_int4_weights_do_not_cost_the_delegate_for_a_little_accuracy():
    b = Builder()
    sizes = np.where(np.arange(256) == 0, 100, 1)  # one large feature, which dynamic range rounds the others by
    model = b.model(b.dense(b.op("GELU", [b.input((1, 48, 256))]), 256, weights=b.weights(256, 256) * (sizes == 1)))
    result = qtool.quantize(model, np.float32(b.samples(24)[0] * sizes), weights="int4", allow_broken=True)
    assert undelegated(result.model) == []


@pytest.mark.parametrize(
    ("channels", "groups", "form"), [(8, 1, "weight-only"), (256, 1, "dynamic"), (48, 2, "weight-only")]
)
def test_dynamic_range_is_not_used_where_scaling_each_pixel_costs_more_than_it_saves(channels, groups, form):
    b = Builder()
    y = b.input((1, 56, 56, channels))
    model = b.model(b.conv(y, channels, size=1, weights=b.weights(channels, 1, 1, channels // groups)))

    assert qtool.quantize(model, effort="fast").report["operators"] == {form: 1}


def test_a_filter_as_large_as_the_image_keeps_its_small_channels_without_data(tmp_path):
    b = Builder()
    gains = np.float32([300, *[1] * 63])
    x = b.conv(b.input((1, 7, 7, 64)), 64, size=1, weights=np.diag(gains)[:, None, None], bias=np.zeros(64))
    options = {"padding": "VALID", "stride_h": 1, "stride_w": 1, "depth_multiplier": 1}
    y = b.op("DEPTHWISE_CONV_2D", [x, b.weights(1, 7, 7, 64) / gains, np.zeros(64)], (1, 1, 1, 64), **options)

    assert trial(tmp_path, b.model(y), b.samples(8), calibration=None).sqnr > 30


def test_a_layer_that_integers_barely_speed_up_gets_float_activations(tmp_path, monkeypatch):
    b = Builder()
    costly = hard_swish(b, b.conv(b.conv(b.input((1, 24, 24, 32)), 32, size=3), 64, size=3))
    model, data = b.model(hard_swish(b, b.conv(costly, 16, size=1))), b.samples(24)
    default = trial(tmp_path, model, data, effort="fast")
    monkeypatch.setattr("qtool.plan.speed._NEAR_TIE", 0)
    fastest = trial(tmp_path, model, data, effort="fast")
    assert default.report["operators"]["int8"] == fastest.report["operators"]["int8"] - 1
    assert default.sqnr > fastest.sqnr
    assert XNNPACK.total(default.model.graphs[0]) < 1.03 * XNNPACK.total(fastest.model.graphs[0])
