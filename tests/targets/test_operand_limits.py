"""Shapes that a kernel refuses are found by the rules alone, and `quantize` writes a form that runs."""

import numpy as np
import pytest

import qtool
from qtool.runtime import RunError, runtimes
from qtool.runtime.litert import Program
from qtool.targets import TARGETS
from qtool.targets.rules import findings
from tests.support import devices, litert
from tests.support.builder import Builder

MANY_AXES = {
    "BROADCAST_TO": lambda b, x, shape: b.op("BROADCAST_TO", [x, [2, *shape[1:]]], (2, *shape[1:])),
    "PAD": lambda b, x, shape: b.op("PAD", [x, [[0, 0]] * (len(shape) - 1) + [[1, 1]]], (*shape[:-1], 4)),
    "SLICE": lambda b, x, shape: b.op("SLICE", [x, np.minimum(shape, 2) - 1, [-1] * len(shape)], (1,) * len(shape)),
    "PRELU": lambda b, x, shape: b.op("PRELU", [x, [0.1, 0.5]]),
    "REVERSE_V2": lambda b, x, shape: b.op("REVERSE_V2", [x, [1]], shape),
}


def on_axes(kind, count):
    b, shape = Builder(), (1, *[2] * (count - 1))
    return b.model(MANY_AXES[kind](b, b.input(shape), shape)), b.samples(12)


@pytest.mark.parametrize(
    ("kind", "most"), {"BROADCAST_TO": 5, "PAD": 5, "SLICE": 5, "PRELU": 4, "REVERSE_V2": 6}.items()
)
def test_the_rules_know_how_many_axes_tflite_micro_takes(kind, most):
    (fitting, fits), (beyond, exceeds) = on_axes(kind, most), on_axes(kind, most + 1)
    assert not findings(fitting, TARGETS["tflite-micro"])
    assert f"at most {most} axes" in findings(beyond, TARGETS["tflite-micro"])[0].message
    pytest.importorskip("tflite_micro")
    assert runtimes.TFLITE_MICRO.open(Program(fitting)).run([fits[0][:1]])
    with pytest.raises(RunError):
        runtimes.TFLITE_MICRO.open(Program(beyond)).run([exceeds[0][:1]])


@pytest.mark.parametrize("kind", ["BROADCAST_TO", "PAD", "SLICE", "PRELU"])
def test_six_axes_become_fewer_for_tflite_micro(kind):
    model, (data,) = on_axes(kind, 6)
    result = qtool.quantize(model, data, target="tflite-micro", effort="fast").model
    expected = devices.outputs(model, [data[:, None]], "litert")
    assert litert.sqnr(expected, devices.outputs(result, [data[:, None]], "tflite-micro")) > 30


@pytest.mark.parametrize(
    ("features", "units", "block", "in_blocks"), [(64, 3, 32, False), (16, 8, 16, False), (32, 4, 16, True)]
)
def test_only_layers_that_litert_takes_in_blocks_get_them(tmp_path, features, units, block, in_blocks):
    b, path = Builder(), tmp_path / "q.tflite"
    model, data = b.model(b.dense(b.input((1, features)), units)), b.samples(16)
    result = qtool.quantize(model, data, mode="dynamic", weights="int4", block_size=block, effort="fast", output=path)
    assert any(t.quantization and t.quantization.block_size for t in result.model.tensors()) == in_blocks
    assert qtool.check(path)["ok"]
    assert litert.sqnr(devices.outputs(model, [data[0][:, None]], "litert"), litert.run(path, data)) > 14
