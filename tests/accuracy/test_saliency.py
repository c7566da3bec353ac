"""Outputs of which a few values decide the result, and outputs whose columns are in unlike units."""

import numpy as np
import pytest

import qtool
from qtool.evaluation.importance import by_position, importance
from qtool.evaluation.postprocessing import OutputPostprocessing
from qtool.evaluation.saliency import OutputSaliency
from tests.accuracy.blocks import reshape
from tests.support import litert

SIDE = 16


def detector(b):
    """It fires on a faint pattern in the first channels, and says a loud no to the clutter in the others."""
    features = b.conv(
        b.input((1, SIDE, SIDE, 8)),
        16,
        size=1,
        weights=np.concatenate([np.eye(8), -np.eye(8)])[:, None, None],
        bias=np.zeros(16),
        activation="RELU",
    )
    votes = np.array([3.0, 3, 0, 0, -6, -6, -6, -6, -3, -3, 0, 0, -6, -6, -6, -6])
    scores = b.conv(features, 1, size=1, weights=votes[None, None, None], bias=[-6.0])
    return reshape(b, b.conv(features, 4, size=1), 1, SIDE**2, 4), reshape(b, scores, 1, SIDE**2, 1)


def scenes(b, count):
    images = b.random.normal(size=(count, SIDE, SIDE, 8)) * [0.2, 0.2, 0.2, 0.2, 8, 8, 8, 8]
    for image, (row, column) in zip(images, b.random.integers(0, SIDE, (count, 2)), strict=True):
        image[row, column] = [*b.random.uniform(1, 1.8, 2), *b.random.normal(size=2), 0, 0, 0, 0]
    return [np.float32(images)]


def error_of_the_strong(verdict):
    expected, actual = verdict.expected[1], verdict.actual[1]
    return np.sqrt(np.mean((expected - actual)[expected > -1] ** 2))


def test_importance_lies_where_the_detector_fires(b, tmp_path):
    qtool.save(model := b.model(*detector(b)), path := tmp_path / "float.tflite")
    (images,), graph = scenes(b, 8), model.graphs[0]
    outputs = list(zip(*litert.run(path, [images]), strict=True))
    saliency = OutputSaliency(graph, OutputPostprocessing.of(graph), outputs)
    weights = by_position(importance(graph, saliency, saliency.weights(outputs[0])), graph.inputs[0])
    assert (saliency.outputs, saliency.has_rare_responses) == ([0, 1], True)
    assert weights.argmax() == outputs[0][1].argmax()
    assert weights.max() > 100 * np.median(weights) > 0


def test_plain_features_have_no_saliency(b):
    graph = b.finish(b.conv(b.input((1, SIDE, SIDE, 8)), 8))
    samples = [[np.float32(b.random.normal(size=(1, SIDE, SIDE, 8)))] for _ in range(4)]
    assert OutputSaliency(graph, OutputPostprocessing.of(graph), samples).outputs == []


@pytest.mark.parametrize("options", [{}, {"logits": [1], "prefer": "integer"}])
def test_rare_strong_scores_keep_their_precision(b, trial, options):
    case = trial(*detector(b), draw=lambda count: scenes(b, count))
    plain = error_of_the_strong(case.quantize(effort="fast"))
    verdict = case.quantize(**options)
    assert error_of_the_strong(verdict) < 0.7 * plain
    assert ("--logits 1" in verdict.warnings) == (not options)
    assert bool(verdict.wide) == (not options)


def test_errors_far_below_the_threshold_do_not_shift_the_strong_scores(b, trial):
    """The range clips the clutter, whose no is then less loud. The mean of that error must not reach the bias."""
    case = trial(*detector(b), draw=lambda count: scenes(b, count))
    verdict = case.quantize(logits=[1], prefer="integer", set_range={"conv_2d0": (0, 3)}, allow_broken=True)
    expected, actual = verdict.expected[1], verdict.actual[1]
    assert abs((expected - actual)[expected > -1].mean()) < 0.15


def test_a_detector_decodes_its_boxes_in_float_unless_integers_are_asked_for(b, trial):
    offsets, scores = detector(b)
    anchors = np.tile(np.linspace(0, 200, SIDE**2)[:, None], 4)
    case = trial(b.op("ADD", [offsets, anchors], name="decoded"), scores, draw=lambda count: scenes(b, count))
    default, integer = case.quantize(logits=[1]), case.quantize(logits=[1], prefer="integer")
    reasons = {op["name"]: op["reason"] for op in default.report["wide_operators"]}
    assert "follows the last layers" in reasons["decoded"]
    errors = [
        np.median(np.abs(each.actual[0] - each.expected[0])[each.expected[1][..., 0] > -1])
        for each in (default, integer)
    ]
    assert errors[0] < errors[1] / 2


def test_half_of_the_photos_judge_a_detector(b, trial):
    case = trial(*detector(b), calibration=scenes(b, 60), fresh=scenes(b, 2))
    assert 30 <= case.quantize(task="detect").report["samples"]["judged"] <= 32


def test_features_in_the_shape_of_boxes_keep_their_samples_for_the_fit(b, trial):
    tokens = reshape(b, b.conv(b.input((1, SIDE, SIDE, 3)), 12), 1, SIDE**2, 12)
    assert trial(tokens, calibration=b.samples(60), fresh=b.samples(2)).quantize().report["samples"]["judged"] == 10


def test_the_edge_of_a_mask_of_undeclared_logits_is_its_saliency(b):
    graph = b.finish(b.conv(b.input((1, SIDE, SIDE, 8)), 1))
    logits = np.broadcast_to(np.linspace(-60, 30, SIDE, dtype=np.float32)[:, None], (1, SIDE, SIDE, 1))
    saliency = OutputSaliency(graph, OutputPostprocessing.of(graph), [[logits]])
    weights = saliency.weights([logits])[0]
    assert not saliency.has_rare_responses
    assert weights.argmax() == np.abs(logits).argmin()
    assert weights.max() > 100 * np.median(weights)
