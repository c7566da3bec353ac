import hashlib
import json
import shutil

import numpy as np
import pytest

import qtool
from tests.support import litert
from tests.support.builder import Builder
from tests.support.other_tool import digits_case, quantize_file, quantized_case
from tests.support.paths import SAMPLES
from tests.support.reports import untimed

LABELS = SAMPLES / "digits_labels.npy"
QUICK = ("--tensor-samples", 0, "--json")


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    return digits_case(tmp_path_factory.mktemp("digits"))


def test_output_figures_equal_those_measured_from_outside(cli, digits):
    (expected,), (actual,) = (litert.run(path, digits.arrays) for path in digits[:2])

    outcome = cli(*digits.arguments, "--labels", LABELS, *QUICK)

    report, (output,) = outcome.report, outcome.report["outputs"]
    assert outcome.code == 0
    assert report["sqnr_db"] == pytest.approx(litert.sqnr([expected], [actual]), abs=0.01)
    assert output["cosine"] == pytest.approx(
        (expected * actual).sum() / np.linalg.norm(expected) / np.linalg.norm(actual)
    )
    assert output["max_error"] == pytest.approx(np.abs(expected - actual).max())
    assert report["accuracy"]["top1"] == pytest.approx(100 * (actual.argmax(-1).ravel() == np.load(LABELS)).mean())
    assert report["models"]["quantized"]["sha256"] == hashlib.sha256(digits.quantized.read_bytes()).hexdigest()


def test_the_reference_runtime_is_really_used(cli, digits):
    expected, actual = (
        litert.run(digits.original, digits.arrays),
        litert.run(digits.quantized, digits.arrays, "reference"),
    )

    report = cli(*digits.arguments, "--runtime", "litert-reference", *QUICK).report

    assert report["sqnr_db"] == pytest.approx(litert.sqnr(expected, actual), abs=0.01)
    assert report["outputs"] != cli(*digits.arguments, *QUICK).report["outputs"]


def test_tflite_micro_is_really_used(cli, digits):
    runtime = pytest.importorskip("tflite_micro").runtime
    interpreter, actual = runtime.Interpreter.from_file(str(digits.quantized), arena_size=1 << 20), []
    for image in digits.arrays[0]:
        interpreter.set_input(image[None], 0)
        interpreter.invoke()
        actual.append(interpreter.get_output(0))

    report = cli(*digits.arguments, "--runtime", "tflite-micro", "--tensor-samples", 4, "--json").report

    expected = litert.run(digits.original, digits.arrays)
    assert report["sqnr_db"] == pytest.approx(litert.sqnr(expected, [actual]), abs=0.01)
    assert report["traces"][0]["kernels"] == "reference"


