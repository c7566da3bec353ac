"""Completion, asked of the installed command as a shell asks for it."""

import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from qtool.cli.main import COMMANDS
from tests.support.paths import ROOT


@pytest.fixture(autouse=True)
def installed(monkeypatch):
    monkeypatch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)


def request_for(line):
    return os.environ | {"_QTOOL_COMPLETE": "bash_complete", "COMP_WORDS": line, "COMP_CWORD": str(line.count(" "))}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("qtool ", [f"plain,{name}" for name in COMMANDS]),
        ("qtool --version qu", ["plain,quantize"]),
        ("qtool quantize m.tflite --pre", ["plain,--prefer"]),
        ("qtool quantize m.tflite --target on", ["plain,one", "plain,onert", "plain,onert-micro"]),
        ("qtool quantize m.tflite --task detect --goal a", ["plain,ap50=", "plain,ap75="]),
        ("qtool compare a b --goal top", ["plain,top1=", "plain,top5="]),
        ("qtool quantize mod", ["file,mod"]),
        ("qtool quantize m.tflite --set-range wrong --calibration da", ["file,da"]),
        ("qtool compare m.tflite q", ["file,q"]),
        ("qtool inspect mod", ["file,mod"]),
        ("qtool inspect tensor mod", ["file,mod"]),
        ("qtool run-op la", ["plain,layer"]),
        ("qtool run-op layer mod", ["file,mod"]),
    ],
)
def test_commands_flags_choices_and_paths_are_completed(line, expected):
    assert subprocess.check_output(["qtool"], env=request_for(line), text=True).split() == expected


def test_completing_a_command_name_imports_no_command():
    script = "import atexit, sys; from qtool.cli.main import run; atexit.register(lambda: print(*sys.modules)); run([])"
    words = subprocess.check_output([sys.executable, "-c", script], env=request_for("qtool "), cwd=ROOT, text=True)
    assert "plain,quantize" in words.split()
    assert {f"qtool.cli.{entry.module}" for entry in COMMANDS.values()}.isdisjoint(words.split())


@pytest.mark.parametrize(
    ("shell", "script"),
    [
        (
            "bash",
            'eval "$(_QTOOL_COMPLETE=bash_source qtool)"; COMP_WORDS=(qtool qu); COMP_CWORD=1; '
            '_qtool_completion qtool; echo "${COMPREPLY[@]}"',
        ),
        ("fish", "_QTOOL_COMPLETE=fish_source qtool | source; complete -C 'qtool qu'"),
    ],
    ids=["bash", "fish"],
)
def test_the_script_works_in_its_shell(shell, script):
    program = shutil.which(shell) or pytest.skip(f"needs {shell}")
    assert subprocess.check_output([program, "-c", script], text=True).split()[0] == "quantize"
