import os
import subprocess
import sys

import pytest

from tests.support.paths import ROOT

pytestmark = pytest.mark.skipif(not hasattr(os, "fork"), reason="the fuzzer forks")


def test_a_short_seeded_run():
    command = [sys.executable, "-m", "tests.fuzz.files", "--count", "60", "--jobs", "1"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "exit 0" in result.stdout
    assert "exit 3" in result.stdout


@pytest.mark.parametrize(
    ("status", "memory", "log", "output", "fault"),
    [
        (4, 0, "", False, "exit 4"),
        (-11, 0, "", False, "exit -11"),
        (-14, 0, "", False, "a hang"),
        (3, 0, "Traceback (most recent call last):", False, "exit 3"),
        (3, 3 << 30, "", False, "3072 MB of memory"),
        (3, 0, "", True, "exit 3, with a file left behind"),
        (3, 0, "", False, None),
    ],
)
def test_the_fuzzer_notices(tmp_path, status, memory, log, output, fault):
    from tests.fuzz.files import Result, fault_of

    if output:
        (tmp_path / "out.tflite").touch()
    assert fault_of(Result(status, memory, log), tmp_path) == fault
