import shlex
from pathlib import Path

import numpy as np
import pytest

import qtool
from qtool.api.explore.forms import repeats_default, takes_too_long
from qtool.api.explore.ranking import recommend
from qtool.api.request import make_request
from tests.support import litert
from tests.support.builder import Builder


@pytest.fixture
def case(tmp_path):
    b = Builder()
    scores = b.dense(b.dense(b.input((1, 64)), 64, "RELU"), 16)
    qtool.save(b.model(b.op("SOFTMAX", [scores], beta=1.0)), tmp_path / "m.tflite")
    for name in ("calibration", "test"):
        np.save(tmp_path / name, b.samples(40)[0])
    return tmp_path / "m.tflite", tmp_path / "calibration.npy", tmp_path / "test.npy"


def test_each_form_has_the_figures_of_its_file_and_its_command_makes_that_file(tmp_path, cli, case):
    model, calibration, test = case
    outputs = ("-o", tmp_path / "forms", "--html", tmp_path / "page.html", "--json")

    report = cli("explore", model, "--calibration", calibration, "--test", test, *outputs).report

    candidates = {each["name"]: each for each in report["candidates"]}
    assert candidates.keys() >= {"int8", "int16", "dynamic", "float16", "int4", "int4-blocks"}
    assert not candidates[report["recommended"]]["dominated"]
    (wanted,) = litert.run(model, [np.load(test)])
    for name, each in candidates.items():
        (got,) = litert.run(each["path"], [np.load(test)])
        assert each["sqnr_db"] == pytest.approx(10 * np.log10(np.sum(wanted**2) / np.sum((wanted - got) ** 2)), abs=0.1)
        assert each["task"]["figures"]["agreement"] == pytest.approx(100 * np.mean(wanted.argmax(-1) == got.argmax(-1)))
        assert cli(*shlex.split(each["command"])[1:], "-o", tmp_path / "again.tflite").code == 0
        assert (tmp_path / "again.tflite").read_bytes() == Path(each["path"]).read_bytes(), name
        assert f">{name}</text>" in (tmp_path / "page.html").read_text("utf-8")


def test_only_what_the_target_runs_is_tried(case):
    report = qtool.explore(*case[:2], target="tflite-micro")

    assert [each["name"] for each in report["candidates"]] == ["int8", "int16", "int4"]
    assert report["candidates"][1]["flags"] == ["--mode", "int16", "--target", "tflite-micro"]
    assert {(each["path"], each["latency"]["ratio"]) for each in report["candidates"]} == {(None, None)}


def test_a_target_that_is_not_timed_is_not_told_to_compute_in_float(case):
    report = qtool.explore(*case[:2], target="onert")

    assert ([each["name"] for each in report["candidates"]], report["recommended"]) == (
        ["uint8", "weight-only"],
        "uint8",
    )
    assert not report["candidates"][0]["dominated"]


@pytest.mark.parametrize("form", [{"mode": "int16"}, {"mode": "int8", "weights": "int4"}])
@pytest.mark.parametrize(
    ("side", "target", "skipped"), [(8, "litert", False), (128, "litert", True), (128, "tflite-micro", False)]
)
def test_a_form_is_left_out_only_where_it_is_slow_and_the_model_large(form, side, target, skipped):
    b = Builder()
    model = b.model(b.conv(b.input((1, side, side, 64)), 64))
    given = {"target": target, "calibration": b.samples(1)}

    assert takes_too_long(make_request(model, None, form | given)) == skipped
    assert not takes_too_long(make_request(model, None, given))


def test_without_data_it_says_that_accuracy_is_unknown(cli, case):
    outcome = cli("explore", case[0])

    assert outcome.code == 0
    assert "Recommended: dynamic" in outcome.out
    assert "Accuracy was not measured" in outcome.out
    assert "int16" not in outcome.out
    assert not any(each["dominated"] for each in qtool.explore(case[0])["candidates"])


def candidate(name, size, ratio, sqnr, grade="good"):
    latency = {"estimated_ratio": ratio, "slower": ratio > 1.3, "ratio": 1 / ratio}  # this machine has no say
    judged = {"sqnr_db": sqnr, "task": None, "poor": False, "verdict": {"grade": grade}}
    return {"name": name, "bytes": size, "latency": latency, "flags": [], **judged}


@pytest.mark.parametrize(
    ("other", "best"),
    [
        ((90, 0.4, 40), "other"),  # better in all
        ((95, 0.52, 40), "other"),  # the same, but for the noise of timing
        ((55, 0.5, 22), "default"),  # smaller, but it loses what a user may notice
        ((55, 0.5, 31), "other"),
        ((10, 3.0, 40), "default"),  # slower than float
        ((95, 0.49, 33), "default"),  # within the noise of timing
    ],
)
def test_another_form_is_recommended_only_where_it_is_clearly_better(other, best):
    candidates = [candidate("default", 100, 0.5, 35), candidate("other", *other)]

    assert recommend(candidates)[0]["name"] == best


@pytest.mark.parametrize(("size", "best"), [(103, "other"), (200, "default")])
def test_a_good_form_is_recommended_over_a_fair_one_that_costs_about_the_same(size, best):
    candidates = [candidate("default", 100, 0.5, 24, "fair"), candidate("other", size, 0.5, 42)]

    assert recommend(candidates)[0]["name"] == best


@pytest.mark.parametrize(("reached", "repeats"), [("dynamic", True), ("weight-only", False)])
def test_dynamic_range_is_not_made_again_where_the_default_came_to_it(reached, repeats):
    b = Builder()
    model = b.model(b.dense(b.input((1, 256)), 256))
    report = qtool.quantize(model, mode=reached).report

    assert repeats_default(make_request(model, None, {"mode": "dynamic"}), report) == repeats


def test_test_data_runs_on_the_runtime_of_the_target(case, tmp_path):
    pytest.importorskip("tflite_micro")
    model, calibration, test = case

    report = qtool.explore(model, calibration, test=test, target="tflite-micro", output=tmp_path / "forms")

    assert [each["name"] for each in report["candidates"]] == ["int8", "int16", "int4"]
    for each in report["candidates"]:
        assert each["sqnr_db"] == qtool.compare(model, each["path"], test, runtime="tflite-micro")["sqnr_db"]
