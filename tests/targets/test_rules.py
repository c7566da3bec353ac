"""Each rule finds a model that was broken on purpose, and the real runtime shows that it is broken."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.model import ArrayBuffer, Quantization, Signature, constant
from qtool.runtime import RunError
from qtool.targets import TARGETS
from qtool.targets.arena import estimate_arena
from qtool.targets.litert_releases import RELEASES
from qtool.targets.rules import findings
from tests.support.devices import left_on_cpu, outputs
from tests.support.litert import sqnr
from tests.support.operator_cases import IMAGE, build


def quantized(case, mode="int8", target="litert", **options):
    model, arrays = build(case)
    ports = {"input_type": mode, "output_type": mode} if "int" in mode else {"prefer": "integer"}
    options |= {"oldest_runtime": RELEASES[-1]} if target == "litert" else {}  # which has every form
    result = qtool.quantize(model, calibration=arrays, mode=mode, target=target, effort="fast", **ports, **options)
    return result.model, arrays, outputs(model, arrays, "builtin")


def reported(model, target, severity="error"):
    return {finding.rule for finding in findings(model, TARGETS[target]) if finding.severity == severity}


def goes_wrong(model, arrays, expected, runtime):
    try:
        with np.errstate(all="ignore"):
            return not sqnr(expected, outputs(model, arrays, runtime)) > 20
    except RunError:
        return True


def rescale(tensor, factor=1.0, zero_point=None):
    old = tensor.quantization
    zero_points = old.zero_point if zero_point is None else np.full_like(old.zero_point, zero_point)
    tensor.quantization = old._replace(scale=old.scale * np.float32(factor), zero_point=zero_points)


def pruned_filters(op):
    """Nothing is left of the result but the bias, which the kernel then drops."""
    rescale(op.operand(1), 1e-9)
    restore(op.operand(2), "int64", op.operand(2).quantization.scale * np.float32(1e-9))


def restore(tensor, dtype, scale, axis=0):
    """Stores a constant's real values in another form."""
    real = tensor.real()
    tensor.dtype, scale = dtype, np.asarray(scale, np.float32).ravel()
    tensor.quantization = Quantization(scale, np.zeros(scale.size, np.int64), axis)
    tensor.data = ArrayBuffer(np.rint(real / tensor.quantization.spread(real.shape)[0]).astype(dtype))


def per_tensor(op):
    restore(op.operand(1), "int8", np.abs(op.operand(1).real()).max() / 127)


def per_column(op):
    restore(op.operand(1), "int8", np.abs(op.operand(1).real()).max(axis=(0, 1)) / 127, axis=2)


def wider_output(op):
    rescale(op.outputs[0], 2)


def unchanged(op):
    """For a model that is right on LiteRT, and not elsewhere."""


def narrow_bias(op):
    restore(op.operand(2), "int32", op.operand(2).quantization.scale)


def float_slope(op):
    op.inputs[1] = constant("slope", op.operand(1).real())


def shifting_sum(op):
    op.options["pot_scale_int16"] = True
    for tensor, exponent in zip((*op.operands, *op.outputs), (11, 12, 13), strict=True):
        tensor.quantization = Quantization.per_tensor(2.0**-exponent)


def signed_numerator(op):
    rescale(op.operand(0), 10, zero_point=0)


def small_values(op):
    for tensor in op.operands:
        tensor.quantization = Quantization.per_tensor(1e-5)


def padded_batches(b):
    return b.op("SPACE_TO_BATCH_ND", [b.x(), [2, 2], [[1, 1], [1, 1]]], (4, 4, 4, 4))


def small_quotient(b):
    return b.op("DIV", [b.x(IMAGE, 0.5, 1), b.positive()])


