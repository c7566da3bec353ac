"""For LiteRT, what it runs far slower than an equivalent is written as that, and computes the same."""

import numpy as np
import pytest

import qtool
from qtool.targets import litert
from qtool.targets.fast_spellings import use_fast_spellings
from qtool.transforms.legalize.large_filters import parts_of, split_filters
from tests.support.delegate import undelegated
from tests.support.devices import outputs
from tests.support.litert import sqnr
from tests.support.operator_cases import build
from tests.support.quantizing import kinds, weight_types
from tests.support.slow_cases import VECTORS, large_filter, padded_convolution, padded_pool, shuffled_halves


def respelled(case, **options):
    """The result, once it has been held to the one that it would be in the plain spelling."""
    model, arrays = build(case)
    result = qtool.quantize(model, arrays, effort="fast", **options)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(litert, "use_fast_spellings", lambda _: None)
        plain = qtool.quantize(model, arrays, effort="fast", **options).model
    for kernels in ("litert", "builtin"):
        assert sqnr(outputs(plain, arrays, kernels), outputs(result.model, arrays, kernels)) > 60
    assert qtool.check(result.model)["findings"] == []
    return result


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_a_shuffle_of_the_last_axis_gathers_whole_planes(mode):
    model, report, _ = respelled(shuffled_halves, mode=mode)
    assert [op.options["axis"] for op in model.operators() if op.kind == "GATHER"] == [1, 1]
    assert kinds(model).count("TRANSPOSE") == 3
    assert report["latency"]["estimated_ratio"] < 0.7


@pytest.mark.parametrize("mode", [None, "dynamic", "float16"])
@pytest.mark.parametrize(
    ("window", "parts"),
    [((7, 7), 3), ((7, 7, 2), 3), ((7, 7, 2, 1, 25), 3), ((7, 7, 1, 2), 3), ((9, 9), 4), ((1, 31), 2), ((11, 11), 1)],
)
def test_a_large_depthwise_filter_becomes_a_sum_of_small_ones(window, parts, mode):
    model = respelled(large_filter(*window), **{"mode": mode} if mode else {}).model
    assert kinds(model).count("DEPTHWISE_CONV_2D") == parts


@pytest.mark.parametrize("side", [24, 25, 28])
@pytest.mark.parametrize("stride", [2, 4, 7])
@pytest.mark.parametrize("window", [(3, 9), (5, 7), (7, 7), (9, 9)], ids=str)
def test_the_parts_of_a_filter_keep_its_centre_at_any_stride(window, stride, side):
    model, arrays = build(large_filter(*window, stride, side=side))
    expected = outputs(model, arrays, "builtin")
    split_filters(model.graphs[0], [op for op in model.operators() if parts_of(op)])
    assert sqnr(expected, outputs(model, arrays, "litert")) > 100


def test_an_image_of_open_width_keeps_its_pad():
    model, _ = build(padded_convolution(3, 3))
    model.graphs[0].operators.pop()
    (pad,) = model.operators()
    model.graphs[0].outputs, pad.operand(0).shape_signature = pad.outputs, (1, -1, -1, 16)
    use_fast_spellings(model.graphs[0])
    assert kinds(model) == ["PAD"]


def test_a_large_filter_stays_whole_in_integers_or_within_a_size():
    for options in ({"mode": "int8"}, {"max_bytes": 10_000}):
        assert kinds(respelled(large_filter(), **options).model).count("DEPTHWISE_CONV_2D") == 1


@pytest.mark.parametrize("options", [{"mode": "dynamic"}, {"strict": True}], ids=str)
@pytest.mark.parametrize("case", VECTORS)
def test_a_batch_of_vectors_becomes_a_matrix(case, options):
    (product,) = (op for op in respelled(case, **options).model.operators() if op.kind == "BATCH_MATMUL")
    assert sorted(product.outputs[0].shape[-2:]) == [5, 20]


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
@pytest.mark.parametrize("how", [{}, {"activation": "NONE"}, {"value": 0.0, "padding": 2, "window": 4}], ids=str)
def test_a_max_pool_reads_mirrored_edges(how, mode):
    assert {"PAD", "PADV2", "MIRROR_PAD"}.isdisjoint(kinds(respelled(padded_pool(**how), mode=mode).model))


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
@pytest.mark.parametrize("how", [{"activation": "NONE", "value": 0.0}, {"value": 0.5}, {"padding": 2}], ids=str)
def test_a_padding_that_a_pool_could_tell_from_them_stays(how, mode):
    assert {"PAD", "PADV2"}.intersection(kinds(respelled(padded_pool(**how), mode=mode).model))


@pytest.mark.parametrize("columns", [(1, 1), (0, 1), (3, 2)], ids=str)
def test_a_pad_that_no_convolution_takes_in_adds_only_rows(columns):
    model = respelled(padded_convolution(*columns), mode="dynamic").model
    assert [op.operand(1).array()[1:3].tolist() for op in model.operators() if op.kind == "PAD"] == [[[2, 1], [0, 0]]]
    assert kinds(respelled(padded_convolution(*columns), mode="weight-only").model) == ["PAD", "DEQUANTIZE", "CONV_2D"]


