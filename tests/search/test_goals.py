import re

import numpy as np
import pytest

import qtool
from tests.accuracy.trials import wide_operators

WEAK_SPOT = {"loud", "difference"}


@pytest.fixture
def case(b, trial):
    """Six layers, of which one adds a large common signal to every channel and the next takes it out again."""
    x = b.input((1, 16))
    for _ in range(2):
        x = b.dense(x, 16, weights=np.linalg.qr(b.weights(16, 16))[0])
    loud = b.dense(x, 16, weights=np.eye(16) + 20 * b.weights(1, 16), name="loud")
    x = b.dense(loud, 16, weights=np.eye(16) - 1 / 16, name="difference")
    for _ in range(2):
        x = b.dense(x, 16, weights=np.linalg.qr(b.weights(16, 16))[0])
    return trial(x)


def test_only_the_weak_spot_is_widened(case):
    plain = case.quantize(prefer="integer")
    assert plain.sqnr < 20
    assert not plain.wide
    verdict = case.quantize(min_sqnr=25)
    assert verdict.sqnr > 25
    assert set(wide_operators(verdict.path)) == WEAK_SPOT
    assert all("--min-sqnr 25" in op["reason"] for op in verdict.report["wide_operators"])


def test_a_goal_widens_where_integers_are_preferred_too(case):
    verdict = case.quantize(min_sqnr=25, prefer="integer")
    assert verdict.sqnr > 25
    assert set(wide_operators(verdict.path)) == WEAK_SPOT


def test_weights_become_float_only_where_small_ones_cannot_reach_the_goal(case):
    best_with_small_weights = case.quantize(mode="weight-only").sqnr
    modest = case.quantize(min_sqnr=best_with_small_weights - 3)
    assert "float32" not in modest.report["operators"]
    assert modest.sqnr > best_with_small_weights - 4
    demanding = case.quantize(min_sqnr=best_with_small_weights + 5)
    assert {"float32"} < set(demanding.report["operators"])
    assert demanding.report["sqnr_db"] >= best_with_small_weights + 5
    assert demanding.sqnr > best_with_small_weights + 2  # an int8 layer that is left may clip fresh samples


def test_figure_that_int8_reaches_widens_nothing(case):
    assert not case.quantize(min_sqnr=3).wide


def test_saved_recipe_repeats_the_choice_without_a_search(case, cli, tmp_path):
    recipe = tmp_path / "recipe.json"
    assert cli(*case.command("--min-sqnr", 25, "--save-recipe", recipe)).code == 0
    case.output.unlink()
    verdict = case.judge(cli(*case.command("--recipe", recipe, "--json")).report)
    assert verdict.report["settings"]["min_sqnr"] is None
    assert verdict.sqnr > 25
    assert set(wide_operators(verdict.path)) == WEAK_SPOT


def test_microcontroller_gets_int16_before_float(case):
    verdict = case.quantize(min_sqnr=20, target="tflite-micro")
    assert verdict.sqnr > 20
    assert {op["precision"] for op in verdict.report["wide_operators"]} == {"int16"}


def test_a_goal_is_not_met_by_leaving_every_layer_float(b):
    model = b.model(b.dense(b.dense(b.op("MUL", [b.input((1, 16)), b.input((1, 16))]), 16), 4))
    with pytest.raises(qtool.GateError, match="out of reach"):
        qtool.quantize(model, b.samples(), min_sqnr=60, target="tflite-micro", mode="int16")


def test_a_goal_that_the_samples_are_too_few_for_says_what_to_expect(b):
    model, data = b.model(b.op("SOFTMAX", [b.dense(b.input((1, 16)), 8)], beta=1.0)), b.samples(40)
    modest, fine = (qtool.quantize(model, data, goal={"agreement": goal}).report for goal in (90, 99.99))
    assert not modest["warnings"]
    assert f"expect about {100 * (1 - fine['task']['loss']):.4g}" in fine["warnings"][0]


def test_figure_out_of_reach_exits_1_with_the_best_and_writes_nothing(case, cli, tmp_path):
    before = set(tmp_path.iterdir())
    outcome = cli(*case.command("--min-sqnr", 90, "--save-recipe", tmp_path / "recipe.json"))
    assert outcome.code == 1
    assert set(tmp_path.iterdir()) == before
    best = float(re.search(r"best found is (\S+) dB", outcome.err)[1])
    assert 25 < best < 90
    assert cli(*case.command("--min-sqnr", best - 1)).code == 0


def test_strict_fails_rather_than_widen(case, cli):
    outcome = cli(*case.command("--min-sqnr", 25, "--strict"))
    assert outcome.code == 1
    assert "--strict" in outcome.err
    assert not case.output.exists()


def test_a_size_counts_the_appended_labels(b, tmp_path):
    model, path = b.model(b.dense(b.dense(b.input((1, 128)), 128), 128)), tmp_path / "out.tflite"
    model.attachments["labels.txt"] = b"a label\n" * 1000
    limit = qtool.quantize(model, output=path).report["output"]["bytes"] - 4000
    qtool.quantize(model, max_bytes=limit, output=path)
    assert path.stat().st_size <= limit


def test_the_size_that_is_named_as_the_least_is_that_of_the_smallest_form(b):
    model, data = b.model(b.dense(b.dense(b.input((1, 64)), 128, "RELU"), 64)), b.samples()
    with pytest.raises(qtool.GateError, match="out of reach") as error:
        qtool.quantize(model, data, max_bytes=1000)
    least = int(re.search(r"has ([\d,]+) bytes", str(error.value))[1].replace(",", ""))

    size = qtool.quantize(model, data, max_bytes=least).report["output"]["bytes"]

    assert 0.95 * least < size <= least
    assert qtool.quantize(model, data, max_bytes=size).report["output"]["bytes"] == size
