"""--runner, and proofs on a target's own runtime."""

import os
import shlex
import sys
import time

import numpy as np
import pytest

import qtool
from qtool.runtime import RunError
from qtool.runtime.isolated import IsolatedSession
from tests.support.operator_cases import build
from tests.support.paths import ROOT

EXAMPLE = [sys.executable, str(ROOT / "samples/runner.py")]
# Stands in for a device that runs a RESHAPE. It notes each call, and passes the bytes through `edit`.
COPYING = """
import sys
model, count, source, _, result = sys.argv[1:]
with open(__file__ + ".calls", "a") as calls:
    print(count, file=calls)
data = open(source, "rb").read()
open(result, "wb").write({edit})
"""


@pytest.fixture
def script(tmp_path):
    def write(text):
        (path := tmp_path / "my runner.py").write_text(text)
        return shlex.join([sys.executable, "-S", str(path)])

    return write


def quantize(case, **options):
    model, arrays = build(case)
    return qtool.quantize(model, arrays, **{"target": "tflite-micro", "effort": "fast"} | options)


@pytest.mark.parametrize("kind", ["SPLIT_V", "SUB", "UNIDIRECTIONAL_SEQUENCE_LSTM"])
def test_the_example_gives_what_litert_does(kind):
    model, arrays = build(kind)
    quantized, few = quantize(kind).model, [values[:2] for values in arrays]
    direct, through = (
        qtool.compare(model, quantized, few, tensor_samples=0, runner=runner) for runner in (None, shlex.join(EXAMPLE))
    )
    assert through["settings"]["runtime"] == "runner"
    assert through["sqnr_db"] == direct["sqnr_db"] > 25


def test_quantize_measures_on_the_runner_in_one_call(script, tmp_path):
    result = quantize("RESHAPE", runner=script(COPYING.format(edit="data")))
    assert (result.report["proved_on"], result.report["proof"]) == ("runner", "run")
    assert result.report["sqnr_db"] > 40
    assert (tmp_path / "my runner.py.calls").read_text().split() == [str(result.report["samples"]["judged"])]
    assert "runner" not in result.recipe


def test_a_device_that_computes_wrongly_stops_quantize_and_fails_check(script, tmp_path):
    runner = script(COPYING.format(edit="data[::-1]"))
    with pytest.raises(qtool.GateError, match=r"computed wrongly.* on the runner, against .* on LiteRT"):
        quantize("RESHAPE", runner=runner, output=tmp_path / "out.tflite")
    assert not (tmp_path / "out.tflite").exists()
    report = qtool.check(quantize("RESHAPE").model, "tflite-micro", runner=runner)
    assert ([finding["rule"] for finding in report["findings"]], report["ran_on"]) == (["mismatch"], "runner")


def test_a_goal_must_hold_on_the_device(script):
    runner = script(COPYING.format(edit="bytes(code & 0xFC for code in data)"))
    assert "on the runner, against" in quantize("RESHAPE", runner=runner).report["warnings"][0]
    with pytest.raises(qtool.GateError, match="--min-sqnr 45 is met on LiteRT, but the runner gives"):
        quantize("RESHAPE", runner=runner, min_sqnr=45)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("import sys; sys.exit('no board on the port')", "exited with code 1: no board on the port"),
        ("import os; os.kill(os.getpid(), 9)", "crashed|exited"),
        (COPYING.format(edit="data[1:]"), r"wrote \d+ bytes for 'reshape0', but"),
        ("", "wrote 0 bytes"),
    ],
)
def test_a_refusal_is_shown(script, text, message):
    with pytest.raises(RunError, match=message) as refusal:
        quantize("RESHAPE", runner=script(text))
    assert "Try the runner on a model that works" in refusal.value.remedy


def test_a_runner_has_a_time_limit(script, monkeypatch):
    model = quantize("RESHAPE").model
    monkeypatch.setenv("QTOOL_TIME_LIMIT", "0.3")
    [finding] = qtool.check(model, "tflite-micro", runner=script("import time; time.sleep(60)"))["findings"]
    assert (finding["severity"], "no answer in 0.3 seconds" in finding["message"]) == ("error", True)


@pytest.mark.parametrize("command", ["", "'unclosed", "no-such-program --flag", ["a", "list"]])
def test_a_command_that_cannot_run_is_a_usage_error(command):
    with pytest.raises(qtool.UsageError, match="runner"):
        quantize("RESHAPE", runner=command)


def test_a_recipe_cannot_name_a_runner():
    with pytest.raises(qtool.QtoolError, match="runner"):
        quantize("RESHAPE", recipe={"version": 1, "runner": shlex.join(EXAMPLE)})


@pytest.mark.parametrize("target", ["tflite-micro", "onert"])
def test_an_installed_runtime_proves_the_result(target):
    pytest.importorskip(target.replace("-", "_"))
    result = quantize("CONV_2D", target=target)
    assert (result.report["proved_on"], result.report["proof"]) == (target, "run")
    assert qtool.check(result.model, target)["ran_on"] == target


def test_a_missing_runtime_is_said_with_its_install_line(monkeypatch):
    monkeypatch.setitem(sys.modules, "tflite_micro", None)
    report = quantize("CONV_2D").report
    assert report["proved_on"] == "litert"
    assert any("not run on TFLite Micro" in text and "pip install tflite-micro" in text for text in report["warnings"])


class Unruly:
    """A runtime that aborts on a negative value, and hangs on a large one."""

    def __init__(self, model):
        print("chatter", flush=True)

    def run(self, sample, reset=True):
        if sample[0] < 0:
            os.write(2, b"assertion failed")
            os._exit(134)
        time.sleep(sample[0])
        return [sample[0]]


@pytest.mark.parametrize(
    ("value", "message"), [(-1, "when asked to run it: assertion failed"), (60, "no answer in 1 s")]
)
def test_a_runtime_that_aborts_or_hangs_leaves_qtool_standing(value, message):
    session = IsolatedSession(Unruly, build("ABS")[0], "Unruly")
    session._seconds = 1  # loading this module may take longer
    assert session.run([np.array(0)]) == [0]
    with pytest.raises(RunError, match=message):
        session.run([np.array(value)])
