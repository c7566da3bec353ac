"""The verdict, the advice that goes with it, and the summary that leads with both."""

import json

import numpy as np
import pytest

import qtool
from qtool.data.class_names import class_names
from qtool.evaluation.evaluator import Score
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.task import TaskOptions
from qtool.options.settings import resolve
from qtool.reports.advice import remedies_for
from qtool.reports.verdict import Evidence, judge
from tests.support.builder import Builder
from tests.support.paths import SAMPLES


def layers(count=2, width=32):
    b = Builder()
    x = b.input((1, width))
    for _ in range(count):
        x = b.dense(x, width)
    return b.model(x), b.samples(8)


def codes(report):
    return [each["code"] for each in report["diagnostics"] if each["code"] != "slower"]


@pytest.mark.parametrize(("flags", "grade"), [({}, "good"), ({"weights": "int4"}, "poor")])
def test_quantize_and_compare_agree_on_the_same_samples(flags, grade):
    model, data = layers(4)
    result = qtool.quantize(model, data, effort="fast", **flags)

    assert result.report["verdict"]["grade"] == grade
    assert qtool.compare(model, result.model, data, tensor_samples=0)["verdict"] == result.report["verdict"]
    assert ("poor" in codes(result.report)) == (grade == "poor")
    assert result.report["verdict"]["reason"].endswith("rests on only 8 samples")


def test_a_result_between_the_lines_is_fair_and_gets_a_note_that_is_no_warning():
    report = qtool.quantize(*layers(1), effort="fast", weights="int4").report

    assert report["verdict"]["grade"] == "fair"
    assert "cannot read the outputs" in report["verdict"]["reason"]
    (note,) = (each for each in report["diagnostics"] if each["code"] == "outside-margin")
    assert "--weights int8" in note["message"]
    assert note["message"] not in report["warnings"]


def test_what_was_not_measured_is_not_good():
    b = Builder()
    x = b.input((1, 16))
    model = b.model(b.dense(x, 4), b.dense(x, 4, "RELU", bias=np.full(4, -10.0)))

    assert qtool.quantize(model).report["verdict"]["grade"] == "unknown"
    assert qtool.quantize(model, b.samples(8), effort="fast").report["verdict"]["grade"] == "unknown"


def test_the_smooth_loss_catches_what_a_lucky_count_misses():
    b = Builder()
    weights = 1 + b.weights(8, 32) / 10  # classes so alike that int4 leaves little of their differences
    model = b.model(b.op("SOFTMAX", [b.dense(b.input((1, 32)), 8, weights=weights)], beta=1.0))
    quantized, (x,) = qtool.quantize(model, weights="int4").model, b.samples(40)

    report = qtool.compare(model, quantized, x, tensor_samples=0)
    changed = {
        index for index in range(6) if qtool.compare(model, quantized, x[[index]], tensor_samples=0)["task"]["poor"]
    }
    lucky = qtool.compare(model, quantized, x[sorted(set(range(6)) - changed)], tensor_samples=0)

    assert lucky["task"]["figures"]["agreement"] == 100
    assert report["verdict"]["grade"] == "poor"
    assert lucky["verdict"]["grade"] in ("fair", "poor")


def with_close_calls(count):
    b = Builder()
    model = b.model(b.dense(b.input((1, 4)), 2))
    task = start_task(TaskOptions("classify"), model.graphs[0])
    for at in range(count):  # one call in twenty is so close that the faintest error turns it
        before, after = ([1e-3, 0], [0, 1e-3]) if at % 20 == 0 else ([5, -5], [5, -5])
        task.update([np.float32([before])], [np.float32([after])])
    return model, task


def test_advice_does_not_claim_that_nothing_is_better_where_the_search_stopped_at_the_margin():
    model, task = with_close_calls(1000)
    advice = remedies_for(model, resolve({}, model, None, True, False), Score([], [], np.zeros(0), task), None)
    assert "qtool compare" in advice
    assert "no form" not in advice


@pytest.mark.parametrize(("count", "grade", "words"), [(20, "good", "may be chance"), (1000, "fair", "more than")])
def test_a_count_outside_the_margin_is_named_and_decides_once_chance_cannot_explain_it(count, grade, words):
    _, task = with_close_calls(count)

    verdict = judge(Evidence(task, []))

    assert task.loss() < task.margin
    assert verdict["grade"] == grade
    assert "agreement is 95%" in verdict["reason"]
    assert words in verdict["reason"]


@pytest.mark.parametrize(
    ("flags", "offered", "withheld"),
    [
        ({}, "no form with 8-bit weights", "--min-sqnr"),
        ({"mode": "int8"}, "leaving out --mode", "--min-sqnr"),
        ({"target": "npu", "effort": "fast"}, "--effort normal", "training"),
        ({"target": "npu"}, "training", "--effort"),
    ],
)
def test_advice_leaves_out_what_cannot_help(flags, offered, withheld):
    b = Builder()
    weights = b.weights(8, 64)
    weights[:, :2] = 40, -40  # they cancel on equal inputs, and leave the rest a few codes
    model, (x,) = b.model(b.dense(b.input((1, 64)), 8, weights=weights)), b.samples(12)
    x[:, 1] = x[:, 0]

    report = qtool.quantize(model, x, allow_broken=True, **flags).report

    (advice,) = (each["message"] for each in report["diagnostics"] if each["code"] in ("poor", "outside-margin"))
    assert offered in advice
    assert withheld not in advice


