import pytest

import qtool
from tests.support.builder import Builder
from tests.support.device_cases import convolution, join, reduction
from tests.support.devices import left_on_cpu, outputs, refusal_by
from tests.support.litert import sqnr
from tests.support.operator_cases import build

MENDED = {
    **{
        kind: kind
        for kind in [
            "HARD_SWISH",
            "LEAKY_RELU",
            "SUM",
            "SPLIT_V",
            "UNPACK",
            "DEPTH_TO_SPACE",
            "FULLY_CONNECTED",
            "TILE",
        ]
    },
    "groups": convolution("CONV_2D", (1, 6, 6, 8), 8, groups=2),
    "pack": join("PACK", 3),
    "five_axes": reduction("MEAN", (1, 2, 3, 2, 4), 1, 2, 3),
    "no_bias": lambda b: b.op("FULLY_CONNECTED", [b.x((1, 16)), b.weights(8, 16), None], (1, 8)),
}


def for_npu(case):
    model, arrays = build(case)
    for op in model.operators():
        op.version = 6 if op.kind == "FULLY_CONNECTED" else op.version
    return qtool.quantize(model, arrays, target="npu", effort="fast").model, arrays, outputs(model, arrays, "builtin")


@pytest.mark.parametrize("name", MENDED)
def test_it_is_all_int8_and_vela_places_it(name, tmp_path):
    model, arrays, expected = for_npu(MENDED[name])
    assert {tensor.dtype for tensor in model.tensors() if not tensor.is_constant} == {"int8"}
    assert sqnr(expected, outputs(model, arrays, "builtin")) > 30
    assert left_on_cpu(model, tmp_path) == []


@pytest.mark.parametrize("name", MENDED)
def test_tosa_converter_compiles_it(name, tmp_path):
    assert refusal_by("tosa", for_npu(MENDED[name])[0], tmp_path) is None


def test_a_dense_layer_has_one_scale_a_bias_and_version_4():
    [layer] = for_npu(MENDED["no_bias"])[0].operators()
    assert (layer.operand(1).quantization.scale.size, layer.operand(2).dtype, layer.version) == (1, "int32", 4)


def test_an_operator_that_cannot_be_int8_is_named_and_nothing_is_written(tmp_path):
    with pytest.raises(qtool.GateError, match=r"(?s)--target npu is all int8.*SIN sin0"):
        qtool.quantize(*build("SIN"), target="npu", output=tmp_path / "out.tflite")
    assert list(tmp_path.iterdir()) == []


def test_a_warning_names_its_tensor_briefly():
    b = Builder()
    name = "models.swin.Swin/torch.nn.modules.container.Sequential_layers/models.swin.WindowAttention_attn;12"
    model = b.model(b.op("BATCH_MATMUL", [b.input((1, 4, 4)), b.input((1, 4, 4))], name=name))
    warnings = qtool.quantize(model, b.samples(), target="npu").report["warnings"]
    assert [each for each in warnings if each.startswith("layers.attn: BATCH_MATMUL")]


def test_float_ports_are_refused():
    with pytest.raises(qtool.UsageError, match="--input-type int8"):
        qtool.quantize(*build("ADD"), target="npu", input_type="float32")


def test_check_finds_float_ports_and_a_high_version():
    model = qtool.quantize(*build("CONV_2D"), mode="int8", prefer="integer", effort="fast").model
    model.graphs[0].operators[1].version = 7
    rules = {finding["rule"] for finding in qtool.check(model, "npu")["findings"]}
    assert rules == {"conversion", "kernel", "operator-version"}
