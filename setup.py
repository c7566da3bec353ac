"""Finds the packages and builds the C kernels. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, find_packages, setup
from setuptools.command.build_ext import build_ext

SOURCES = Path("qtool/kernels/c")
# A fused multiply-add rounds once where the specification rounds twice.
GCC_FLAGS = ["-O3", "-g0", "-ffp-contract=off", "-fno-math-errno", "-fno-trapping-math"]
MSVC_FLAGS = ["/O2", "/std:c11", "/fp:precise"]


class BuildKernels(build_ext):
    def build_extension(self, extension):
        extension.extra_compile_args = MSVC_FLAGS if self.compiler.compiler_type == "msvc" else GCC_FLAGS
        super().build_extension(extension)


if __name__ == "__main__":
    kernels = Extension(
        "qtool.kernels._native",
        sources=sorted(path.as_posix() for path in SOURCES.glob("*.c")),
        depends=sorted(path.as_posix() for path in SOURCES.glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        optional=True,  # Without a compiler, qtool installs and runs on NumPy.
    )
    setup(
        packages=[*find_packages(include=["qtool", "qtool.*"]), "qtool.schemas"],
        ext_modules=[kernels],
        cmdclass={"build_ext": BuildKernels},
        options={"bdist_wheel": {"py_limited_api": "cp311"}},
    )
