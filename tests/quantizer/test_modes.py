import numpy as np
import pytest

import qtool
from qtool.model import Signature
from tests.support import devices, litert, operator_cases
from tests.support.builder import Builder
from tests.support.flow_models import perceptron
from tests.support.format_models import attention, convolutional
from tests.support.quantizing import kinds, noise_for, trial, weight_types, written


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize("build", [convolutional, attention])
@pytest.mark.parametrize(
    ("mode", "stored", "least"),
    [
        ("int8", {"int8"}, 25),
        ("int16", {"int8", "int16"}, 35),
        ("uint8", {"uint8"}, 25),
        ("dynamic", {"int8"}, 33),
        ("weight-only", {"int8"}, 35),
        ("float16", {"float16"}, 55),
    ],
)
def test_each_mode_stays_close_to_float(tmp_path, build, effort, mode, stored, least):
    model = build()
    result = trial(tmp_path, model, noise_for(model), mode=mode, effort=effort)
    assert result.sqnr > least
    assert set() < weight_types(result.model) - {"float32"} <= stored
    assert result.report["operators"][mode] >= 2
    assert result.report["proof"] == "run"


def test_without_data_the_mode_is_dynamic(tmp_path):
    model = perceptron()
    result = trial(tmp_path, model, noise_for(model), calibration=None)
    assert (result.report["settings"]["mode"], result.report["proof"]) == ("dynamic", "loaded")
    assert result.report["sqnr_db"] is None
    assert weight_types(result.model) == {"int8"}
    assert result.sqnr > 33


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize(("mode", "block_size"), [("int8", 0), ("int16", 0), ("weight-only", 0), ("dynamic", 32)])
def test_int4_weights(tmp_path, mode, block_size, effort):
    if litert.has_fault("FULLY_CONNECTED", "4c") and mode == "dynamic":
        pytest.xfail("wrong on this LiteRT without XNNPACK")
    model = perceptron()
    result = trial(tmp_path, model, noise_for(model), mode=mode, weights="int4", block_size=block_size, effort=effort)
    packed = [tensor for tensor in result.model.tensors() if tensor.dtype == "int4"]
    assert [tensor.quantization.block_size for tensor in packed] == [block_size] * 3
    assert result.sqnr > 12


def test_weights_that_cannot_be_int4_are_listed(tmp_path):
    model = convolutional()
    result = trial(tmp_path, model, noise_for(model), mode="int16", weights="int4")
    assert result.wide == {"depthwise_conv_2d1": "LiteRT cannot read its weights as int4"}


@pytest.mark.parametrize(("granularity", "scales"), [("per-channel", 32), ("per-tensor", 1)])
def test_granularity(tmp_path, granularity, scales):
    model = perceptron()
    result = trial(tmp_path, model, noise_for(model), granularity=granularity)
    assert result.model.graphs[0].operators[1].inputs[1].quantization.scale.size == scales
    assert result.sqnr > 28


def test_float16_makes_no_weight_infinite(tmp_path):
    b = Builder()
    model = b.model(b.dense(b.dense(b.input((1, 16)), 16, weights=b.weights(16, 16) * 1e6, name="huge"), 16))
    result = trial(tmp_path, model, b.samples(8), mode="float16")
    assert "float16 cannot hold" in result.wide["huge"]
    assert result.sqnr > 55


@pytest.mark.parametrize(
    ("mode", "dtype"), [("int8", "int8"), ("int8", "uint8"), ("int8", "int16"), ("int16", "int16"), ("int16", "int8")]
)
def test_integer_ports_keep_their_order_names_and_signature(tmp_path, mode, dtype):
    b = Builder()
    first, ids, second = b.input((1, 8), name="zeta"), b.input((1,), "int32", "ids"), b.input((1, 8), name="alpha")
    total = b.op("ADD", [b.dense(first, 8), b.op("GATHER", [b.weights(16, 8), ids], (1, 8))], name="total")
    model = b.model(b.op("MUL", [total, second], name="product"), total, second)
    graph = model.graphs[0]
    ports = [{f"{side}{i}": t for i, t in enumerate(ts)} for side, ts in (("in", graph.inputs), ("out", graph.outputs))]
    model.signatures = [Signature("serve", graph, *ports)]

    result = trial(tmp_path, model, noise_for(model), mode=mode, input_type=dtype, output_type=dtype)

    graph, (signature,) = result.model.graphs[0], result.model.signatures
    assert [(t.name, t.dtype) for t in graph.inputs] == [("zeta", dtype), ("ids", "int32"), ("alpha", dtype)]
    assert [(t.name, t.dtype) for t in graph.outputs] == [("product", dtype), ("total", dtype), ("alpha", dtype)]
    assert signature.inputs == {f"in{i}": tensor for i, tensor in enumerate(graph.inputs)}
    assert signature.outputs == {f"out{i}": tensor for i, tensor in enumerate(graph.outputs)}
    assert "DEQUANTIZE" not in kinds(result.model)
    assert result.sqnr > 28


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_metadata_and_appended_files_survive(tmp_path, mode):
    model = convolutional()
    result = trial(tmp_path, model, noise_for(model), mode=mode).model
    assert result.metadata["author"] == b"nobody"
    assert result.attachments == model.attachments


