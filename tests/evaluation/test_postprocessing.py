import numpy as np
import pytest

import qtool
from qtool.model import Signature
from tests.support.builder import Builder
from tests.support.reports import untimed
from tests.support.vision_models import answering

PHOTOS = np.random.default_rng(0).normal(size=(12, 32, 32, 3))
LOGITS = np.where(np.arange(300) < 3, 2.0, -100.0).reshape(1, 300, 1)


def compare(original, other, **options):
    return qtool.compare(original, other, PHOTOS, tensor_samples=0, **options)


@pytest.mark.parametrize("logits", [1, "1", "add3=sigmoid", ["scores"], {"scores": "Sigmoid"}])
def test_an_error_that_the_sigmoid_hides_does_not_count(logits):
    original, clipped = answering([1, 2], LOGITS), answering([1, 2], LOGITS.clip(-12))
    graph = original.graphs[0]
    original.signatures = [Signature("serve", graph, {"x": graph.inputs[0]}, {"scores": graph.outputs[1]})]

    assert compare(original, clipped)["sqnr_db"] < 2
    assert compare(original, clipped, logits=logits)["sqnr_db"] > 80


@pytest.mark.parametrize("kind", ["SOFTMAX", "LOGISTIC"])
def test_probabilities_cannot_be_called_logits(kind):
    b = Builder()
    chances = b.op(kind, [b.dense(b.input((1, 8)), 4)], **({"beta": 1.0} if kind == "SOFTMAX" else {}))
    model = b.model(b.op("RESHAPE", [chances, [4]], (4,)))

    with pytest.raises(qtool.UsageError, match=f"has been through {kind}"):
        qtool.compare(model, model, b.samples(), logits=0)


def test_a_softmax_hides_a_shift_of_all_logits():
    models = answering([[1, 2, 3]]), answering([[6, 7, 8]])

    assert compare(*models, logits="0=softmax")["sqnr_db"] > 100 > compare(*models, logits="0")["sqnr_db"]


@pytest.mark.parametrize("pattern", ["1", "add3", "*3"])
def test_an_ignored_output_is_neither_judged_nor_traced(pattern):
    report = qtool.compare(answering([1, 2], [3]), answering([1, 2], [9]), PHOTOS, ignore_output=pattern, min_sqnr=99)

    assert report["ok"]
    assert [output["name"] for output in report["outputs"]] == ["add2"]
    assert report["blame"] == []


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"logits": "2"}, r"no such output.*0 \(add2\), 1 \(add3\)"),
        ({"logits": "1=tanh"}, "=sigmoid or =softmax"),
        ({"logits": "1=softmax"}, "softmax over one value"),
        ({"ignore_output": "mask*"}, "no such output"),
        ({"ignore_output": "*"}, "leaves no output"),
        ({"task": "detect"}, r"needs the outputs of YOLO.*\[2\], \[1\]"),
        ({"task": "embed", "labels": [0] * 12}, "takes no --labels"),
    ],
)
def test_flags_that_do_not_fit_the_model_are_refused(options, message):
    model = answering([1, 2], [3])

    with pytest.raises(qtool.UsageError, match=message):
        compare(model, model, **options)


def test_a_map_of_logits_that_no_task_reads_gets_a_warning_that_names_the_flag():
    report = compare(answering(LOGITS), answering(LOGITS))

    assert report["task"] is None
    assert ["--logits 0" in warning for warning in untimed(report)["warnings"]] == [True]
