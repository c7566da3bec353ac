"""Usage errors, the shared flags, and what each command imports."""

import subprocess
import sys

import click
import pytest
from click.testing import CliRunner

from qtool.cli.main import COMMANDS
from qtool.cli.options import data_options
from qtool.data import DataOptions
from tests.support.paths import ROOT, SAMPLES

MODEL, DATA = SAMPLES / "digits.tflite", SAMPLES / "digits_calibration.npy"
COMPUTING = {"click", "numpy"}
RUNNING = {*COMPUTING, "ai_edge_litert", "flatbuffers"}
LIBRARIES = {*RUNNING, "circle_schema", "h5py", "jsonschema", "onert", "PIL", "rich", "tflite", "tflite_micro"}


def test_no_arguments_shows_help(cli):
    outcome = cli()
    assert outcome.code == 2
    assert all(name in outcome.err for name in COMMANDS)


def test_a_usage_error_has_a_hint_and_json(cli):
    outcome = cli("convert", "--json", "--wrong")
    assert (outcome.code, outcome.report["error"]["kind"]) == (2, "usage")
    assert "Try 'qtool convert --help' for help." in outcome.err


def test_a_mistyped_command_gets_a_suggestion(cli):
    assert "Did you mean 'quantize'?" in cli("quantise").err


@pytest.mark.parametrize(
    ("stray", "remedy"),
    [("out.tflite", "-o"), ("photos", "--calibration"), ("--mean 123.7 116.3 103.5", "commas")],
)
def test_a_stray_argument_gets_the_remedy_that_fits(cli, stray, remedy):
    outcome = cli("quantize", MODEL, *stray.split())
    assert outcome.code == 2
    assert remedy in outcome.err.partition("too many")[2]


@pytest.mark.parametrize(
    "line", ["calibrate {model} {folder} -o {sample}", "quantize {model} --calibration {folder} -o {sample}"]
)
def test_a_sample_in_a_folder_is_never_written_over(cli, tmp_path, line):
    (sample := tmp_path / "class" / "0.npy").parent.mkdir()
    sample.write_bytes(DATA.read_bytes())
    outcome = cli(*(word.format(model=MODEL, folder=tmp_path, sample=sample) for word in line.split()))
    assert (outcome.code, sample.read_bytes()) == (3, DATA.read_bytes())
    assert "never writes over" in outcome.err


def test_calibrate_never_writes_over_the_data_of_a_signature(cli, tmp_path):
    (data := tmp_path / "data.npy").write_bytes(DATA.read_bytes())
    outcome = cli("calibrate", MODEL, f"serving_default={data}", "-o", data)
    assert (outcome.code, data.read_bytes()) == (3, DATA.read_bytes())
    assert "never writes over" in outcome.err


def test_messages_cannot_drive_the_terminal(cli):
    assert r"Error: \x1b]0;title\x07" in cli("inspect", "\x1b]0;title\x07").err


def parsed(line):
    found = []
    command = click.command()(data_options(lambda data_options: found.append(data_options)))
    result = CliRunner().invoke(command, line)
    return found[0] if found else result.output


def test_data_flags():
    assert parsed("") == DataOptions()
    line = "--samples 5 --input-shape a:0=1,2 --input-shape b=3x4 --mean 1,2,3 --std 2 --resize CROP --bgr --state y=x"
    shapes = {"a:0": (1, 2), "b": (3, 4)}
    assert parsed(f"{line} --sequence") == DataOptions(5, shapes, (1, 2, 3), (2,), "crop", True, (("y", "x"),), True)


def test_no_state_is_dropped_without_a_word(cli):
    outcome = cli("quantize", MODEL, "--data", DATA, "--state", "y=a", "--state", "y=b")
    assert outcome.code == 2
    assert "one output to two inputs" in outcome.err


@pytest.mark.parametrize("line", ["--samples 0", "--input-shape 1,2", "--input-shape a=b", "--mean a", "--state y"])
def test_malformed_data_flags(line):
    assert f"Invalid value for '{line.split()[0]}'" in parsed(line)


@pytest.mark.parametrize(
    ("arguments", "allowed"),
    [
        (["--help"], {"click"}),
        (["inspect", MODEL], RUNNING),
        (["inspect", "tensor", DATA], COMPUTING),
        (["quantize", MODEL, "-o", "q.tflite"], RUNNING),
        (["quantize", MODEL, "--calibration", DATA, "--effort", "fast", "-o", "q.tflite"], RUNNING),
        (["calibrate", MODEL, DATA, "-o", "ranges.json"], RUNNING),
        (["convert", MODEL, "-o", "m.tflite"], RUNNING),
        (["check", MODEL], {*RUNNING, "tflite", "rich"}),
        (["compare", MODEL, MODEL, "--data", DATA, "--samples", "2"], {*RUNNING, "rich"}),
        (["run-op", "multiplier", "0.5"], {*COMPUTING, "rich"}),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_each_command_imports_only_what_it_uses(tmp_path, arguments, allowed):
    script = f"""
import sys
sys.path.insert(0, {str(ROOT)!r})
from qtool.cli.main import run
assert run(sys.argv[1:]) == 0
print(*(name.partition(".")[0] for name in sys.modules))
"""
    out = subprocess.check_output([sys.executable, "-c", script, *arguments], cwd=tmp_path, text=True)
    assert set(out.splitlines()[-1].split()) & LIBRARIES <= allowed


def test_supervising_a_command_needs_no_heavy_library():
    script = "import sys, qtool.cli.child; print(*(name.partition('.')[0] for name in sys.modules))"
    out = subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, text=True)
    assert set(out.split()) & LIBRARIES == {"click"}
