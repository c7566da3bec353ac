"""Values that the calibration data lacks, and that the application depends on."""

import numpy as np
import pytest

import qtool
from qtool.errors import FileError, GateError
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import trial


def with_gaps(fills=True):
    b = Builder()
    z = b.op("MUL", [b.op("SUB", [b.input((1, 8)), np.arange(8.0)]), np.linspace(0.5, 1, 8)])
    if fills:
        z = b.op("SELECT_V2", [b.op("NOT_EQUAL", [z, z], dtype="bool"), 0.0, z])
    whole = b.samples(96)[0] + np.arange(8, dtype=np.float32)
    return b.model(b.dense(b.dense(z, 32, "RELU"), 4)), whole, np.where(b.samples(96)[0] > 1, np.nan, whole)


@pytest.mark.parametrize("sees_gaps", [False, True])
@pytest.mark.parametrize("target", ["litert", "tflite-micro"])
def test_nan_still_marks_a_missing_value(tmp_path, target, sees_gaps):
    model, whole, gappy = with_gaps()
    result = trial(tmp_path, model, [gappy], calibration=gappy if sees_gaps else whole, target=target, effort="normal")
    assert result.sqnr > 28
    assert result.report["operators"]["int8"] >= 2


def test_an_empty_cell_is_a_missing_value_only_where_the_model_expects_one(tmp_path):
    model, _, gappy = with_gaps()
    rows = (",".join("" if np.isnan(value) else repr(float(value)) for value in row) for row in gappy)
    (table := tmp_path / "data.csv").write_text("\n".join(["a,b,c,d,e,f,g,h", *rows]))

    assert qtool.quantize(model, table).report["sqnr_db"] == qtool.quantize(model, gappy).report["sqnr_db"]
    with pytest.raises(FileError, match="missing"):
        qtool.quantize(with_gaps(fills=False)[0], table)
    with pytest.raises(GateError, match="looks for NaN"):
        qtool.quantize(model, gappy, target="npu")


def rare_event():
    """The logit is the first feature, less 9."""
    b = Builder()
    logit = b.dense(b.input((1, 4)), 1, weights=np.eye(1, 4), bias=[-9.0])
    quiet = b.samples(200)[0] * np.float32([2, 6, 6, 6])
    quiet[0, 0] = 7
    return b.model(b.op("LOGISTIC", [logit])), quiet.clip(max=[7, 99, 99, 99]).astype(np.float32)


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_a_class_that_calibration_never_saw_can_still_win(tmp_path, effort):
    model, quiet = rare_event()
    qtool.quantize(model, quiet, output=tmp_path / "result.tflite", effort=effort)
    assert litert.run(tmp_path / "result.tflite", [np.float32([[13, 0, 0, 0]])])[0] > 0.85


def test_losing_the_rare_class_is_poor_although_nearly_all_answers_agree():
    model, data = rare_event()
    data[:6, 0] = 13
    capped = qtool.quantize(model, data, set_range={"fully_connected0": (-6.5, 0)}, allow_broken=True).model

    report = qtool.compare(model, capped, data, task="classify", goal={"agreement": 95}, tensor_samples=0)

    assert report["task"]["figures"]["agreement"] == 97
    assert (report["ok"], report["verdict"]["grade"]) == (False, "poor")
    assert "Of the 6 answers other than class 0" in report["verdict"]["reason"]


def test_scores_that_round_to_zero_get_advice_that_ranks_them(tmp_path):
    def notes(**options):
        report = qtool.quantize(model, quiet, output=tmp_path / "result.tflite", **options).report
        return [each["message"] for each in report["diagnostics"] if each["code"] == "tied-scores"]

    model, quiet = rare_event()
    quiet[::10, 0] = 13
    assert "--keep-float LOGISTIC" in notes()[0]
    assert notes(keep_float=["LOGISTIC"]) == []
    scores = litert.run(tmp_path / "result.tflite", [quiet])[0].ravel()
    assert np.corrcoef(np.log(scores), quiet[:, 0])[0, 1] > 0.95


def test_the_summary_says_where_a_quantity_is_clipped(cli, tmp_path):
    b = Builder()
    qtool.save(b.model(b.dense(b.input((1, 4)), 1, weights=np.ones((1, 4)), bias=[0.0])), path := tmp_path / "m.tflite")
    np.save(data := tmp_path / "data.npy", b.samples()[0])
    command = ("quantize", path, "--calibration", data, "-o", output := tmp_path / "result.tflite")

    (limits,) = cli(*command, "--json").report["output_ranges"]

    assert litert.run(output, [np.full((1, 4), 99.0)])[0] == pytest.approx(limits["high"], rel=1e-3)
    assert f"Range      {limits['low']:g} to {limits['high']:g}" in cli(*command).out
    assert cli(*command, "--mode", "weight-only", "--json").report["output_ranges"] == []