FAULTS = [
    ("same-scale", "litert", "RESHAPE", "int8", wider_output),
    ("same-scale", "litert", "CONCATENATION", "int16", wider_output),
    ("same-scale", "litert", "LESS", "int16", lambda op: rescale(op.operand(0), 2)),
    ("same-scale", "tflite-micro", "RELU6", "int8", wider_output),
    ("same-scale", "tflite-micro", "RELU6", "int16", wider_output),
    ("fixed-scale", "litert", "SOFTMAX", "int8", wider_output),
    ("fixed-scale", "tflite-micro", "TANH", "int8", wider_output),
    ("variable-scale", "litert", "READ_VARIABLE", "int8", wider_output),
    ("int16-zero-point", "litert", "CONV_2D", "int16", lambda op: rescale(op.operand(0), zero_point=900)),
    ("weight-form", "litert", "DEPTHWISE_CONV_2D", "dynamic", per_tensor),
    ("weight-form", "litert", "BATCH_MATMUL", "int8", per_column),
    ("weight-form", "tflite-micro", "FULLY_CONNECTED", "weight-only", unchanged),
    ("weight-form", "tflite-micro", "EMBEDDING_LOOKUP", "dynamic", unchanged),
    ("weight-form", "onert", "FULLY_CONNECTED", "dynamic", unchanged),
    ("weight-zero-point", "litert", "CONV_2D", "int8", lambda op: rescale(op.operand(1), zero_point=9)),
    ("bias-type", "tflite-micro", "DEPTHWISE_CONV_2D", "int16", narrow_bias),
    (
        "bias-scale",
        "litert",
        "CONV_2D",
        "int8",
        lambda op: restore(op.operand(2), "int32", op.operand(2).quantization.scale / 30),
    ),
    ("scale-ratio", "litert", "CONV_2D", "int8", lambda op: rescale(op.outputs[0], 1e-7)),
    ("scale-ratio", "litert", "CONV_2D", "int16", pruned_filters),
    ("power-of-two-scales", "litert", "ADD", "int16", shifting_sum),
    ("prelu-slope", "litert", "PRELU", "int8", float_slope),
    ("value-range", "litert", "LESS", "int8", small_values),
    ("mixed-types", "litert", "ADD", "int8", lambda op: vars(op.operand(1)).update(dtype="int16")),
    ("invalid-parameters", "litert", "TANH", "int8", lambda op: rescale(op.outputs[0], 0)),
    ("kernel", "tflite-micro", "CONV_2D", "dynamic", unchanged),
    ("kernel", "tflite-micro", "GREATER", "int16", unchanged),
    ("kernel", "onert", "ARG_MAX", "int8", unchanged),
    ("kernel", "onert", "SPLIT_V", "uint8", unchanged),
    ("operands", "tflite-micro", padded_batches, "int8", unchanged),
]


@pytest.mark.parametrize(("rule", "target", "case", "mode", "spoil"), FAULTS)
def test_rule_finds_what_the_runtime_gets_wrong(rule, target, case, mode, spoil):
    model, arrays, expected = quantized(case, mode)
    assert not reported(model, "litert")
    assert not goes_wrong(model, arrays, expected, "litert")

    operators = model.graphs[0].operators
    spoil(next((op for op in operators if op.kind == case), operators[-1]))

    assert reported(model, target) == {rule}
    assert goes_wrong(model, arrays, expected, target)


def test_an_operand_without_a_scale():
    """Not run, because LiteRT aborts the process on it."""
    model = quantized("ADD")[0]
    model.graphs[0].outputs[0].quantization = None
    assert qtool.check(model)["findings"][0]["rule"] == "missing-scale"


@pytest.mark.parametrize("kind", ["ADD", "CONV_2D"])
def test_an_int32_output_of_an_int8_operator(kind):
    model = quantized(kind)[0]
    model.graphs[0].outputs[0].dtype = "int32"
    assert reported(model, "litert") == {"mixed-types"}


@pytest.mark.parametrize("kind", ["ARG_MAX", "RESIZE_BILINEAR", "SVDF"])
def test_an_input_of_unknown_rank(kind):
    model = quantized(kind)[0]
    before = reported(model, "ethos-u")
    model.graphs[0].inputs[0].shape = ()
    assert reported(model, "ethos-u") == before
    assert estimate_arena(model)["bytes"] > 0


def test_scales_along_the_wrong_axis():
    model = quantized("CONV_2D")[0]
    weights = model.graphs[0].operators[0].operand(1)
    weights.quantization = weights.quantization._replace(axis=3)
    assert reported(model, "litert") == {"weight-axis"}


def test_an_activation_with_a_scale_for_each_channel():
    model = quantized("ADD")[0]
    model.graphs[0].inputs[0].quantization = Quantization(np.full(4, 0.02, np.float32), np.zeros(4, np.int64), 3)
    assert reported(model, "litert") == {"per-channel-activation"}


def test_division_saturates_one_step_below_zero():
    model, arrays, _ = quantized(small_quotient)
    signed_numerator(op := model.graphs[0].operators[-1])
    rescale(op.outputs[0], 2, zero_point=0)
    arrays[0][:] = -op.operand(0).quantization.scale[0]

    assert reported(model, "litert") == {"value-range"}
    assert goes_wrong(model, arrays, [arrays[0] / arrays[1]], "litert")


