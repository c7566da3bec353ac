"""Builds the source distribution, builds the wheel from that, and runs the wheel away from the checkout."""

import os
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import zipfile
from pathlib import Path

from qtool import kernels
from tests.support.paths import ROOT, SAMPLES


def build(kind, source, folder):
    script = f"import sys; from setuptools import build_meta; build_meta.build_{kind}(sys.argv[1])"
    subprocess.run([sys.executable, "-c", script, folder], cwd=source, check=True, capture_output=True)
    (built,) = folder.iterdir()
    return built


def test_the_wheel_is_complete_and_works_outside_the_checkout(tmp_path):
    leftovers = shutil.ignore_patterns(".*", "__pycache__", "build", "dist", "*.egg-info", "*.so", "*.pyd")
    source = shutil.copytree(ROOT, tmp_path / "checkout", ignore=leftovers)
    with tarfile.open(build("sdist", source, tmp_path / "sdist")) as sdist:
        sdist.extractall(tmp_path / "unpacked", filter="data")
    wheel = build("wheel", next((tmp_path / "unpacked").iterdir()), tmp_path / "wheel")
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(site := tmp_path / "site")

    assert "-cp311-abi3-" in wheel.name
    assert files_in(site / "qtool") == files_in(source / "qtool") | files_in(source / "schemas", under="schemas")
    assert not (site / "qtool/kernels/c").exists()

    # Without `site`, the hook of an editable install cannot supply what the wheel lacks.
    libraries = [str(site), sysconfig.get_path("purelib"), sysconfig.get_path("platlib")]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(libraries)}

    def qtool(*arguments):
        command = [sys.executable, "-S", "-m", "qtool", *arguments]
        return subprocess.check_output(command, cwd=tmp_path, env=environment, text=True)

    recipe, data = ROOT / "tests/stored/digits.recipe.v1.json", SAMPLES / "digits_calibration.npy"
    assert qtool("--version").endswith(f"kernels: {kernels.active()}\n")
    assert "SQNR" in qtool("quantize", SAMPLES / "digits.tflite", "--recipe", recipe, "--data", data, "-o", "q.tflite")


def files_in(folder, under=""):
    """All but the C kernels, which are source in one place and a library in the other."""
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix not in (".c", ".h", ".so", ".pyd"))
    return {Path(under, path.relative_to(folder)) for path in files}
