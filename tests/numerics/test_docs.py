import doctest
import re

import pytest

from tests.support.paths import ROOT

PAGE = ROOT / "docs" / "arithmetic.md"


def test_the_worked_example():
    failed, attempted = doctest.testfile(str(PAGE), module_relative=False, encoding="utf-8")
    assert (failed, attempted > 5) == (0, True)


@pytest.mark.parametrize(
    ("line", "shown"), re.findall(r"(?ms)^\$ qtool (.*?)\n(.*?)(?=^\$|^```)", PAGE.read_text("utf-8"))
)
def test_the_commands_print_what_the_page_shows(cli, line, shown):
    assert cli(*line.split()).out == shown
