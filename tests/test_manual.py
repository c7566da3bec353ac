"""Runs what the manual shows, each page in a folder of its own, and follows its links."""

import doctest
import json
import os
import re
import shutil
import subprocess
import sysconfig
from pathlib import Path

import numpy as np
import pytest
from PIL import Image

from qtool.cli.main import COMMANDS, cli
from tests.support.paths import ROOT, SAMPLES

PAGES = [path.relative_to(ROOT).as_posix() for glob in ("*.md", "docs/*.md") for path in sorted(ROOT.glob(glob))]


def text_of(page):
    return (ROOT / page).read_text("utf-8")


def blocks(page, language):
    return re.findall(f"(?ms)^```{language}\n(.*?)^```", text_of(page))


def pages_with(language):
    return [page for page in PAGES if blocks(page, language)]


@pytest.fixture
def workplace(tmp_path, monkeypatch):
    """The samples, and the `model.tflite`, arrays and folders of photos that stand for a user's own."""
    monkeypatch.chdir(tmp_path)
    shutil.copytree(SAMPLES, "samples")
    for name, source in (("model.tflite", ".tflite"), ("data.npy", "_calibration.npy"), ("test.npy", "_test.npy")):
        shutil.copy(f"samples/digits{source}", name)
    for folder, source in (("photos", "calibration"), ("other_photos", "test")):
        Path(folder).mkdir()
        for index, image in enumerate(np.load(f"samples/digits_{source}.npy")[:16]):
            Image.fromarray((image[..., 0] * 255).astype(np.uint8)).save(f"{folder}/{index}.png")


@pytest.fixture
def shell(workplace, monkeypatch):
    sh = shutil.which("sh") or pytest.skip("needs a POSIX shell")
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
    return lambda script: subprocess.run([sh, "-ec", script], capture_output=True, text=True)


@pytest.mark.parametrize("page", pages_with("sh"))
def test_the_commands_succeed_and_write_what_they_say(shell, page):
    script = "".join(blocks(page, "sh"))
    outcome = shell(script)

    assert outcome.returncode == 0, outcome.stdout + outcome.stderr
    assert [name for name in re.findall(r"(?:# writes| -o) (\S+)", script) if not Path(name).is_file()] == []


@pytest.mark.parametrize("page", pages_with("python"))
def test_the_python_runs(workplace, page):
    exec(compile("".join(blocks(page, "python")), page, "exec"), {})


@pytest.mark.parametrize("page", pages_with("pycon"))
def test_the_python_prints_what_the_page_shows(page):
    failed, attempted = doctest.testfile(str(ROOT / page), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 0) == (0, True)


@pytest.mark.parametrize("page", pages_with("console"))
def test_the_commands_print_what_the_page_shows(shell, page):
    for line, shown in re.findall(r"(?ms)^\$ (.*?)\n(.*?)(?=^\$|\Z)", "".join(blocks(page, "console"))):
        assert shell(line).stdout == shown


def test_the_ci_script_passes_a_good_model_and_stops_a_regression(shell):
    (script,) = blocks("docs/ci.md", "sh")

    first = shell(script)
    shutil.move("reports/compare.json", "baseline.json")
    shutil.rmtree("reports")
    worse = shell(script.replace("qtool quantize", "qtool quantize --weights int4"))

    assert (first.returncode, worse.returncode) == (0, 1), first.stderr + worse.stderr
    gates = json.loads(Path("reports/compare.json").read_text())["gates"]
    assert "baseline-sqnr" in [gate["name"] for gate in gates if not gate["ok"]]
    assert {path.suffix for path in Path().glob("reports/compare.*")} == {".html", ".json", ".md", ".xml"}


def test_the_workflow_is_valid():
    actionlint = shutil.which("actionlint") or pytest.skip("needs actionlint")
    (workflow,) = blocks("docs/ci.md", "yaml")
    outcome = subprocess.run([actionlint, "-"], input=workflow, capture_output=True, text=True)
    assert outcome.returncode == 0, outcome.stdout + outcome.stderr


@pytest.mark.parametrize("command", COMMANDS)
def test_the_manual_names_every_flag(command):
    flags = {flag for option in cli.get_command(None, command).params for flag in option.opts if flag.startswith("--")}
    assert flags <= set(re.findall(r"--[\w-]+", "".join(map(text_of, PAGES))))
    assert f"qtool {command}" in text_of("docs/commands.md")


@pytest.mark.parametrize("page", PAGES)
def test_every_link_leads_somewhere(page):
    def exists(link):
        name, _, anchor = link.partition("#")
        path = (ROOT / page).parent / (name or Path(page).name)
        return path.exists() and (not anchor or anchor in anchors_in(path))

    assert [link for link in re.findall(r"\]\((?!https?:)(\S+?)\)", text_of(page)) if not exists(link)] == []


def anchors_in(path):
    headings = re.findall(r"(?m)^#+ (.*)", path.read_text("utf-8"))
    return {re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings}


def test_the_readme_lists_every_page():
    assert [page for page in PAGES if f"]({page})" not in text_of("README.md")] == ["README.md"]
