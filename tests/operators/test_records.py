"""Holds each kernel that a target claims against the real runtime, so that the two cannot drift apart."""

import functools

import pytest

import qtool
from qtool.operators import RECORDS
from qtool.targets import TARGETS, gpu_hazards
from qtool.targets.litert_releases import RELEASES
from qtool.targets.rules import findings
from tests.support.devices import command_for, left_on_cpu, outputs, refusal_by
from tests.support.litert import has_fault, sqnr
from tests.support.operator_cases import CASES, build

STATIC = ("int8", "int16", "uint8")
RUNTIMES = {"litert": ("litert", "builtin"), "tflite-micro": ("tflite-micro",), "onert": ("onert",), "one": ("float",)}

# Other tools' models have these forms; qtool writes none of them.
ONLY_CHECKED = {("LSTM", "int8"), ("LSTM", "uint8"), ("SVDF", "int8"), ("UNIDIRECTIONAL_SEQUENCE_LSTM", "int16")}


@pytest.fixture(autouse=True)
def _as_planned(monkeypatch):
    """The claims are about kernels, some of which would otherwise give way to forms that also suit the GPU."""
    monkeypatch.setattr(gpu_hazards, "avoid_hazards", lambda _: None)


def claims(target, precisions=STATIC):
    return [
        (target, kind, precision)
        for kind in RECORDS
        for precision in TARGETS[target].kernels.get(kind, ())
        if precision in precisions and (kind, precision) not in ONLY_CHECKED
    ]


@functools.cache
def case(kind):
    model, arrays = build(kind)
    return model, arrays, outputs(model, arrays, "builtin")


def quantized(kind, target, mode, **options):
    """For a mode that qtool does not write for this target, the model is another target's, with integer ports."""
    model, arrays, _ = case(kind)
    if mode not in TARGETS[target].modes:
        target = "one" if mode == "uint8" else "litert"
        options |= {"input_type": mode, "output_type": mode} if mode != "dynamic" else {}
    options |= {"mode": mode, "target": target, "effort": "fast", "prefer": "integer"}
    options |= {"oldest_runtime": RELEASES[-1]} if target == "litert" else {}  # whose kernels are the ones claimed
    return qtool.quantize(model, calibration=arrays, **options).model


def operator(model, kind):
    return next(op for op in model.operators() if op.kind == kind)


def assert_runs(model, kind, target, floor):
    _, arrays, expected = case(kind)
    assert [finding for finding in findings(model, TARGETS[target]) if finding.severity == "error"] == []
    for runtime in RUNTIMES[target]:
        assert sqnr(expected, outputs(model, arrays, runtime)) > floor, runtime


def assert_integer(op, mode):
    dtypes = {tensor.dtype for tensor in (*op.operands, *op.outputs)}
    assert mode in dtypes
    assert "float32" not in dtypes


def test_every_record_has_a_case():
    assert CASES.keys() == RECORDS.keys()


@pytest.mark.parametrize(("target", "kind", "precision"), [claim for target in RUNTIMES for claim in claims(target)])
def test_integer_kernel_matches_float(target, kind, precision):
    model = quantized(kind, target, precision)
    assert_integer(operator(model, kind), precision)
    record = RECORDS[kind]
    limited_by_8_bits = precision != "int16" or record.weights or record.matrices or kind == "PRELU"
    assert_runs(model, kind, target, 30 if limited_by_8_bits else 60)


@pytest.mark.parametrize(
    ("runtime", "target", "kind", "precision"),
    [
        (runtime, *claim)
        for runtime, target in (("cmsis-nn", "tflite-micro"), ("onert-micro", "onert-micro"))
        for claim in claims(target, (*TARGETS[target].modes, "float32"))
    ],
)
def test_a_runner_computes_what_is_claimed(runtime, target, kind, precision):
    command_for(runtime)
    model, arrays, expected = case(kind)
    if precision == "float32":
        model = model.copy()
        model.format = TARGETS[target].format
        if TARGETS[target].operand_fault(operator(model, kind), precision):
            pytest.skip("its case has a form that the rules refuse")
    else:
        model = quantized(kind, target, precision)
    assert sqnr(expected, outputs(model, arrays, runtime)) > (80 if precision == "float32" else 30)


@pytest.mark.parametrize("granularity", ["per-tensor", "per-channel"])
@pytest.mark.parametrize(("target", "kind", "precision"), claims("one"))
def test_one_imports_and_verifies_it(target, kind, precision, granularity, tmp_path):
    command_for("one")
    model = quantized(kind, target, precision, granularity=granularity)
    word = "layer" if (precision, granularity) == ("uint8", "per-tensor") else "channel"
    assert refusal_by("one", model, tmp_path, precision, word) is None