def test_onert_loses_negative_codes_when_it_quantizes_to_int8():
    model, arrays = build("ADD")
    result = qtool.quantize(model, calibration=arrays, effort="fast").model

    assert reported(result, "onert") == {"conversion"}
    assert goes_wrong(result, arrays, outputs(model, arrays, "builtin"), "onert")


@pytest.mark.parametrize("kind", ["SUM", "REDUCE_MAX"])
def test_a_reduction_that_onert_cannot_load_keeps_its_axes(kind):
    model, arrays = build(lambda b: b.op(kind, [b.conv(b.x(), 8), [1]], (1, IMAGE[2], 8)))
    result = qtool.quantize(model, calibration=arrays, target="onert", effort="fast").model

    assert (bool(reported(model, "onert")), reported(result, "onert")) == (True, set())
    assert sqnr(outputs(model, arrays, "builtin"), outputs(result, arrays, "onert")) > 25


def test_a_kernel_that_rescales_makes_a_broken_rule_a_warning():
    model, arrays, expected = quantized("TANH")
    wider_output(model.graphs[0].operators[0])

    assert (reported(model, "litert"), reported(model, "litert", "warning")) == (set(), {"fixed-scale"})
    assert not goes_wrong(model, arrays, expected, "litert")


def test_root_of_a_range_that_holds_negatives_is_a_warning():
    model, arrays, expected = quantized("RSQRT")
    rescale(model.graphs[0].inputs[0], 2, zero_point=0)

    assert reported(model, "litert", "warning") == {"negative-input"}
    assert goes_wrong(model, [-arrays[0]], expected, "litert")


def test_a_version_that_is_too_low_is_a_warning():
    model = quantized("CONV_2D")[0]
    assert not findings(model, TARGETS["litert"])
    model.graphs[0].operators[0].version = 1
    assert reported(model, "litert", "warning") == {"operator-version"}


def test_rules_that_were_only_read_say_so():
    model = quantized("FULLY_CONNECTED")[0]
    [finding] = findings(model, TARGETS["npu"])
    weights = model.graphs[0].operators[0].operand(1)
    assert (finding.rule, finding.tensor, finding.evidence) == ("weight-form", weights.name, "read")
    assert "int8 per tensor" in finding.remedy


def window(kind, size, stride, padding, side):
    options = {"filter_width": size, "filter_height": size, "stride_w": stride, "stride_h": stride, "padding": padding}
    return lambda b: b.op(kind, [b.x((1, 12, 12, 2))], (1, side, side, 2), **options)


def resize(side, **options):
    return lambda b: b.op("RESIZE_BILINEAR", [b.x(), [side, side]], (1, side, side, 4), **options)


@pytest.mark.parametrize(
    ("case", "on_cpu"),
    [
        (window("AVERAGE_POOL_2D", 9, 1, "SAME", 12), True),
        (window("AVERAGE_POOL_2D", 8, 1, "SAME", 12), False),
        (window("MAX_POOL_2D", 5, 4, "SAME", 3), True),
        (window("MAX_POOL_2D", 4, 4, "VALID", 3), False),
        (resize(9), True),
        (resize(24), False),
        (resize(24, half_pixel_centers=True), True),
        (resize(11, align_corners=True), False),
        (lambda b: b.op("MEAN", [b.x(), [3]], (1, 6, 6, 1), keep_dims=True), True),
        (lambda b: b.op("MEAN", [b.x(), 3], (1, 6, 6, 1), keep_dims=True), True),
        (lambda b: b.op("MEAN", [b.x((1, 1, 4096, 2)), [2]], (1, 1, 1, 2), keep_dims=True), False),
        (lambda b: b.op("MEAN", [b.x((1, 1, 4097, 2)), [2]], (1, 1, 1, 2), keep_dims=True), True),
        (lambda b: b.op("MEAN", [b.x((2, 3, 3, 2)), [2]], (2, 3, 1, 2), keep_dims=True), True),
        (lambda b: b.op("STRIDED_SLICE", [b.x(), [0, 0, 0, 0], IMAGE, [1, 1, 1, 2]], (1, 6, 6, 2)), True),
        ("GATHER", True),
    ],
)
def test_cpu_fallback_is_foreseen(case, on_cpu, tmp_path):
    model = quantized(case, target="tflite-micro")[0]  # which leaves it as it is
    assert not reported(model, "ethos-u")
    assert ("cpu-fallback" in reported(model, "ethos-u", "warning")) == on_cpu
    assert bool(left_on_cpu(model, tmp_path)) == on_cpu


