"""Runs what docs/ci.md and docs/compare.md show."""

import json
import os
import re
import shutil
import subprocess
import sysconfig

import pytest

from tests.support.paths import ROOT, SAMPLES


def blocks(page, language):
    return re.findall(f"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text("utf-8"), re.DOTALL)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    sh = shutil.which("sh") or pytest.skip("needs a POSIX shell")
    shutil.copytree(SAMPLES, tmp_path / "samples")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    return lambda script: subprocess.run([sh, "-ec", script], capture_output=True, text=True)


def test_the_ci_script_passes_a_good_model_and_stops_a_regression(shell, tmp_path):
    (script,) = blocks("ci.md", "sh")

    first = shell(script)
    shutil.move("reports/compare.json", "baseline.json")
    shutil.rmtree("reports")
    worse = shell(script.replace("qtool quantize", "qtool quantize --weights int4"))

    assert (first.returncode, worse.returncode) == (0, 1), first.stderr + worse.stderr
    gates = json.loads((tmp_path / "reports/compare.json").read_text())["gates"]
    assert "baseline-sqnr" in [gate["name"] for gate in gates if not gate["ok"]]
    assert {path.suffix for path in tmp_path.glob("reports/compare.*")} == {".html", ".json", ".md", ".xml"}


def test_the_examples_of_the_reference_run(shell, capsys):
    outcome = shell("".join(blocks("compare.md", "sh")))
    exec(*blocks("compare.md", "python"), {})

    assert outcome.returncode == 0, outcome.stderr
    assert "litert-reference agrees" in outcome.stdout
    assert capsys.readouterr().out.startswith("True")
