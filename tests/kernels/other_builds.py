"""Runs the kernel tests on another build of the C code: python -m tests.kernels.other_builds neon|sanitize

neon      cross-compiles for AArch64 and runs under QEMU (Debian: gcc-aarch64-linux-gnu and qemu-user).
sanitize  builds the extension with the address and undefined-behaviour sanitizers, and fuzzes it for longer.

Further arguments go to pytest, which loads this module as a plugin to put the other build in the extension's place.
"""

import importlib.util
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile
import threading
from pathlib import Path

import numpy as np

from qtool import kernels
from setup import GCC_FLAGS
from tests.support.paths import ROOT

SOURCES = ROOT / "qtool/kernels/c"
KERNELS = [path for path in sorted(SOURCES.glob("*.c")) if path.name != "module.c"]
FLAGS = [*GCC_FLAGS, "-Wall", "-Wextra", "-Wno-unused-parameter", "-Werror", f"-I{SOURCES}"]
TESTS = ["tests/kernels/test_paths_equal_numpy.py", "tests/numerics"]
CROSS_COMPILER, EMULATOR = "aarch64-linux-gnu-gcc", "qemu-aarch64"


class Emulated:
    """Stands in for the extension, and sends each call to remote.c."""

    def __init__(self, program):
        self._process = subprocess.Popen([EMULATOR, program], stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        self._paths, self._turn = self._process.stdout.readline().decode().split(), threading.Lock()
        assert self._paths == ["neon", "scalar"]

    def paths(self):
        return self._paths

    def run(self, path, kernel, calls, inner, first):
        with self._turn:
            for arrays in calls:
                self._call(f"{path} {kernel} {inner} {first} {len(arrays)}\n", arrays)

    def _call(self, request, arrays):
        self._process.stdin.write(request.encode())
        for array in arrays:
            assert array.flags.c_contiguous
            self._process.stdin.write(f"{array.size} {array.itemsize} {array.flags.writeable:d}\n".encode())
            self._process.stdin.write(array.tobytes())
        self._process.stdin.flush()
        fault = self._process.stdout.readline()
        assert fault, "the emulated kernel crashed"
        if fault.strip():
            raise ValueError(fault.decode())
        for array in arrays:
            if array.flags.writeable:
                array[...] = np.frombuffer(self._process.stdout.read(array.nbytes), array.dtype).reshape(array.shape)


def pytest_load_initial_conftests():
    build = Path(os.environ["QTOOL_TEST_BUILD"])
    if build.suffix == ".so":
        stand_in = importlib.util.module_from_spec(importlib.util.spec_from_file_location("_native", build))
    else:
        stand_in = Emulated(build)
    kernels.extension = lambda: stand_in


def neon(folder):
    require(CROSS_COMPILER, EMULATOR)
    remote = Path(__file__).with_name("remote.c")
    subprocess.run([CROSS_COMPILER, *FLAGS, "-static", *KERNELS, remote, "-lm", "-o", folder / "remote"], check=True)
    return {"QTOOL_TEST_BUILD": str(folder / "remote")}


def sanitize(folder):
    require("gcc")
    checks = ["-O1", "-g", "-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all"]
    module = ["-shared", "-fPIC", f"-I{sysconfig.get_path('include')}", SOURCES / "module.c"]
    subprocess.run(["gcc", *FLAGS, *checks, *module, *KERNELS, "-o", folder / "_native.so"], check=True)
    return {
        "QTOOL_TEST_BUILD": str(folder / "_native.so"),
        "QTOOL_FUZZ_ROUNDS": os.environ.get("QTOOL_FUZZ_ROUNDS", "60"),
        # LiteRT throws C++ exceptions, which the sanitizer can follow only if libstdc++ is loaded with it.
        "LD_PRELOAD": " ".join(map(gcc_library, ["libasan.so", "libstdc++.so.6"])),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python frees little at exit.
        "PYTHONMALLOC": "malloc",
    }


def gcc_library(name):
    return subprocess.check_output(["gcc", f"-print-file-name={name}"], text=True).strip()


def require(*programs):
    if missing := [program for program in programs if not shutil.which(program)]:
        sys.exit(f"{' and '.join(missing)} not found.\n\n{__doc__}")


if __name__ == "__main__":
    builder = {"neon": neon, "sanitize": sanitize}.get("".join(sys.argv[1:2])) or sys.exit(__doc__)
    with tempfile.TemporaryDirectory() as folder:
        # Capturing at the level of file descriptors would lose a sanitizer's report when it ends the process.
        command = [sys.executable, "-m", "pytest", "-q", "--capture=sys", "-p", __spec__.name, *TESTS, *sys.argv[2:]]
        sys.exit(subprocess.run(command, cwd=ROOT, env=os.environ | builder(Path(folder))).returncode)
