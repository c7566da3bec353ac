"""An anomaly detector is calibrated on normal samples, and is there to find the others."""

import numpy as np
import pytest

import qtool
from tests.support import litert
from tests.support.builder import Builder


def detector(spelling, ending=None):
    b = Builder()
    x = b.op("MUL", [b.input((1, 32)), 0.5])
    restored = b.dense(b.dense(x, 64, "RELU"), 32, weights=b.weights(32, 64) / 4)
    if spelling == "SQUARED_DIFFERENCE":
        errors = b.op(spelling, [x, restored])
    else:
        difference = b.op("SUB", [x, restored])
        errors = b.op(spelling, [difference, *{"MUL": [difference], "POW": [2.0]}.get(spelling, [])])
    score = b.op("MEAN", [errors, [1]], (1, 1), keep_dims=True)
    return b.model(ending(b, score, errors) if ending else score), b.samples(128)


def scores(folder, spelling, factor, ending=None, **options):
    model, data = detector(spelling, ending)
    qtool.save(model, original := folder / "model.tflite")
    qtool.quantize(model, data, output=folder / "result.tflite", **options)
    (expected,), (actual,) = (litert.run(path, [factor * data[0]]) for path in (original, folder / "result.tflite"))
    return litert.run(original, data)[0].max(), expected, actual


@pytest.mark.parametrize("options", [{"mode": "int8"}, {"effort": "fast"}])
@pytest.mark.parametrize("spelling", ["SQUARED_DIFFERENCE", "MUL", "POW", "SQUARE", "ABS"])
def test_a_score_far_above_the_calibrated_ones_is_kept(tmp_path, spelling, options):
    highest, expected, actual = scores(tmp_path, spelling, 5, **options)

    assert np.median(expected) > 3 * highest
    assert actual == pytest.approx(expected, rel=0.3)


def as_chance(b, score, _):
    return b.op("LOGISTIC", [b.op("SUB", [score, 4.0])])


def with_peak(b, score, errors):
    return b.op("ADD", [score, b.op("REDUCE_MAX", [errors, [1]], (1, 1), keep_dims=True)])


@pytest.mark.parametrize("ending", [as_chance, with_peak])
def test_what_follows_from_scores_alone_is_kept_too(tmp_path, ending):
    highest, expected, actual = scores(tmp_path, "MUL", 5, ending)

    assert np.median(expected) > 3 * highest
    assert actual == pytest.approx(expected, abs=0.02 * float(expected.max()))


@pytest.mark.parametrize("options", [{"target": "npu"}, {"strict": True}, {"output_type": "int8"}])
def test_an_integer_score_has_room_for_a_threshold(tmp_path, options):
    highest, expected, actual = scores(tmp_path, "SQUARED_DIFFERENCE", 2.5, **options)

    assert (actual[expected > 2 * highest] > 1.2 * highest).mean() > 0.95


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize("is_weighted", [False, True])
def test_by_default_the_features_of_an_anomaly_are_not_clipped_either(tmp_path, is_weighted, effort):
    b = Builder()
    away = b.op("SUB", [b.dense(b.dense(b.input((1, 32)), 64, "RELU"), 16), np.full(16, 0.1)])
    other = b.dense(away, 16, weights=np.eye(16) + b.weights(16, 16) / 9) if is_weighted else away
    qtool.save(b.model(b.op("SUM", [b.op("MUL", [other, away]), [1]], (1, 1), keep_dims=True)), tmp_path / "model")
    qtool.quantize(tmp_path / "model", data := b.samples(128), output=tmp_path / "result", effort=effort)

    expected, actual = (litert.run(tmp_path / name, [6 * data[0]]) for name in ("model", "result"))

    assert litert.sqnr(expected, actual) > 30


@pytest.mark.parametrize("options", [{}, {"target": "tflite-micro"}])
def test_integer_layers_get_a_warning(options):
    warnings = qtool.quantize(*detector("ABS"), **options).report["warnings"]
    assert any("Calibrate on some anomalies" in each for each in warnings) == bool(options)


@pytest.mark.parametrize("target", ["npu", "ethos-u"])
def test_an_integer_score_can_pass_a_threshold_in_the_graph(tmp_path, target):
    def margin(b, score, _):
        return b.op("SUB", [score, 1.2])

    highest, expected, actual = scores(tmp_path, "MUL", 9, margin, target=target)

    assert litert.sqnr(*([each] for each in scores(tmp_path, "MUL", 1, margin, target=target)[1:])) > 30
    assert highest < 0 < expected.min()
    assert (actual > 0).mean() > 0.5
    assert {t.dtype for t in qtool.load(tmp_path / "result.tflite").tensors()} == {"int8", "int32"}


def test_an_npu_gives_room_to_an_absolute_error_too(tmp_path):
    model, data = detector("ABS")
    report = qtool.quantize(model, data, target="npu").report
    highest = scores(tmp_path, "ABS", 1)[0]

    assert report["output_ranges"][0]["high"] > 3 * highest
    assert any("Calibrate on some anomalies" in each for each in report["warnings"])


def test_the_length_beside_an_embedding_is_no_distance():
    b = Builder()
    features = b.dense(b.input((1, 32)), 32)
    model = b.model(features, b.op("SUM", [b.op("MUL", [features, features]), [1]], (1, 1), keep_dims=True))
    report = qtool.quantize(model, b.samples()).report
    assert not [op for op in report["wide_operators"] if "anomaly" in op["reason"]]


def test_a_last_normalization_is_no_distance():
    b = Builder()
    features = b.dense(b.input((1, 32)), 32)
    size = b.op("SUM", [b.op("MUL", [features, features]), [1]], (1, 1), keep_dims=True)
    model = b.model(b.op("MUL", [features, b.op("RSQRT", [size])]))

    report = qtool.quantize(model, b.samples(), mode="int8").report

    assert not [op for op in report["wide_operators"] if "distance" in op["reason"]]
