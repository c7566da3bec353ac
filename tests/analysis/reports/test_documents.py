import html
import json
import os
import re
import shutil
import subprocess
from xml.etree import ElementTree

import pytest
from markdown_it import MarkdownIt

from tests.support.builder import Builder
from tests.support.other_tool import quantized_case

HOSTILE = (
    "</td></script><script>window.ran=1</script><img src=x onerror=window.ran=1>"
    "'\"&amp;]]>[red]`|*_a_*[b](c)\\ü\x1b[2J\n"
)
SHOWN = HOSTILE.replace("\x1b", "\\x1b").replace("\n", "\\n")

PROBE = """<script>
const column = (index) => [...document.querySelector("#tensors").tBodies[0].rows].map((row) => row.cells[index]);
const sorted = () => {
  document.querySelectorAll("#tensors th button")[5].click();
  return column(5).map((cell) => Number(cell.dataset.value));
};
addEventListener("load", () => {
  document.title = JSON.stringify({
    names: column(0).map((cell) => cell.textContent),
    blamed: [...document.querySelectorAll("h3 code")].map((name) => name.textContent),
    up: sorted(),
    down: sorted(),
    ran: "ran" in window,
    foreign: document.querySelectorAll("[src], [href], img").length,
    charts: [...document.querySelectorAll("svg")].map((chart) => chart.getBBox().width),
    overflow: document.documentElement.scrollWidth > innerWidth,
  });
});
</script>"""


@pytest.fixture(autouse=True)
def names_are_kept_whole(monkeypatch):
    """So that one name can hold all that each format has to escape."""
    monkeypatch.setattr("qtool.model.names._LONGEST", 200)


@pytest.fixture
def arguments(tmp_path):
    """A comparison that fails a gate, with a hostile name on the output, which is also the tensor to blame."""
    b = Builder()
    y = b.op("SOFTMAX", [b.dense(b.dense(b.input((1, 16)), 16), 600)], beta=1.0, name=HOSTILE)
    return (*quantized_case(tmp_path, b.model(y), b.samples(8)).arguments, "--min-sqnr", 30, "--max-bytes", 10**6)


def in_chromium(page):
    chromium = shutil.which("chromium") or pytest.skip("needs chromium on PATH")
    quiet = "--disable-quic --no-first-run --disable-background-networking --disable-component-update --disable-sync"
    command = [chromium, "--headless", "--disable-gpu", *quiet.split(), f"--user-data-dir={page.parent / 'profile'}"]
    if hasattr(os, "geteuid") and os.geteuid() == 0:
        command.append("--no-sandbox")  # it refuses to start as root otherwise
    command += ["--dump-dom", page.as_uri()]
    return subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout


def test_the_page_draws_and_sorts_in_a_browser_and_names_stay_text(cli, arguments, tmp_path):
    page = tmp_path / "report.html"
    outcome = cli(*arguments, "--html", page, "--json")
    page.write_text(page.read_text("utf-8") + PROBE, "utf-8")

    seen = json.loads(html.unescape(re.search("<title>(.*?)</title>", in_chromium(page))[1]))

    effects = sorted(tensor["effect_db"] for tensor in outcome.report["tensors"])
    assert outcome.code == 1
    assert seen["names"][-1] == seen["blamed"][0] == SHOWN
    assert (seen["ran"], seen["foreign"], seen["overflow"]) == (False, 0, False)
    assert (seen["up"], seen["down"]) == (effects, effects[::-1])
    assert len(seen["charts"]) == 1 + 2 * len(seen["blamed"])
    assert min(seen["charts"]) > 300


def test_markdown_keeps_names_as_text_and_tables_whole(cli, arguments, tmp_path):
    cli(*arguments, "--markdown", tmp_path / "report.md")

    rendered = MarkdownIt("commonmark").enable("table").render((tmp_path / "report.md").read_text("utf-8"))

    root = ElementTree.fromstring(f"<root>{rendered}</root>")
    assert not {element.tag for element in root.iter()} & {"script", "img", "a", "em"}
    assert [code.text for code in root.iter("code")].count(SHOWN) == 3
    assert [cell.text for cell in root.findall(".//details//tr")[-1]][1] == "SOFTMAX"
    assert "1 of 2 gates failed" in root[0].text


def test_junit_has_a_case_for_each_gate(cli, arguments, tmp_path):
    cli(*arguments, "--junit", tmp_path / "report.xml")

    suite = ElementTree.parse(tmp_path / "report.xml").find("testsuite")

    failures = {case.get("name"): case.find("failure") for case in suite.iter("testcase")}
    assert (suite.get("tests"), suite.get("failures"), failures["max-bytes"]) == ("2", "1", None)
    assert SHOWN in failures["min-sqnr"].get("message")
    assert failures["min-sqnr"].text.startswith(SHOWN)


def test_junit_blames_no_tensor_for_a_size(cli, arguments, tmp_path):
    cli(*arguments, "--max-bytes", 100, "--junit", tmp_path / "report.xml")

    failure = ElementTree.parse(tmp_path / "report.xml").find(".//testcase[@name='max-bytes']/failure")

    assert (failure.get("message").endswith("the maximum is 100."), failure.text) == (True, None)


def test_the_terminal_gets_names_whole_and_no_control_character(cli, arguments):
    outcome = cli(*arguments)

    assert f"1. {SHOWN}\n" in outcome.out
    assert "\x1b" not in outcome.out