@pytest.mark.parametrize(("target", "kind", "precision"), claims("npu"))
def test_tosa_converter_compiles_it(target, kind, precision, tmp_path):
    command_for("tosa")
    assert refusal_by("tosa", quantized(kind, target, precision), tmp_path) is None


@pytest.mark.parametrize(("target", "kind", "precision"), claims("ethos-u"))
def test_vela_places_it_on_the_npu(target, kind, precision, tmp_path):
    model = quantized(kind, target, precision)
    assert_integer(operator(model, kind), precision)
    assert left_on_cpu(model, tmp_path) == []


@pytest.mark.parametrize(
    ("target", "kind", "precision"), claims("tflite-micro", ["float32"]) + claims("onert", ["float32"])
)
def test_float_kernel_matches_litert(target, kind, precision):
    assert_runs(case(kind)[0], kind, target, 80)


@pytest.mark.parametrize(
    ("target", "kind", "precision"), [claim for target in RUNTIMES for claim in claims(target, ["dynamic"])]
)
def test_dynamic_range(target, kind, precision):
    per_channel = kind not in ("FULLY_CONNECTED", "EMBEDDING_LOOKUP") or target == "litert"
    model = quantized(kind, target, "dynamic", granularity="per-channel" if per_channel else "per-tensor")
    op = operator(model, kind)
    assert (op.operand(1).dtype, op.outputs[0].dtype) == ("int8", "float32")
    assert_runs(model, kind, target, 30)


def weight_requests():
    """Every way to ask for weights that each target takes."""
    for name in RUNTIMES:
        target = TARGETS[name]
        for mode in (mode for mode in target.modes if mode != "float16"):
            per_tensor_only = name == "onert" or (name, mode) == ("litert", "uint8")
            for granularity in ["per-tensor"] if per_tensor_only else ["per-tensor", "per-channel"]:
                yield name, mode, "int8", granularity, 0
                if mode in target.int4_modes:
                    yield name, mode, "int4", granularity, 0
            if mode in target.block_modes:
                yield name, mode, "int4", "per-channel", 32


def weight_cases():
    for target, mode, *form in weight_requests():
        for kind in (kind for kind, record in RECORDS.items() if record.weights):
            op = operator(build(kind)[0], kind)
            if not TARGETS[target].refusal(op, "float32" if mode == "weight-only" else mode):
                yield kind, target, mode, *form


@pytest.mark.parametrize(("kind", "target", "mode", "weights", "granularity", "block_size"), list(weight_cases()))
def test_closest_weight_scheme_runs(request, kind, target, mode, weights, granularity, block_size):
    once_wrong = ("FULLY_CONNECTED", "litert", "dynamic", "int4", 0)
    if has_fault("FULLY_CONNECTED", "4c") and (kind, target, mode, weights, block_size) == once_wrong:
        request.applymarker(pytest.mark.xfail(reason="wrong on this LiteRT without XNNPACK"))
    model = quantized(kind, target, mode, weights=weights, granularity=granularity, block_size=block_size)
    form = TARGETS[target].weight_scheme(operator(case(kind)[0], kind), mode, weights, granularity, block_size)
    stored = max((tensor for tensor in model.tensors() if tensor.is_constant), key=lambda tensor: tensor.size)
    params = stored.quantization
    assert (stored.dtype, params.per_channel, params.block_size) == (form.dtype, form.per_channel, form.block_size)
    assert_runs(model, kind, target, 12 if form.dtype == "int4" else 30)


@pytest.mark.parametrize(
    ("kind", "options", "version"),
    [
        ("CONV_2D", {"mode": "int8"}, 3),
        ("CONV_2D", {"mode": "int8", "weights": "int4"}, 7),
        ("CONV_2D", {"mode": "dynamic"}, 5),
        ("CONV_2D", {"mode": "dynamic", "granularity": "per-tensor"}, 2),
        ("DEPTHWISE_CONV_2D", {"mode": "int16"}, 5),
        ("FULLY_CONNECTED", {"mode": "dynamic"}, 12),
        ("TRANSPOSE_CONV", {"mode": "int8"}, 3),
        ("SOFTMAX", {"mode": "uint8"}, 1),
    ],
)
def test_version(kind, options, version):
    assert operator(quantized(kind, "litert", **options), kind).version == version


@pytest.mark.parametrize(
    ("weights", "granularity", "version"),
    [("int8", "per-tensor", 2), ("int8", "per-channel", 5), ("int4", "per-channel", 6)],
)
def test_dequantize_version(weights, granularity, version):
    model = quantized("CONV_2D", "litert", "weight-only", weights=weights, granularity=granularity)
    assert operator(model, "DEQUANTIZE").version == version