@pytest.mark.parametrize("effort", ["fast", "normal", "best"])
@pytest.mark.parametrize(("build", "mode"), [(convolutional, "int8"), (attention, "int8"), (perceptron, "dynamic")])
def test_threads_do_not_change_the_bytes(tmp_path, build, mode, effort):
    model, data = build(), noise_for(build(), 24)
    one, three = (written(tmp_path, model, data, mode=mode, effort=effort, threads=count) for count in (1, 3))
    assert one == three


@pytest.mark.parametrize("target", ["litert", "tflite-micro", "ethos-u", "one", "onert", "onert-micro"])
@pytest.mark.parametrize("build", [convolutional, perceptron])
def test_check_passes_what_is_written_for_each_target(cli, tmp_path, build, target):
    model = build()
    qtool.save(model, tmp_path / "model.tflite")
    np.save(tmp_path / "data.npy", noise_for(model)[0])
    report = cli("quantize", tmp_path / "model.tflite", "--data", tmp_path / "data.npy", "--target", target, "--json")
    report = report.report
    extension = "circle" if target.startswith("one") else "tflite"
    assert report["output"]["path"] == str(tmp_path / f"model.{report['settings']['mode']}.{target}.{extension}")
    assert report["sqnr_db"] > 24
    assert cli("check", report["output"]["path"], "--target", target).code == 0


@pytest.mark.parametrize(("target", "mode"), [("tflite-micro", "int8"), ("tflite-micro", "int16"), ("onert", "uint8")])
def test_the_result_is_right_on_the_real_runtime(target, mode):
    model, data = convolutional(), noise_for(convolutional())
    result = qtool.quantize(model, data, target=target, mode=mode)
    samples = [data[0][:, None]]
    expected = devices.outputs(model, samples, "litert")
    assert litert.sqnr(expected, devices.outputs(result.model, samples, target)) > 25


def test_vela_places_everything_on_the_accelerator(tmp_path):
    model = convolutional()
    assert devices.left_on_cpu(qtool.quantize(model, noise_for(model), target="ethos-u").model, tmp_path) == []


def test_an_operator_that_the_target_lacks_writes_nothing(tmp_path):
    b = Builder()
    model = b.model(b.op("SIGN", [b.dense(b.input((1, 8)), 8, name="hidden")], name="y"))
    options = {"target": "tflite-micro", "output": tmp_path / "out.tflite"}
    with pytest.raises(qtool.GateError, match=r"(?s)TFLite Micro has no kernel for SIGN.*--cut-at"):
        qtool.quantize(model, b.samples(), **options)
    assert not list(tmp_path.iterdir())
    assert qtool.quantize(model, b.samples(), cut_at="hidden", **options).report["sqnr_db"] > 30


def test_long_names_are_not_repeated_for_each_group(tmp_path):
    b = Builder()
    y = b.conv(b.input((1, 4, 4, 256)), 256, weights=b.weights(256, 3, 3, 8))
    for tensor in [*b.graph.operators[0].operands, y]:
        tensor.name += "/module" * 150
    qtool.save(model := b.model(y), original := tmp_path / "float.tflite")
    result = qtool.quantize(model, b.samples(16), mode="weight-only", output=tmp_path / "small.tflite").report
    assert result["sqnr_db"] > 40
    assert result["output"]["bytes"] < 0.75 * original.stat().st_size


def test_a_recurrent_layer_without_an_integer_kernel_still_gets_small_weights(tmp_path):
    model, data = operator_cases.build("UNIDIRECTIONAL_SEQUENCE_RNN")
    result = trial(tmp_path, model, data, mode="int8")
    assert (result.report["form"], result.sqnr > 30) == ("dynamic", True)
    with pytest.raises(qtool.GateError, match="no int8 kernel"):
        qtool.quantize(model, data, strict=True)
