"""What an accelerator lacks is written with what it has."""

import numpy as np
import pytest

import qtool
from qtool.targets.equivalents import EQUIVALENTS
from qtool.transforms.legalize.lowering import Lowering
from tests.support.builder import Builder
from tests.support.device_cases import FIVE_AXES, FORMS, binary, convolution, product, reduction
from tests.support.devices import fidelity, left_on_cpu, outputs
from tests.support.litert import sqnr
from tests.support.operator_cases import build
from tests.support.quantizing import kinds, noise_for
from tests.support.transforming import transformed

IMAGE = (1, 6, 6, 4)
MASK = np.arange(144).reshape(IMAGE) % 5 > 1


def mirror(mode):
    return lambda b, x: b.op("MIRROR_PAD", [x, [[0, 0], [2, 1], [0, 3], [0, 0]]], (1, 9, 9, 4), mode=mode)


def above_one(b, x):
    return b.op("ADD", [b.op("LOGISTIC", [x]), 1.0])


def strided(b, x):
    options = {"padding": "SAME", "stride_w": 4, "stride_h": 4}
    return b.op("CONV_2D", [x, b.weights(3, 5, 5, 4), np.zeros(3)], (1, 2, 2, 3), **options)


CASES = {
    "abs": lambda b, x: b.op("ABS", [x]),
    "reflect": mirror(0),
    "symmetric": mirror(1),
    "reverse": lambda b, x: b.op("REVERSE_V2", [x, [-2]], IMAGE),
    "gather": lambda b, x: b.op("GATHER", [x, [[1, 2, 3], [0, 0, 5]]], (1, 2, 3, 6, 4), axis=1),
    "gather_nd": lambda b, x: b.op("GATHER_ND", [x, [[[0, 4], [0, 5], [0, 1]]]], (1, 3, 6, 4)),
    "upsample": lambda b, x: b.op("GATHER", [x, np.arange(6).repeat(3)], (1, 6, 18, 4), axis=2),
    "select": lambda b, x: b.op("SELECT", [MASK, x, b.op("TANH", [x])]),
    "fill": lambda b, x: b.op("SELECT_V2", [MASK, 0.5, x]),
    "divide": lambda b, x: b.op("DIV", [x, above_one(b, x)], fused_activation_function="RELU"),
    "root": lambda b, x: b.op("SQRT", [above_one(b, x)]),
    "space_to_depth": lambda b, x: b.op("SPACE_TO_DEPTH", [x], (1, 3, 3, 16), block_size=2),
    "broadcast": lambda b, x: b.op("BROADCAST_TO", [x, (1, 2, *IMAGE[1:])], (1, 2, *IMAGE[1:])),
    "strided": strided,
    "group_mean": lambda b, x: b.op("MEAN", [x, [2, 3]], (1, 6, 1, 1), keep_dims=True),
    "split_mean": lambda b, x: b.op("MEAN", [x, [1, 3]], (1, 6)),
}


def model_of(function, shape=IMAGE):
    b = Builder()
    return b.model(function(b, b.input(shape)))


@pytest.mark.parametrize("name", CASES)
def test_the_equivalent_computes_the_same(name):
    def lower_the_last(graph, stats):
        last = graph.operators[-1]
        Lowering(stats, "int8", lambda op, _: op is not last, EQUIVALENTS, lambda _: ()).apply(graph)
        assert last not in graph.operators

    transformed(model_of(CASES[name]), lower_the_last)


@pytest.mark.parametrize("target", ["npu", "ethos-u"])
@pytest.mark.parametrize("name", CASES)
def test_nothing_is_left_to_the_cpu(name, target, tmp_path):
    model = model_of(CASES[name])
    arrays = noise_for(model)
    result, report, _ = qtool.quantize(model, arrays, target=target, effort="fast")
    assert (list(report["operators"]), report["warnings"]) == (["int8"], [])
    assert fidelity(model, result, arrays) > 30
    assert target != "ethos-u" or left_on_cpu(result, tmp_path) == []


