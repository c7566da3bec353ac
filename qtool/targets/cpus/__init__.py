"""The processors that `--cpu` names. Each has a table of rates here, which `python -m benchmarks.operators` writes.

Importing this costs nothing, since the command line needs the names for its help.
"""

from __future__ import annotations

import importlib
import platform
from pathlib import Path

from qtool.errors import UsageError

GENERIC = "generic"
CPUS = (GENERIC, "arm-dotprod", "arm-basic", "x86-vnni", "x86-avx2")
WITH_FLOAT16 = "arm-dotprod"  # dot products and float16 arithmetic came with the same cores
_BOARDS = {"pi3": "arm-basic", "pi4": "arm-basic", "pi5": "arm-dotprod"}
CPU_NAMES = (*CPUS, *_BOARDS, "host")


def resolve_cpu(name: str) -> str:
    """One of `CPUS`."""
    if name not in CPU_NAMES:
        raise UsageError(f"--cpu {name} is not known. Choose from: {', '.join(CPU_NAMES)}.")
    return _host() if name == "host" else _BOARDS.get(name, name)


def _host() -> str:
    found = importlib.import_module("numpy._core._multiarray_umath").__cpu_features__
    listing = Path("/proc/cpuinfo")  # NumPy does not look for the VNNI of cores that lack AVX-512
    if found.get("AVX512VNNI") or (listing.exists() and b"avx_vnni" in listing.read_bytes().split()):
        return "x86-vnni"
    for feature, cpu in (("AVX2", "x86-avx2"), ("ASIMDDP", "arm-dotprod"), ("ASIMD", "arm-basic")):
        if found.get(feature):
            return cpu
    raise UsageError(f"--cpu host finds no table for this {platform.machine()} CPU. Choose from: {', '.join(CPUS)}.")
