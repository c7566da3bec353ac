"""What a device gets wrong is found in a plain model, and is mended for the target. With a runner, both are run."""

import functools

import numpy as np
import pytest

import qtool
from qtool.runtime import RunError
from qtool.targets import TARGETS
from qtool.targets.rules import findings
from tests.support.device_cases import FORMS, convolution
from tests.support.devices import command_for, outputs
from tests.support.litert import sqnr
from tests.support.operator_cases import build

TARGET_OF = {"cmsis-nn": "tflite-micro", "onert-micro": "onert-micro"}
every_form = pytest.mark.parametrize(
    ("runtime", "mode", "name"), [(*key, name) for key, forms in FORMS.items() for name in forms]
)


@functools.cache
def models(runtime, mode, name):
    """Quantized for the target, and for LiteRT but in the target's format; the samples, and the float outputs."""
    model, arrays = build(FORMS[runtime, mode][name])
    options = {"mode": "int8", "weights": "int4"} if mode == "int4" else {"mode": mode}
    options |= {"input_type": options["mode"], "output_type": options["mode"], "effort": "fast"}
    mended, plain = (
        qtool.quantize(model, arrays, target=target, **options).model for target in (TARGET_OF[runtime], "litert")
    )
    plain.format = mended.format
    return mended, plain, arrays, outputs(model, arrays, "builtin")


def errors(model, target):
    return [finding for finding in findings(model, TARGETS[target]) if finding.severity == "error"]


@every_form
def test_the_plain_form_is_found_and_the_mended_one_computes_the_same(runtime, mode, name):
    mended, plain, arrays, expected = models(runtime, mode, name)
    assert errors(plain, TARGET_OF[runtime])
    assert sqnr(expected, outputs(mended, arrays, "builtin")) > 30


@every_form
def test_on_the_device_only_the_mended_form_is_right(runtime, mode, name):
    command_for(runtime)
    mended, plain, arrays, expected = models(runtime, mode, name)
    assert sqnr(expected, outputs(mended, arrays, runtime)) > 30
    try:
        with np.errstate(all="ignore"):
            assert not sqnr(expected, outputs(plain, arrays, runtime)) > 12
    except RunError:
        pass  # a refusal or a crash is as good a proof


def test_the_large_input_first_is_no_fault():
    mended = models("onert-micro", "int8", "small_first")[0]
    assert [op.kind for op in mended.operators()] == ["ADD", "RESHAPE"]
    assert errors(mended, "onert-micro") == []


def test_keep_float_holds_for_what_stands_in_for_an_operator():
    model, arrays = build(convolution("CONV_2D", (1, 6, 6, 8), 1))
    kept = qtool.quantize(model, arrays, target="onert-micro", keep_float="CONV_2D", effort="fast").model
    assert [op.outputs[0].dtype for op in kept.operators() if op.kind == "CONV_2D"] == ["float32"]


@pytest.mark.parametrize("kind", ["PRELU", "RMS_NORM", "INSTANCE_NORM"])
def test_one_gets_constants_per_channel_where_its_verifier_needs_them(kind):
    model, arrays = build(kind)
    for mode, scales in (("uint8", 1), ("int16", 4)):
        result = qtool.quantize(model, arrays, target="one", mode=mode, effort="fast").model
        constant = next(op for op in result.operators() if op.kind == kind).operand(1)
        assert constant.quantization.scale.size == scales
    constant.quantization = constant.quantization.per_tensor(1.0)
    assert [finding.rule for finding in errors(result, "one")] == ["weight-form"]


def test_one_takes_a_layer_in_int16_beside_a_prelu_with_one_scale():
    model, arrays = build(lambda b: b.op("PRELU", [b.conv(b.x((1, 4, 4, 4)), 4), np.linspace(0.1, 0.4, 4)]))
    recipe = {"version": 1, "rules": [{"operator": "CONV_2D", "precision": "int16"}]}
    result = qtool.quantize(model, arrays, target="one", effort="fast", recipe=recipe)
    assert result.report["operators"] == {"int16": 1, "uint8": 1}
    assert result.report["sqnr_db"] > 30


@pytest.mark.parametrize("target", TARGET_OF.values())
def test_a_kernel_that_plain_integers_lack_is_found(target):
    model, _ = build(lambda b: b.op("TRANSPOSE", [b.x((2, 3), dtype="int32"), [1, 0]], (3, 2), "int32"))
    [finding] = errors(model, target)
    assert "no int32 kernel for TRANSPOSE" in finding.message
