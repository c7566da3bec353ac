import os
import shutil
import subprocess
import sys

import numpy as np
import pytest

from qtool import kernels
from qtool.kernels import launch
from tests.support.paths import ROOT

needs_extension = pytest.mark.skipif(kernels.extension() is None, reason="the C kernels are not built")


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler")
def test_the_extension_is_built_where_there_is_a_compiler():
    assert "scalar" in kernels.available()


@pytest.mark.skipif(os.name == "nt", reason="Windows does not take its compiler from CC")
def test_the_build_succeeds_without_a_compiler(tmp_path):
    command = [sys.executable, "setup.py", "build_ext", "--build-lib", tmp_path, "--build-temp", tmp_path]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"CC": "no-such-compiler"}, check=True, capture_output=True)
    assert not list(tmp_path.rglob("_native*"))


@pytest.mark.parametrize("path", kernels.available())
def test_version_names_the_forced_path(path, cli, monkeypatch):
    monkeypatch.setenv("QTOOL_KERNELS", f" {path.upper()}")
    assert cli("--version").out.endswith(f"kernels: {path}\n")


def test_a_path_that_does_not_exist_or_cannot_run_is_an_error(cli, monkeypatch):
    absent = next(path for path in kernels.PATHS if path not in kernels.available())
    for path, cause in [("sse9", "no such path"), (absent, "does not have that path")]:
        monkeypatch.setenv("QTOOL_KERNELS", path)
        outcome = cli("run-op", "quantize", 1)
        assert outcome.code == 2
        assert cause in outcome.err


def test_numerics_needs_neither_the_extension_nor_litert():
    script = (
        "import sys; sys.modules['qtool.kernels._native'] = sys.modules['ai_edge_litert'] = None\n"
        "from qtool import kernels, numerics\n"
        "print(kernels.active(), numerics.requantize([10], 0.25))"
    )
    environment = os.environ | {"QTOOL_KERNELS": ""}
    assert (
        subprocess.check_output([sys.executable, "-c", script], cwd=ROOT, env=environment, text=True) == "numpy [3]\n"
    )


@needs_extension
@pytest.mark.parametrize(
    ("arrays", "fault"),
    [
        ((np.ones(4, "f4"),), "too few"),
        ((np.ones(4, "f4"),) * 3, "too many"),
        ((np.ones(4, "f4"), np.ones(3, "f4")), "wrong length"),
        ((np.ones(4, "f8"), np.ones(4, "f4")), "item size"),
        ((np.ones(8, "f4")[::2], np.ones(4, "f4")), "contiguous"),
        ((np.ones(4, "f4"), np.frombuffer(bytes(16), "f4")), "read-only"),
        ((np.frombuffer(bytes(17), "f4", offset=1), np.ones(4, "f4")), "aligned"),
    ],
)
def test_the_binding_refuses_bad_arrays_and_keeps_none(arrays, fault):
    before = sys.getrefcount(arrays[0])
    with pytest.raises(ValueError, match=fault):
        kernels.extension().run("scalar", "rsqrt_float32", [arrays], 1, 0)
    after = sys.getrefcount(arrays[0])
    assert after == before


def test_large_work_is_shared_out_and_failures_come_back():
    three = 3 * launch.ELEMENTS_PER_THREAD
    with kernels.limit_threads(3):
        assert launch.in_parts(lambda part: part, 10, launch.ELEMENTS_PER_THREAD) == [slice(0, 10)]
        parts = launch.in_parts(lambda part: list(range(100)[part]), 100, three)
        assert list(map(len, parts)) == [16, 14, 11, 9, 8, 8, 8, 8, 8, 8, 2]
        assert [item for part in parts for item in part] == list(range(100))
        with pytest.raises(ZeroDivisionError):
            launch.in_parts(lambda part: 1 / (part.start - 3), 10, three)
