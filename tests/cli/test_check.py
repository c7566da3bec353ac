import sys

import numpy as np
import pytest

import qtool
from qtool.formats import writer
from qtool.model import ArrayBuffer, Signature
from qtool.options.choices import CHOICES
from qtool.targets import TARGETS
from tests.support.operator_cases import build


@pytest.fixture
def write(tmp_path):
    """Saves an operator's case, quantized if there are options, after `edit` has changed its last operator."""

    def save(case, edit=None, **options):
        model, arrays = build(case)
        if options:
            model = qtool.quantize(model, calibration=arrays, effort="fast", **options).model
        if edit:
            edit(model.graphs[0].operators[-1])
        path = tmp_path / f"model.{TARGETS[options.get('target', 'litert')].format}"
        qtool.save(model, path)
        return path

    return save


def rules(outcome):
    return [(finding["severity"], finding["rule"]) for finding in outcome.report["findings"]]


def classifier(b):
    features = b.op("MEAN", [b.depthwise(b.conv(b.x(), 8, activation="RELU")), [1, 2]], (1, 8))
    return b.op("SOFTMAX", [b.dense(features, 5)], beta=1.0)


def test_choices_are_the_targets():
    assert tuple(TARGETS) == CHOICES["target"]


@pytest.mark.parametrize("target", TARGETS)
def test_what_qtool_writes_passes(cli, write, target):
    outcome = cli("check", write(classifier, target=target), "--target", target, "--strict", "--json")
    assert (outcome.code, rules(outcome)) == (0, [])
    assert (outcome.report["arena"] is not None) == (target == "tflite-micro")


def test_the_format_picks_the_target(cli, write):
    assert cli("check", write("ADD"), "--json").report["loaded_on"] == ["LiteRT", "LiteRT with XNNPACK"]
    circle = write("ADD", target="one")
    assert cli("check", circle, "--json").report["target"] == "one"
    assert ("error", "format") in rules(cli("check", circle, "--target", "litert", "--json"))


def test_text_names_the_tensor_the_rule_the_remedy_and_the_evidence(cli, write):
    path = write("CONV_2D", lambda op: vars(op.outputs[0]).update(name="[bold]out\x1b"), mode="dynamic")
    outcome = cli("check", path, "--target", "tflite-micro")
    assert outcome.code == 1
    for part in ("error: kernel (seen on the real runtime)", r"Tensor: [bold]out\x1b", "Remedy:", "Arena: about"):
        assert part in outcome.out


@pytest.mark.parametrize("changes", [{"version": 99}, {"kind": "CUSTOM", "custom_code": "Convolution2DTransposeBias"}])
def test_what_litert_cannot_load_fails(cli, write, changes):
    outcome = cli("check", write("CONV_2D", lambda op: vars(op).update(changes)), "--json")
    assert (outcome.code, rules(outcome)) == (1, [("error", "load")])


def test_what_the_older_reader_lacks_fails_only_when_strict(cli, write):
    path = write("FULLY_CONNECTED", mode="dynamic", weights="int4", block_size=32)
    outcome = cli("check", path, "--json")
    assert (outcome.code, rules(outcome)) == (0, [("warning", "older-reader")])
    assert cli("check", path, "--strict").code == 1


def test_a_circle_file_is_opened_with_its_own_bindings(cli, tmp_path):
    model, _ = build("RMS_NORM")
    qtool.save(model, known := tmp_path / "known.circle")
    model = qtool.load(known)
    model.graphs[0].operators[-1].kind, model.graphs[0].operators[-1].options = "BUILTIN_-100", {}
    qtool.save(model, newer := tmp_path / "newer.circle")

    assert rules(cli("check", known, "--json")) == []
    messages = {finding["rule"]: finding["message"] for finding in qtool.check(newer)["findings"]}
    assert "circle-schema" in messages["older-reader"]
    assert "BUILTIN_-100" in messages["older-reader"]


def test_weights_of_minus_128_are_a_warning(cli, write):
    def lower(op):
        op.operand(1).data = ArrayBuffer(np.full(op.operand(1).shape, -128, np.int8))

    path = write("FULLY_CONNECTED", lower, mode="dynamic", oldest_runtime="litert-1.0")  # which needs no MUL after it
    assert rules(cli("check", path, "--json")) == [("warning", "weight-range")]


def test_a_dynamic_axis_is_a_warning_on_a_microcontroller(cli, write):
    path = write("ABS", lambda op: vars(op.operand(0)).update(shape_signature=(1, -1, 6, 4)))
    assert rules(cli("check", path, "--target", "tflite-micro", "--json")) == [("warning", "dynamic-shape")]


def test_weights_after_the_flatbuffer_fail_on_micro_only(cli, write, monkeypatch):
    monkeypatch.setattr(writer, "MAX_FLATBUFFER_BYTES", 4096)
    path = write("CONV_2D")
    assert rules(cli("check", path, "--target", "tflite-micro", "--json")) == [("error", "offset-buffers")]
    assert cli("check", path, "--strict").code == 0


def test_a_device_gets_the_file_as_it_is(tmp_path, monkeypatch):
    pytest.importorskip("tflite_micro")
    model, arrays = build("CONV_2D")
    quantized = qtool.quantize(model, arrays, target="tflite-micro").model
    qtool.save(quantized, sound := tmp_path / "sound.tflite")
    with monkeypatch.context() as patch:
        patch.setattr(writer, "MAX_FLATBUFFER_BYTES", sound.stat().st_size - 1)
        qtool.save(quantized, faulty := tmp_path / "faulty.tflite")

    def passes(path):
        try:
            return qtool.compare(model, path, arrays, runtime="tflite-micro", min_sqnr=20, tensor_samples=0)["ok"]
        except qtool.FileError:  # what it reads in place of the weights may also crash it
            return False

    assert (passes(sound), passes(faulty)) == (True, False)


def test_a_second_signature_is_a_warning_on_a_microcontroller():
    model, other = build("ABS")[0], build("RELU")[0].graphs[0]
    model.graphs.append(other)
    model.signatures.append(Signature("other", other, {"x": other.inputs[0]}, {"y": other.outputs[0]}))
    assert [finding["rule"] for finding in qtool.check(model, "onert-micro")["findings"]] == ["signatures"]


def test_without_the_extra_only_the_rules_apply(cli, write, monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    outcome = cli("check", write("ADD"), "--target", "tflite-micro", "--json")
    assert (outcome.code, outcome.report["loaded_on"]) == (0, [])
    assert "pip install tflite-micro" in outcome.err


def test_python_api_takes_a_model_in_memory():
    model = build("GELU")[0]
    assert qtool.check(model)["ok"]
    assert not qtool.check(model, "tflite-micro")["ok"]
    with pytest.raises(qtool.UsageError, match="litert, tflite-micro"):
        qtool.check(model, "edgetpu")


def test_a_missing_file_exits_3(cli, tmp_path):
    outcome = cli("check", tmp_path / "absent.tflite", "--json")
    assert (outcome.code, outcome.report["error"]["kind"]) == (3, "file")


@pytest.mark.parametrize(
    ("path", "target", "code"),
    [
        ("corpus/kws_hybrid/model.tflite", "tflite-micro", 1),
        ("corpus/kws_hybrid/model.tflite", "litert", 0),
        ("circle/tico_quant_uint8.circle", "onert", 1),
        ("circle/tico_quant_uint8.circle", "one", 0),
    ],
)
def test_models_of_other_tools(cli, shared, path, target, code):
    assert cli("check", shared / path, "--target", target).code == code
