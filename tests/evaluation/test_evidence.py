"""Models that are wrong, and runs that could not tell, pass no gate and no goal."""

import numpy as np
import pytest

import qtool
from qtool.evaluation.goals import goal_figures, goals_from
from qtool.model import Model, Signature
from tests.support.builder import Builder
from tests.support.vision_models import answering, measured, yolo_rows

RANDOM = np.random.default_rng(0)
ROWS, PHOTOS = np.float32(RANDOM.normal(size=(60, 6))), np.float32(RANDOM.random((4, 32, 32, 3)))
WEIGHTS = RANDOM.normal(size=(3, 6))


def failed(original, other, data=ROWS, **options):
    report = qtool.compare(original, other, data, tensor_samples=0, **options)
    return [gate["name"] for gate in report["gates"] if not gate["ok"]]


def network(*heads):
    """Each head is its weights, its bias and the operators after them."""
    b = Builder()
    features, outputs = b.input((1, 6)), []
    for weights, bias, *kinds in heads:
        last = b.dense(features, len(weights), weights=weights, bias=np.zeros(len(weights)) + bias)
        for kind in kinds:
            if kind == "RESHAPE":
                last = b.op(kind, [last, [last.size]], (last.size,))
            else:
                last = b.op(
                    kind, [last, [1.0]] if kind == "MUL" else [last], **{"beta": 1.0} if kind == "SOFTMAX" else {}
                )
        outputs.append(last)
    return b.model(*outputs)


@pytest.mark.parametrize("tail", [(), ("TANH",), ("LOGISTIC",), ("LOGISTIC", "RESHAPE"), ("LOGISTIC", "MUL")])
def test_a_yes_or_no_is_read_at_its_own_threshold(tail):
    original, inverted = (network((sign * WEIGHTS[:1], 0, *tail)) for sign in (1, -1))

    assert failed(original, original, goal={"agreement": 99}) == []
    assert failed(original, inverted, goal={"agreement": 1.1}) == ["goal-agreement"]


@pytest.mark.parametrize(
    ("tail", "options", "gate"),
    [
        (("SOFTMAX",), {"goal": {"agreement": 50}}, "goal-agreement"),
        (("SOFTMAX",), {"max_top1_drop": 1, "labels": (ROWS @ WEIGHTS.T).argmax(1)}, "other-heads"),
        ((), {"goal": {"agreement": 50}}, "other-outputs"),
        (("LOGISTIC",), {"goal": {"cosine": 0.5}}, "other-outputs"),
    ],
)
def test_an_inverted_second_head_fails(tail, options, gate):
    original, inverted = (network((WEIGHTS, 0, "SOFTMAX"), (sign * WEIGHTS, 0, *tail)) for sign in (1, -1))

    assert failed(original, inverted, **options) == [gate]
    assert failed(original, inverted, ignore_output=1, **options) == []


def test_landmarks_fail_where_nobody_is_seen_any_more():
    original, blind = (answering(np.arange(20).reshape(1, 10, 2), [[logit]]) for logit in (3, -3))

    assert failed(original, blind, PHOTOS, goal={"error": 1}) == ["other-outputs"]
    assert failed(blind, blind, PHOTOS, goal={"error": 1}) == ["evidence"]


@pytest.mark.parametrize("options", [{"goal": {"agreement": 5}}, {"goal": {"sqnr": -200}}, {"min_sqnr": -200}])
def test_nan_passes_nothing(options):
    original, broken = network((WEIGHTS, 0)), network((WEIGHTS, [0, 0, np.nan]))

    assert "evidence" in failed(original, broken, **options)
    assert "evidence" in failed(broken, broken, **options)


