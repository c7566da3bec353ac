"""Logits of which a huge negative number rules some out."""

import numpy as np
import pytest

import qtool
from tests.support import litert
from tests.support.builder import Builder


def policy(selects, mask, factor=1.0):
    b = Builder()
    logits, legal = b.dense(b.input((1, 16)), 8, weights=factor * b.weights(8, 16), bias=np.zeros(8)), b.input((1, 8))
    if selects:
        masked = b.op("SELECT_V2", [b.op("GREATER", [legal, 0.5], dtype="bool"), logits, mask])
    else:
        masked = b.op("ADD", [logits, b.op("MUL", [b.op("SUB", [1.0, legal]), mask])])
    states, chances = b.samples(128)
    return b.model(masked), [states, np.float32((chances > 0) | (np.arange(8) == 0))]


@pytest.mark.parametrize("options", [{}, {"effort": "fast"}, {"target": "tflite-micro"}, {"strict": True}])
@pytest.mark.parametrize(("selects", "mask"), [(False, -1e9), (False, -1e4), (False, 1 - 2.0**32), (True, -3.4e38)])
def test_the_best_legal_choice_stays(tmp_path, selects, mask, options):
    model, data = policy(selects, mask)
    qtool.save(model, original := tmp_path / "model.tflite")
    report = qtool.quantize(model, data, output=tmp_path / "result.tflite", **options).report

    (expected,), (actual,) = (litert.run(path, data) for path in (original, tmp_path / "result.tflite"))

    assert (expected.argmax(-1) == actual.argmax(-1)).mean() > 0.93
    assert 25 < report["sqnr_db"] < 60
    assert "target" in options or "strict" in options or actual.min() == pytest.approx(mask, rel=0.01)


@pytest.mark.parametrize("selects", [False, True])
def test_a_mask_vouches_for_nothing_and_must_itself_stay(selects):
    model, data = policy(selects, -1e9)
    dead, unmasked = policy(selects, -1e9, factor=0)[0], policy(selects, 0.0)[0]
    for other in (dead, unmasked):
        report = qtool.compare(model, other, data, tensor_samples=0)
        assert (report["sqnr_db"] < 3, report["verdict"]["grade"]) == (True, "poor")


@pytest.mark.parametrize("mask", [-100.0, -1e9])
@pytest.mark.parametrize("shape", [(1, 32), (1, 4, 8)])
def test_a_mask_is_no_quantity(mask, shape):
    b = Builder()
    logits, legal = b.op("RESHAPE", [b.dense(b.input((1, 16)), 32), list(shape)], shape), b.input(shape)
    model = b.model(b.op("ADD", [logits, b.op("MUL", [b.op("SUB", [1.0, legal]), mask])]))
    states, chances = b.samples(64)
    always = np.arange(32).reshape(shape[1:]) < (16 if mask < -100 else 0)

    report = qtool.quantize(model, [states, np.float32((chances > 0) | always)], strict=True).report

    assert (report["task"], report["verdict"]["grade"] == "poor") == (None, False)


@pytest.mark.parametrize(("mean", "weight"), [(-3e4, 500.0), (-1e4, 5.0)])
def test_a_large_negative_quantity_is_no_mask(mean, weight):
    def scaled(factor):
        b = Builder()
        return b.model(b.dense(b.input((1, 4)), 1, weights=np.full((1, 4), weight), bias=[factor * mean])), b.samples()

    assert qtool.compare(scaled(1)[0], *scaled(2), tensor_samples=0)["sqnr_db"] < 1