def grouped_conv(b):
    return b.conv(b.x(), 4, weights=b.weights(4, 3, 3, 2))


@pytest.mark.parametrize(
    ("target", "case"),
    [
        ("tflite-micro", lambda b: b.op("CONCATENATION", [b.x()] * 11, (1, 6, 6, 44), axis=3)),
        ("tflite-micro", lambda b: b.op("GATHER", [b.weights(32, 8), b.x((1, 5), 0, 32, "int64")], (1, 5, 8))),
        ("tflite-micro", lambda b: b.op("TRANSPOSE", [b.x((2,) * 6), [0, 2, 1, 4, 3, 5]], (2,) * 6)),
        ("onert", lambda b: b.op("MEAN", [b.x(), [2, 3]], (1, 6))),
        ("onert", lambda b: b.op("RESHAPE", [b.x()], (1, 144), new_shape=(1, 144))),
        ("onert", lambda b: b.op("PAD", [b.x((2,) * 5), [[1, 0]] * 5], (3,) * 5)),
        ("onert", lambda b: b.op("ROPE", [b.x((1, 1, 4, 8)), b.weights(1, 1, 4, 8), b.weights(1, 1, 4, 8)])),
        ("onert", lambda b: b.op("RMS_NORM", [b.x((4, 32)), np.ones(32)], epsilon=1e-5)),
        ("onert", lambda b: b.conv(b.x(), 4, activation="TANH")),
    ],
)
def test_operands_that_rule_out_even_the_float_kernel(target, case):
    model, arrays = build(case)
    assert reported(model, target) == {"operands"}
    assert goes_wrong(model, arrays, outputs(model, arrays, "builtin"), target)


def test_onert_is_not_given_a_grouped_convolution():
    """Not run, because onert reads past the weights."""
    assert reported(build(grouped_conv)[0], "onert") == {"operands"}


def test_a_loop_must_hand_its_body_the_same_parameters(shared):
    folder = shared / "traps" / "loop"
    model = qtool.load(folder / "model.tflite")
    noise = np.random.default_rng(0).normal(size=(8, *model.graphs[0].inputs[0].shape)).astype(np.float32)
    result = qtool.quantize(model, calibration=noise, effort="fast").model
    assert not reported(result, "litert")

    loop = next(op for op in result.operators() if op.kind == "WHILE")
    rescale(next(t for t in loop.subgraphs["body_subgraph_index"].inputs if t.quantization), 2)
    assert "subgraph-scale" in reported(result, "litert")


def test_signature_behind_the_input_conversion_is_read_and_warned_of(tmp_path):
    model, arrays = build("CONV_2D")
    model = qtool.quantize(model, arrays, mode="int8", effort="fast", input_type="uint8").model
    graph, path = model.graphs[0], tmp_path / "stale.tflite"
    model.signatures = [Signature("serve", graph, {"x": graph.operators[0].outputs[0]}, {"y": graph.outputs[0]})]
    qtool.save(model, path)
    call = Interpreter(str(path)).get_signature_runner()
    low, high = (call(x=np.full(graph.inputs[0].shape, code, np.int8))["y"] for code in (-100, 100))
    assert np.array_equal(low, high)
    report = qtool.check(path)
    assert report["ok"]
    assert [finding["rule"] for finding in report["findings"]] == ["signature-input"]


def test_a_bias_of_zeros_may_have_the_scale_of_another_layer():
    model, arrays, _ = quantized("CONV_2D")
    bias = next(op for op in model.operators() if op.kind == "CONV_2D").operand(2)
    bias.data = ArrayBuffer(np.zeros(bias.shape, np.int32))
    expected = outputs(model, arrays, "builtin")
    rescale(bias, 3)
    assert not reported(model, "litert")
    assert not goes_wrong(model, arrays, expected, "xnnpack")


@pytest.mark.parametrize("mode", [None, "float16"])
def test_weights_that_are_nan_fail(mode):
    model = build("CONV_2D")[0]
    model = qtool.quantize(model, mode=mode).model if mode else model
    weights = max((tensor for tensor in model.tensors() if tensor.is_constant), key=lambda tensor: tensor.size)
    values = weights.array().copy()
    values.flat[3] = np.nan
    weights.data = ArrayBuffer(values)

    assert [finding["rule"] for finding in qtool.check(model)["findings"]] == ["nan-weights"]