def two_signatures(second_weights):
    graphs = [network((weights, 0)).graphs[0] for weights in (WEIGHTS, second_weights)]
    graphs[1].outputs[0].name = "rest"
    keys = zip(("first", "second"), graphs, strict=True)
    return Model(graphs, [Signature(key, g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for key, g in keys])


def test_every_signature_is_run_and_judged():
    original, dead = two_signatures(WEIGHTS), two_signatures(0 * WEIGHTS)

    assert failed(original, dead, {"first": ROWS}, min_sqnr=30) == ["evidence"]
    assert failed(original, dead, {"first": ROWS}, min_sqnr=30, ignore_output="rest") == []
    assert failed(original, dead, {"first": ROWS}, max_bytes=10**6) == []
    assert failed(original, dead, {"first": ROWS, "second": ROWS}, goal={"agreement": 90}) == ["other-outputs"]
    with pytest.raises(qtool.GateError, match="'second' has no data"):
        qtool.quantize(original, {"first": ROWS}, min_sqnr=20)


@pytest.mark.parametrize(
    ("head", "options", "cause"),
    [
        ((WEIGHTS, -50, "RELU"), {"min_sqnr": 20}, "is zero on every sample"),
        ((WEIGHTS, -15, "LOGISTIC"), {"min_sqnr": 20}, "is next to zero"),
        ((WEIGHTS[:1], -15), {"goal": {"agreement": 90}}, "class 0 for every sample"),
        ((WEIGHTS, [0, 30, 0]), {"goal": {"agreement": 90}}, "class 1 for every sample"),
        ((WEIGHTS, 0), {"goal": {"top1": 10}, "labels": np.arange(60) % 3}, "chance explains"),
        ((WEIGHTS[:2], 0), {"goal": {"top1": 10}, "labels": np.arange(60) % 2}, "chance explains"),
    ],
)
def test_samples_on_which_a_dead_model_would_pass_are_no_evidence(head, options, cause):
    original, close = network(head), network((1.001 * head[0], *head[1:]))

    assert failed(original, close, **options) == ["evidence"]
    with pytest.raises(qtool.GateError, match=cause):
        qtool.quantize(original, ROWS, effort="fast", **options)


@pytest.mark.parametrize(("bias", "grade"), [(-13, "unknown"), (0, "poor")])
def test_a_sigmoid_that_stays_silent_is_poor_only_if_the_quantized_one_fires(bias, grade):
    report = qtool.compare(network((WEIGHTS, -15, "LOGISTIC")), network((WEIGHTS, bias, "LOGISTIC")), ROWS)

    assert report["sqnr_db"] < 0
    assert report["verdict"]["grade"] == grade


def test_a_regressor_that_lost_its_variation_fails_without_a_task_flag():
    report = qtool.compare(network((WEIGHTS[:1], 1013)), network((0 * WEIGHTS[:1], 1013)), ROWS, min_sqnr=30)

    assert (report["sqnr_db"] > 50, report["task"]["name"], report["ok"]) == (True, "regress", False)


def test_a_baseline_holds_the_task_and_its_labels():
    rows = yolo_rows([(0.5, 0.5, 0.02, 0.02, 0.9, 0)])
    harmless, harmful = rows.copy(), rows.copy()
    harmless[0, 0, 0] = harmful[0, -1, 0] = 0.52
    original, classifier = answering(rows), network((WEIGHTS, 0))
    boxes = qtool.compare(original, answering(harmless), PHOTOS, tensor_samples=0)
    classes = qtool.compare(classifier, classifier, ROWS, labels=(ROWS @ WEIGHTS.T).argmax(1), tensor_samples=0)

    assert failed(original, answering(harmless), PHOTOS, baseline=boxes) == []
    assert failed(original, answering(harmful), PHOTOS, baseline=boxes)[0] == "baseline-task-ap50"
    assert failed(classifier, classifier, baseline=classes) == ["evidence"]


@pytest.mark.parametrize(("factor", "is_met"), [(1.01, True), (-1, False), (np.nan, False)])
def test_a_search_sees_an_unread_output_in_the_margin_of_its_goal(factor, is_met):
    task = measured("embed", [[row, row] for row in ROWS], [[row, factor * row] for row in ROWS])
    (goal,) = goals_from({"cosine": 0.9}, None, task.options)

    assert (goal.margin(goal_figures(task, 40)) >= 0, task.loss() < 0.01) == (is_met, is_met)