def test_the_summary_stays_short_and_names_what_the_layers_got(cli, tmp_path):
    model, (x,) = layers(12, 8)
    qtool.save(model, tmp_path / "m.tflite")
    np.save(tmp_path / "x.npy", x)
    kept = [word for op in model.graphs[0].operators[:10] for word in ("--keep-float", op.name)]
    command = ("quantize", tmp_path / "m.tflite", "--data", tmp_path / "x.npy", "--effort", "fast", *kept)

    short, whole = cli(*command).out, cli(*command, "--verbose").out

    assert "(mostly float32, for litert)" in short
    assert len(short.splitlines()) <= 12
    assert "--verbose lists them and 8 more" in short
    assert whole.count("    FULLY_CONNECTED") == 10


def test_class_names_are_on_the_page_and_not_in_the_json(cli, tmp_path):
    model = qtool.load(SAMPLES / "digits.tflite")
    model.attachments["labels.txt"] = "\n".join(f"digit {letter}" for letter in "abcdefghij").encode()
    qtool.save(model, original := tmp_path / "m.tflite")
    qtool.quantize(original, output=tmp_path / "q.tflite")
    flags = ("--samples", 8, "--tensor-samples", 1, "--html", tmp_path / "page.html", "--json")

    outcome = cli("compare", original, tmp_path / "q.tflite", "--data", SAMPLES / "digits_test.npy", *flags)

    page = (tmp_path / "page.html").read_text("utf-8")
    assert page.index("model is good") < page.index("Largest source") < page.index("<img") < page.index("> digit ")
    assert "digit " not in outcome.out


def test_classes_are_named_by_the_labels_only_if_their_number_fits(tmp_path):
    model, _ = layers(1)
    for name in ("dog", "cat"):
        (tmp_path / "photos" / name).mkdir(parents=True)
    (coco := tmp_path / "a.json").write_text(
        json.dumps({"categories": [{"id": 7, "name": "b"}, {"id": 2, "name": "a"}]})
    )

    assert class_names(model, tmp_path / "photos", (), 2) == ["cat", "dog"]
    assert class_names(model, coco, (), 2) == ["a", "b"]
    assert class_names(model, coco, (), 3) == class_names(model, None, (), 2) == []


@pytest.mark.parametrize(("factor", "grade"), [(1.01, "good"), (0.5, "fair")])
def test_a_classifier_whose_scores_have_another_scale_is_not_good(factor, grade):
    def classifier(scale):
        b = Builder()
        return b.model(b.op("MUL", [b.op("SOFTMAX", [b.dense(b.input((1, 8)), 4)], beta=1.0), [scale]]))

    data = np.random.default_rng(0).normal(size=(40, 8)).astype(np.float32)
    report = qtool.compare(classifier(1.0), classifier(factor), data, task="classify", tensor_samples=0)

    assert (report["task"]["figures"]["agreement"], report["verdict"]["grade"]) == (100, grade)


def test_a_mask_of_decisions_that_flips_is_not_called_broken():
    b = Builder()
    x = b.input((1, 32))
    first = b.dense(x, 64, weights=np.tile(b.weights(1, 32), (64, 1)) + 1e-3 * b.weights(64, 32), bias=np.zeros(64))
    is_best = b.op("EQUAL", [first, b.op("REDUCE_MAX", [first, [1]], (1, 1), keep_dims=True)], dtype="bool")
    mask, data = b.op("CAST", [is_best]), b.samples(24)

    report = qtool.quantize(b.model(mask), data, mode="weight-only", effort="fast").report

    assert (report["sqnr_db"] < 3, report["verdict"]["grade"]) == (True, "unknown")
    differences = b.op("SUB", [first, b.op("MEAN", [first, [1]], (1, 1), keep_dims=True)])
    with pytest.raises(qtool.GateError, match="broken"):
        qtool.quantize(b.model(mask, differences), data, mode="int8", effort="fast")


def test_no_advice_for_a_microcontroller_leaves_the_narrow_ports_to_blame():
    b = Builder()
    columns = b.model(b.dense(b.input((1, 8)), 2, weights=b.weights(2, 8) * [[1000], [1]]))
    warnings = qtool.quantize(columns, b.samples(), target="tflite-micro").report["warnings"]
    assert warnings[-1].endswith("Try --output-type float32.")

    better = qtool.quantize(columns, b.samples(), target="tflite-micro", output_type="float32")
    assert better.report["verdict"]["grade"] == "good"


@pytest.mark.parametrize("is_input_to_blame", [True, False])
def test_a_float_input_is_advised_only_where_rounding_it_does_the_harm(is_input_to_blame):
    b = Builder()
    x = b.input((1, 32))
    sizes = np.where(np.arange(32) == 0, 300, 1) if is_input_to_blame else np.ones(32)
    model = b.model(b.dense(x, 8, weights=b.weights(8, 32) / sizes))
    options = {"input_type": "int8", "effort": "fast", "weights": "int8" if is_input_to_blame else "int4"}

    report = qtool.quantize(model, np.float32(b.samples()[0] * sizes), mode="int8", allow_broken=True, **options).report

    assert report["verdict"]["grade"] != "good"
    assert ("--input-type float32" in str(report["diagnostics"])) == is_input_to_blame
