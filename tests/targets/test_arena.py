"""The estimate against the real interpreter: it must be enough, and for a real model not much more."""

import numpy as np
import pytest

import qtool
from qtool.model import Graph, Model
from qtool.operators import RECORDS
from qtool.runtime import RunError
from qtool.runtime.micro import MicroSession
from qtool.targets import TARGETS
from qtool.targets.arena import estimate_arena
from tests.support.operator_cases import build
from tests.support.paths import SAMPLES

pytest.importorskip("tflite_micro")


def for_micro(model, arrays, mode="int8", **options):
    return qtool.quantize(model, calibration=arrays, target="tflite-micro", mode=mode, effort="fast", **options).model


def assert_close_and_enough(model):
    estimate = estimate_arena(model)["bytes"]
    MicroSession(model, estimate)
    with pytest.raises(RunError):
        MicroSession(model, int(estimate / 1.15))


@pytest.mark.parametrize("mode", ["int8", "int16"])
@pytest.mark.parametrize("name", ["kws", "resnet8", "mobilenet_v1"])
def test_corpus(shared, name, mode):
    model = qtool.load(shared / "corpus" / name / "model.tflite")
    noise = np.random.default_rng(0).uniform(-1, 1, size=(2, *model.graphs[0].inputs[0].shape)).astype(np.float32)
    assert_close_and_enough(for_micro(model, noise, mode))


def test_float_sample():
    assert_close_and_enough(qtool.load(SAMPLES / "digits.tflite"))


def side_by_side(model, copies=12):
    """So many that the slack for the whole model cannot hide a shortfall for one operator."""
    graphs = [model.copy().graphs[0] for _ in range(copies)]
    merged = Graph(
        "main", *([x for g in graphs for x in getattr(g, part)] for part in ("inputs", "outputs", "operators"))
    )
    merged.tidy()
    return Model([merged])


@pytest.mark.parametrize("kind", [kind for kind in RECORDS if kind in TARGETS["tflite-micro"].kernels])
def test_enough_for_each_operator(kind):
    model, arrays = build(kind)
    for variant in (model, for_micro(model, arrays, weights="int4"), for_micro(model, arrays, "int16")):
        many = side_by_side(variant)
        assert MicroSession(many, estimate_arena(many)["bytes"])
