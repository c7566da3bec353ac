"""Chooses among the C kernel paths. Each equals the NumPy code in qtool.numerics bit for bit."""

from __future__ import annotations

import functools
import importlib
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any, Protocol

from qtool.errors import UsageError

PATHS = ("avx512", "avx2", "neon", "scalar", "numpy")  # Fastest first.

_thread_limit: int | None = None


class Extension(Protocol):
    """What c/module.c exports."""

    def paths(self) -> Sequence[str]: ...

    def run(self, path: str, kernel: str, calls: list[tuple[Any, ...]], inner: int, first: int, /) -> None: ...


@functools.cache
def extension() -> Extension | None:
    """None where qtool was installed without a C compiler."""
    try:
        return importlib.import_module("qtool.kernels._native")
    except ImportError:
        return None


def available() -> list[str]:
    """The paths that this build has and this CPU can run, fastest first."""
    native = extension()
    return [*(native.paths() if native else ()), "numpy"]


def active() -> str:
    """The path in use: the one that QTOOL_KERNELS names, else the fastest."""
    return _path_named(os.environ.get("QTOOL_KERNELS", ""), extension() is not None)


@functools.cache
def _path_named(setting: str, is_built: bool) -> str:
    usable = available() if is_built else ["numpy"]
    wanted = setting.strip().lower() or usable[0]
    if wanted not in usable:
        cause = "this install or CPU does not have that path" if wanted in PATHS else "there is no such path"
        raise UsageError(f"QTOOL_KERNELS is {wanted!r}, but {cause}. Unset it, or choose from: {', '.join(usable)}.")
    return wanted


def enabled() -> bool:
    """Whether bulk work goes to C."""
    return active() != "numpy"


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def thread_count() -> int:
    """How many threads one large call may use."""
    return _thread_limit or usable_cores()


@contextmanager
def limit_threads(count: int | None) -> Iterator[None]:
    """Sets the threads of each large call, for the whole process. None means every usable core."""
    global _thread_limit
    before, _thread_limit = _thread_limit, count
    try:
        yield
    finally:
        _thread_limit = before