@pytest.mark.parametrize("shape", [(1, 2, 2, 4096), (1, 2, 3, 4200), (1, 1, 2, 2048), (1, 2, 3, 70, 70), (2, 3, 5, 4)])
def test_large_groups_are_averaged_on_an_ethos_u(shape, tmp_path):
    def centred(b, x):
        groups = b.op("RESHAPE", [x, shape], shape)
        means = b.op("MEAN", [groups, list(range(2, len(shape)))], shape[:2] + (1,) * (len(shape) - 2), keep_dims=True)
        return b.op("RESHAPE", [means, [1, means.size]], (1, means.size))

    model = model_of(centred, (1, int(np.prod(shape))))
    arrays = [noise_for(model)[0] + np.linspace(0, 4, np.prod(shape), dtype="f")]
    result, report, _ = qtool.quantize(model, arrays, target="ethos-u", effort="fast")
    assert (report["warnings"], left_on_cpu(result, tmp_path)) == ([], [])
    assert fidelity(model, result, arrays) > 30


def test_arg_max_over_pytorchs_channels_runs_on_an_ethos_u(tmp_path):
    model = model_of(lambda b, x: b.op("ARG_MAX", [x, [1]], (1, 6, 4), "int32", output_type="int32"))
    result = qtool.quantize(model, arrays := noise_for(model), target="ethos-u", effort="fast").model
    assert left_on_cpu(result, tmp_path) == []
    assert np.mean(outputs(result, [arrays[0][:, None]], "builtin")[0][:, 0] == arrays[0].argmax(1)) > 0.95


def test_an_upsampled_sequence_takes_no_slice_for_each_step():
    model = model_of(lambda b, x: b.op("GATHER", [x, np.arange(300).repeat(4)], (1, 1200, 4), axis=1), (1, 300, 4))
    assert len(kinds(qtool.quantize(model, noise_for(model), target="npu", effort="fast").model)) < 6


def test_a_divisor_that_nears_zero_is_not_turned_into_a_product():
    model = model_of(lambda b, x: b.op("DIV", [x, b.op("EXP", [x])]))
    with pytest.raises(qtool.GateError, match="DIV"):
        qtool.quantize(model, noise_for(model), target="npu", effort="fast")


def test_what_only_some_npus_have_stays_int8_and_is_named():
    model = model_of(lambda b, x: b.op("BATCH_MATMUL", [x, b.op("TANH", [x])], (1, 6, 6, 6), adj_y=True))
    result, report, _ = qtool.quantize(model, noise_for(model), target="npu", effort="fast")
    assert (kinds(result), report["operators"]) == (["TANH", "BATCH_MATMUL"], {"int8": 2})
    [warning] = report["warnings"]
    assert "may run on the CPU, because only some NPUs have BATCH_MATMUL" in warning
    assert qtool.check(result, "npu")["ok"]


def test_an_npu_keeps_the_int64_classes_of_keras():
    model = model_of(lambda b, x: b.op("ARG_MAX", [x, [3]], IMAGE[:3], "int64", output_type="int64"))
    result = qtool.quantize(model, arrays := noise_for(model), target="npu", effort="fast").model
    assert np.mean(outputs(result, [arrays[0][:, None]], "builtin")[0][:, 0] == arrays[0].argmax(3)) > 0.95


def test_a_grouped_convolution_with_a_long_stride_runs_on_an_ethos_u(tmp_path):
    options = {"padding": "VALID", "stride_h": 4, "stride_w": 4}
    model = model_of(lambda b, x: b.op("CONV_2D", [x, b.weights(8, 4, 4, 2), b.weights(8)], (1, 1, 1, 8), **options))
    arrays = noise_for(model)
    result, report, _ = qtool.quantize(model, arrays, target="ethos-u", effort="fast")
    assert report["sqnr_db"] > 30
    assert left_on_cpu(result, tmp_path) == []
    whole = qtool.quantize(model, arrays, mode="int8", prefer="integer", effort="fast").model
    assert "Vela fails on a grouped" in str(qtool.check(whole, "ethos-u")["findings"])


LACKED_BY_ONERT = {
    "hard_swish": lambda b, x: b.op("HARD_SWISH", [x]),
    "prelu": lambda b, x: b.op("PRELU", [x, np.array([0.1, -0.4, 0, 1.5])]),
    "nearest": lambda b, x: b.op("RESIZE_NEAREST_NEIGHBOR", [x, [12, 18]], (1, 12, 18, 4), half_pixel_centers=True),
    "reflect": CASES["reflect"],
    "gather_nd": CASES["gather_nd"],
}


@pytest.mark.parametrize("name", LACKED_BY_ONERT)
def test_what_onert_lacks_is_replaced_and_check_says_so(name):
    model = model_of(LACKED_BY_ONERT[name])
    arrays = noise_for(model)
    (finding,) = qtool.check(model, target="onert")["findings"]
    assert "qtool quantize --target onert" in finding["remedy"]
    result = qtool.quantize(model, arrays, target="onert").model
    assert fidelity(model, result, arrays, "onert") > 35


