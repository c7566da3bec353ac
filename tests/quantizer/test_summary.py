"""The summary's intervals, and --max-bytes."""

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder
from tests.support.paths import SAMPLES
from tests.support.quantizing import trial


def test_the_interval_holds_the_figure_on_other_data(tmp_path):
    hits, widths = [], []
    for seed in range(10):
        b = Builder(seed)
        model = b.model(
            b.op("SOFTMAX", [b.op("MUL", [b.dense(b.dense(b.input((1, 16)), 16, "RELU"), 5), 6.0])], beta=1.0)
        )
        result = trial(tmp_path, model, b.samples(400), calibration=b.samples(120), effort="normal")
        low, high = result.report["sqnr_interval"]
        hits.append(low <= result.sqnr <= high)
        widths.append(high - low)
    assert sum(hits) >= 9
    assert np.median(widths) < 12  # 20 held-back samples of a classifier give about 10 dB


def test_the_summary_leads_with_the_verdict_and_the_task(cli, tmp_path):
    data = ["--calibration", SAMPLES / "digits_test.npy", "--labels", SAMPLES / "digits_labels.npy"]
    command = ["quantize", SAMPLES / "digits.tflite", *data, "--effort", "fast", "-o", tmp_path / "q.tflite"]
    _, verdict, task, *_ = cli(*command).out.splitlines()
    assert verdict.startswith("  Verdict    good: the estimated loss")
    assert task.startswith("  Task       classify: agreement")
    task = cli(*command, "--json").report["task"]
    assert task["interval"][0] < 80 < task["figures"]["agreement"] <= task["interval"][1]  # 8 samples say little
    assert "top1" in task["figures"]


@pytest.fixture
def half_wrong(tmp_path):
    """The command for the sample, with every other label wrong."""
    labels = np.load(SAMPLES / "digits_labels.npy")
    np.save(tmp_path / "labels.npy", (labels + np.arange(len(labels)) % 2) % 10)
    data = ["--calibration", SAMPLES / "digits_test.npy", "--labels", tmp_path / "labels.npy"]
    return ["quantize", SAMPLES / "digits.tflite", *data, "-o", tmp_path / "q.tflite"]


def test_with_labels_the_summary_gives_the_top1_of_the_float_model(cli, half_wrong):
    exact = cli(*half_wrong, "--json").report["task"]["float_figures"]["top1"]
    assert exact < 90
    assert f"against the labels; float has top1 {exact:.4g}\n" in cli(*half_wrong).out


def test_a_goal_that_the_float_model_misses_is_not_searched_for(cli, half_wrong):
    outcome = cli(*half_wrong, "--goal", "top1=98")
    assert (outcome.code, "the float model itself has" in outcome.err) == (1, True)


@pytest.mark.parametrize("goal", ["top1=0.95", "agreement=1"])
def test_a_fraction_is_no_goal_for_a_figure_in_percent(cli, half_wrong, goal):
    outcome = cli(*half_wrong, "--goal", goal)
    assert (outcome.code, "is in percent" in outcome.err) == (2, True)


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_an_output_that_no_sample_fires_is_not_passed_off_as_exact(effort):
    b = Builder()
    x = b.input((1, 16))
    model = b.model(b.dense(x, 4), b.dense(x, 4, "RELU", bias=np.full(4, -10.0), name="alarm"))

    def warnings(report):
        return [warning for warning in report["warnings"] if "alarm is zero on every sample" in warning]

    quiet, loud = b.samples(), [20 * values for values in b.samples()]
    result = qtool.quantize(model, quiet, effort=effort)
    assert warnings(result.report)
    assert warnings(qtool.compare(model, result.model, quiet))
    assert not warnings(qtool.quantize(model, loud, effort=effort).report)
    on_loud = qtool.compare(model, result.model, loud)
    assert not warnings(on_loud)
    assert on_loud["outputs"][1]["sqnr_db"] < 3


@pytest.fixture
def unequal_layers():
    """Two layers of one size, of which the second hardly reaches the output."""
    b = Builder()
    x = b.input((1, 128))
    loud, faint = (
        b.dense(x, 64, name="loud"),
        b.dense(x, 64, weights=b.weights(64, 128) / 100, bias=np.zeros(64), name="faint"),
    )
    return b.model(b.op("ADD", [loud, faint])), b.samples(64)


@pytest.mark.parametrize("options", [{"mode": "int8"}, {"mode": "dynamic"}, {"mode": "dynamic", "effort": "normal"}])
def test_max_bytes_narrows_the_layer_that_matters_least(tmp_path, unequal_layers, options):
    whole = trial(tmp_path, *unequal_layers, **options)
    limit = whole.report["output"]["bytes"] - 2500
    small = trial(tmp_path, *unequal_layers, max_bytes=limit, **options)
    assert small.report["output"]["bytes"] <= limit
    assert [op.operand(1).dtype for op in small.model.operators() if op.kind == "FULLY_CONNECTED"] == ["int8", "int4"]
    assert (len(whole.report["int4_operators"]), len(small.report["int4_operators"])) == (0, 1)
    assert small.sqnr > whole.sqnr - 2


def test_max_bytes_changes_nothing_that_fits_and_needs_no_data(tmp_path, unequal_layers):
    model, _ = unequal_layers
    size = qtool.quantize(model).report["output"]["bytes"]
    assert qtool.quantize(model, max_bytes=size).report["output"]["bytes"] == size
    assert qtool.quantize(model, max_bytes=size - 1).report["output"]["bytes"] < size


def test_a_size_out_of_reach_writes_nothing(tmp_path, unequal_layers):
    with pytest.raises(qtool.GateError, match=r"--max-bytes 5000 is out of reach.* has [\d,]+ bytes"):
        qtool.quantize(*unequal_layers, max_bytes=5000, output=tmp_path / "q.tflite")
    assert list(tmp_path.iterdir()) == []