def test_the_text_fits_80_columns_and_ends_with_the_blame(cli, digits, monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.chdir(digits.data.parent)
    arguments = ("compare", "float.tflite", "quantized.tflite", "--data", "data.npz", "--tensor-samples", 8)

    summary, blame = cli(*arguments, "--labels", LABELS, "--min-sqnr", 99).out.split("Most to blame")

    assert max(map(len, summary.splitlines())) <= 80
    assert "FAIL min-sqnr" in summary
    for suspect in cli(*arguments, "--json").report["blame"]:
        assert suspect["short_name"] in blame
    assert "Try: qtool quantize --" in blame.splitlines()[-1]


def test_each_gate_passes_at_its_limit_and_fails_beyond_it(cli, digits):
    arguments = (*digits.arguments, "--labels", LABELS, "--samples", 100, *QUICK)
    report = cli(*arguments).report
    limits = {
        "--min-sqnr": (report["sqnr_db"], 0.01),
        "--max-top1-drop": (report["accuracy"]["drop"], -0.01),
        "--max-bytes": (digits.quantized.stat().st_size, -1),
    }

    for flag, (limit, stricter) in limits.items():
        assert cli(*arguments, flag, limit).code == 0
        failed = cli(*arguments, flag, limit + stricter)
        assert (failed.code, failed.report["ok"], failed.report["gates"][0]["name"]) == (1, False, flag[2:])


def failed_gates(outcome):
    return [gate["name"] for gate in outcome.report["gates"] if not gate["ok"]]


def test_a_baseline_passes_the_same_model_and_fails_a_worse_or_larger_one(cli, digits, tmp_path):
    baseline = tmp_path / "baseline.json"
    flags = ("--labels", LABELS, *QUICK)
    baseline.write_text(cli(*digits.arguments, *flags).out, "utf-16")  # as PowerShell's > writes it
    worse = quantize_file(digits.original, [digits.arrays[0][:8] * 300], tmp_path / "worse.tflite")

    def against_baseline(model, *more):
        return cli(*digits._replace(quantized=model).arguments, "--baseline", baseline, *flags, *more)

    assert against_baseline(digits.quantized).code == 0
    assert failed_gates(against_baseline(worse)) == [
        "baseline-sqnr",
        "baseline-top1",
        "baseline-task-agreement",
        "baseline-task-top5",
    ]
    assert failed_gates(against_baseline(digits.original)) == ["baseline-bytes"]
    assert "measured with other data" in against_baseline(digits.quantized, "--samples", 50).err


def test_a_baseline_sees_a_good_output_decay_behind_the_worst(tmp_path):
    b = Builder()
    x, y = b.input((1, 16)), b.input((1, 16))
    model, (first, second) = b.model(b.dense(x, 8), b.dense(y, 8)), b.samples(32)
    before = qtool.compare(*quantized_case(tmp_path, model, [first, second], [first * 20, second]))

    after = qtool.compare(*quantized_case(tmp_path, model, [first, second], [first * 20, second * 3]), baseline=before)

    assert after["sqnr_db"] == before["sqnr_db"]
    assert not after["ok"]


@pytest.mark.parametrize("text", ["", "{", "[]", '{"schema": "quantize"}', '{"sqnr_db": NaN}', None])
def test_a_bad_baseline_is_named(cli, digits, tmp_path, text):
    if text is not None:
        (tmp_path / "old.json").write_text(text)

    outcome = cli(*digits.arguments, "--baseline", tmp_path / "old.json", "--json")

    assert outcome.code == 3
    assert "old.json" in outcome.report["error"]["message"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--max-top1-drop", 1), "needs --labels"),
        (("--min-sqnr", "nan"), "finite"),
        (("--html", "same", "--junit", "same"), "same path"),
    ],
)
def test_wrong_flags_are_explained(cli, digits, flags, words):
    outcome = cli(*digits.arguments, *flags)

    assert (outcome.code, words in outcome.err) == (2, True)


def test_swapped_models_are_explained(cli, digits):
    outcome = cli("compare", digits.quantized, digits.original, "--data", digits.data)

    assert (outcome.code, "float model first" in outcome.err) == (2, True)


def test_an_unrelated_model_is_refused(cli, digits, tmp_path):
    b = Builder()
    other = quantized_case(tmp_path, b.model(b.dense(b.input((1, 8, 8, 1)), 3)), b.samples(4))

    outcome = cli(*digits._replace(quantized=other.quantized).arguments)

    assert (outcome.code, "[1, 8, 8, 3]" in outcome.err) == (3, True)


def test_labels_of_another_model_are_refused_or_doubted(cli, digits, tmp_path):
    np.save(tmp_path / "from_one.npy", np.load(LABELS) + 1)
    np.save(tmp_path / "shuffled.npy", np.roll(np.load(LABELS), 1))

    refused, doubted = (
        cli(*digits.arguments, "--labels", tmp_path / f"{n}.npy", *QUICK) for n in ("from_one", "shuffled")
    )

    assert (refused.code, "has 10 classes" in refused.err) == (3, True)
    assert "Even the float model" in doubted.err


def test_a_report_never_replaces_an_input_and_a_bad_path_is_reported_first(cli, digits, tmp_path):
    data = shutil.copy(digits.data, tmp_path)

    over_input = cli(*digits._replace(data=data).arguments, "--html", data)
    nowhere = cli(*digits.arguments, "--junit", tmp_path / "missing" / "out.xml")

    assert (over_input.code, nowhere.code) == (3, 3)
    assert "Running" not in nowhere.err
    assert (tmp_path / "data.npz").read_bytes() == digits.data.read_bytes()


def test_the_python_api_takes_models_and_arrays_and_gives_the_same_report(cli, digits):
    printed = cli(*digits.arguments, "--samples", 20, "--json").report

    returned = qtool.compare(qtool.load(digits.original), digits.quantized, digits.arrays[0], samples=20)

    assert json.loads(json.dumps(returned)) == returned
    assert untimed(returned) == untimed(printed)