WRONG_ON_ONERT = {
    "groups": convolution("CONV_2D", IMAGE, 6, groups=2),
    "ellipsis": FORMS["cmsis-nn", "int8"]["ellipsis"],
    "five axes sliced": lambda b: b.op("SLICE", [b.x(FIVE_AXES), [0, 1, 0, 0, 0], [1, 1, 3, 2, 4]], (1, 1, 3, 2, 4)),
    "five axes compared": binary("MAXIMUM", FIVE_AXES, FIVE_AXES),
    "five axes multiplied": product((2, 2, 2, 4, 8), (2, 2, 2, 8, 4)),
    "constants on the left": lambda b: b.op("BATCH_MATMUL", [b.weights(4, 3, 24), b.x((4, 24, 9))], (4, 3, 9)),
    "five axes summed": reduction("SUM", FIVE_AXES, 1),
    "last axes summed": reduction("SUM", (1, 3, 4, 5), 2, 3),
}


@pytest.mark.parametrize("mode", ["uint8", "weight-only"])
@pytest.mark.parametrize("name", WRONG_ON_ONERT)
def test_what_onert_gets_wrong_is_found_and_mended(name, mode):
    model, arrays = build(WRONG_ON_ONERT[name])
    assert not qtool.check(model, target="onert")["ok"]
    result = qtool.quantize(model, arrays, target="onert", mode=mode, effort="fast").model
    assert sqnr(outputs(model, arrays, "builtin"), outputs(result, arrays, "onert")) > 30


@pytest.mark.parametrize("mode", ["uint8", "weight-only"])
def test_an_output_that_is_also_read_survives_on_onert(mode):
    b = Builder()
    features = b.op("ABS", [b.conv(b.input(IMAGE), 4)])
    model = b.model(features, b.conv(b.op("ABS", [b.conv(b.conv(features, 4), 4)]), 4))
    arrays = noise_for(model)
    assert fidelity(model, model, arrays, "onert") < 10
    assert "can overwrite an output" in str(qtool.check(model, target="onert")["findings"])
    result = qtool.quantize(model, arrays, target="onert", mode=mode).model
    assert [t.name for t in result.graphs[0].outputs] == [t.name for t in model.graphs[0].outputs]
    assert qtool.check(result, target="onert")["findings"] == []
    assert fidelity(model, result, arrays, "onert") > 25


def _multiplied(b, x):
    options = {"padding": "SAME", "stride_h": 1, "stride_w": 1, "depth_multiplier": 2}
    return b.op("DEPTHWISE_CONV_2D", [x, b.weights(1, 3, 3, 8), b.weights(8)], (1, 6, 6, 8), **options)


@pytest.mark.parametrize(
    "case",
    [
        lambda b, x: b.op("CONCATENATION", [_multiplied(b, x), x], (1, 6, 6, 12), axis=3),
        lambda b, x: b.op("PAD", [_multiplied(b, x), [[0, 0], [0, 0], [0, 0], [1, 1]]], (1, 6, 6, 10)),
        lambda b, x: b.conv(b.op("RESIZE_BILINEAR", [b.conv(x, 4), [6, 6]], IMAGE, half_pixel_centers=True), 4),
    ],
    ids=["joined multiplier", "padded multiplier", "same size"],
)
def test_vela_compiles_it_whole(case, tmp_path):
    model = model_of(case)
    result = qtool.quantize(model, arrays := noise_for(model), target="ethos-u", effort="fast").model
    assert left_on_cpu(result, tmp_path) == []
    assert fidelity(model, result, arrays) > 30


@pytest.mark.parametrize("kind", ["ABS", "LEAKY_RELU"])
def test_what_onert_has_in_float_is_not_spelled_as_a_sum(kind):
    model = model_of(lambda b, x: b.op(kind, [b.conv(x, 4)], **{"alpha": 0.1} if kind == "LEAKY_RELU" else {}))
    assert kinds(qtool.quantize(model, noise_for(model), target="onert").model)[-1] == kind


def test_a_resize_to_the_same_size_stays_where_it_moves_the_image():
    options = {"align_corners": True, "half_pixel_centers": True}
    model = model_of(lambda b, x: b.conv(b.op("RESIZE_NEAREST_NEIGHBOR", [x, [6, 6]], IMAGE, **options), 4))
    assert fidelity(model, qtool.quantize(model).model, noise_for(model)) > 30