def test_the_joined_columns_are_zeros_beside_an_infinity_too():
    paddings = [[0, 0], [0, 0], [1, 1], [0, 0]]
    model, _ = build(lambda b: b.op("PAD", [b.x((1, 32, 32, 2)), paddings], (1, 32, 34, 2)))
    use_fast_spellings(model.graphs[0])
    assert "CONCATENATION" in kinds(model)
    image = np.tile(np.float32([-np.inf, np.inf]), (1, 32, 32, 1))
    assert np.array_equal(np.ravel(outputs(model, [image[None]], "litert")), np.pad(image, paddings).ravel())


@pytest.mark.parametrize("kind", ["ADD", "SUB"])
def test_xnnpack_takes_a_sum_with_a_faint_term(kind):
    def case(b):
        x = b.conv(b.x((1, 8, 8, 4)), 4)
        return b.op(kind, [b.op(kind, [x, b.conv(x, 4, weights=b.weights(4, 3, 3, 4) / 1e5, bias=[0.0] * 4)]), 1e-5])

    result = respelled(case, mode="int8", prefer="integer")
    assert undelegated(result.model) == []
    assert result.report["sqnr_db"] > 30


def test_a_narrow_layer_stays_unpacked_where_dynamic_range_would_need_a_product_too():
    model = build(lambda b: b.conv(b.x((1, 48, 48, 24)), 144, size=1))[0]
    forms = [qtool.quantize(model, oldest_runtime=name).report["form"] for name in ("tflite-2.14", "litert-2.4")]
    assert forms == ["weight-only", "dynamic"]


@pytest.mark.parametrize(("wide", "conversion"), [("PAD", "QUANTIZE"), ("CONV_2D", "DEQUANTIZE")])
def test_a_pad_is_read_by_its_convolution(wide, conversion):
    def case(b):
        x = b.op("PAD", [b.depthwise(b.x((1, 8, 8, 4))), [[0, 0], [1, 1], [1, 1], [0, 0]]], (1, 10, 10, 4))
        inputs = [x, b.weights(8, 3, 3, 4), b.weights(8)]
        return b.op("CONV_2D", inputs, (1, 4, 4, 8), padding="VALID", stride_h=2, stride_w=2)

    order = " ".join(kinds(respelled(case, mode="int8", prefer="integer", keep_float=wide).model))
    assert f" {conversion} PAD CONV_2D" in order


@pytest.mark.parametrize(
    ("has_dense", "side", "expected"),
    [(True, 7, ["FULLY_CONNECTED"] * 2), (True, 1, ["FULLY_CONNECTED"] * 2), (False, 7, ["CONV_2D"])],
)
def test_an_int4_pointwise_layer_is_dense_where_the_model_has_such_a_layer_anyway(has_dense, side, expected):
    def layers(b):
        features = b.conv(b.x((1, side, side, 960)), 256, size=1)
        return b.dense(features, 32) if has_dense else features

    model, arrays = build(layers)
    result = qtool.quantize(model, mode="dynamic", weights="int4").model
    assert kinds(result) == expected
    assert bool(undelegated(result)) != has_dense
    assert sqnr(outputs(model, arrays, "builtin"), outputs(result, arrays, "litert")) > 14


def test_a_fused_tanh_that_a_convolution_ignores_is_not_handed_to_a_dense_layer():
    model, arrays = build(lambda b: b.dense(b.conv(b.x((1, 14, 14, 96), -3, 3), 128, size=1, activation="TANH"), 32))
    result = qtool.quantize(model, mode="dynamic", weights="int4").model
    assert sqnr(outputs(model, arrays, "litert"), outputs(result, arrays, "litert")) > 14


@pytest.mark.parametrize(("rules", "expected"), [([], "int8"), ([{"operator": "DEPTH*", "weights": "int4"}], "int4")])
def test_a_depthwise_filter_keeps_int8_in_dynamic_range_unless_a_rule_says_otherwise(rules, expected):
    model, _ = build(lambda b: b.depthwise(b.x((1, 14, 14, 96))))
    result = qtool.quantize(model, mode="dynamic", weights="int4", recipe={"version": 1, "rules": rules}).model
    assert weight_types(result) == {expected}
    assert bool(undelegated(result)) == (expected == "int4")


def test_a_first_convolution_with_few_weights_keeps_int8_beside_int4():
    model, _ = build(lambda b: b.conv(b.conv(b.conv(b.x((1, 8, 8, 3)), 16), 64), 64))
    result = qtool.quantize(model, mode="dynamic", weights="int4").model
    sizes = {t.size: t.dtype for t in result.tensors() if t.quantization}
    assert [sizes[size] for size in sorted(sizes)] == ["int8", "int4", "int4"]
