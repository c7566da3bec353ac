import numpy as np
import pytest

import qtool
from qtool.reports.advice import possible_targets
from qtool.runtime import RUNTIMES
from tests.support.builder import Builder

FUSED = "model/block_{0}/batch_norm/FusedBatchNormV3;model/block_{0}/conv[0]/BiasAdd;model/block_9/conv/Conv2D{1}"


@pytest.mark.parametrize(
    ("flags", "runtime"),
    [
        (["--mode", "uint8"], "litert"),
        (["--mode", "uint8", "--input-type", "uint8"], "litert"),
        (["--mode", "int8"], "litert"),
        (["--mode", "dynamic", "--weights", "int4"], "litert"),
        (["--target", "onert"], "litert"),
        (["--target", "tflite-micro"], "tflite-micro"),
    ],
)
def test_quantize_accepts_all_advice_and_none_is_slow(tmp_path, cli, flags, runtime):
    if runtime != "litert":
        pytest.importorskip("tflite_micro")
    b = Builder()
    filters = b.weights(16, 3, 3, 8)
    filters[0, ..., 0] = 50  # on an input channel that is always zero
    hidden = b.conv(b.input((1, 6, 6, 8)), 16, weights=filters)
    hidden.name = FUSED.format(1, "")
    model, (x,) = b.model(b.conv(hidden, 16)), b.samples(12)
    x[..., 0] = 0
    qtool.save(model, original := tmp_path / "m.tflite")
    np.save(data := tmp_path / "x.npy", x)
    quantized = tmp_path / ("q.circle" if "onert" in flags else "q.tflite")
    quantize = ("quantize", original, "--data", data, "-o", quantized, "--effort", "fast", *flags)
    assert cli(*quantize).code == 0

    blame = qtool.compare(original, quantized, x, runtime=runtime)["blame"]

    assert blame
    for suspect in blame:
        assert cli(*quantize, *suspect["flags"]).code == 0, suspect["flags"]
        assert "best" not in suspect["flags"]
        assert "int16" not in suspect["flags"] or runtime != "litert" or "onert" in flags
        assert max(map(len, suspect["flags"])) < 50


@pytest.mark.parametrize("runtime", ["litert", "gpu", "tflite-micro", "onert"])
def test_advice_and_the_estimate_are_for_the_target_of_the_chosen_runtime(runtime):
    b = Builder()
    (target,) = possible_targets(b.model(b.dense(b.input((1, 4)), 2)), RUNTIMES[runtime])
    assert (target.name, target.costs is not None) == (runtime, runtime == "litert")


def test_a_slower_model_gets_a_warning_and_fails_the_gate():
    b = Builder()
    model, data = b.model(b.conv(b.input((1, 24, 24, 16)), 16)), b.samples(4)
    slow = qtool.quantize(model, data, mode="int16", effort="fast").model

    report = qtool.compare(model, slow, data, max_latency=1.5, tensor_samples=0)

    assert [(gate["name"], gate["ok"]) for gate in report["gates"]] == [("max-latency", False)]
    assert report["latency"]["undelegated"]["CONV_2D"] == 1
    assert any("slower" in warning for warning in report["warnings"])
    with pytest.raises(qtool.UsageError, match="--runtime litert"):
        qtool.compare(model, slow, data, max_latency=1.5, runtime="litert-reference")
