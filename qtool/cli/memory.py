"""Tells a lack of memory from a bug or a damaged model. Libraries report it as anything from ImportError to a crash."""

from __future__ import annotations

import mmap
import re
import sys

from qtool.errors import GateError, MissingExtraError, QtoolError, RunError, UsageError

REMEDY = "Try fewer --threads or --samples, or allow it more memory."
NOT_ENOUGH = f"There is not enough memory for this model and data. {REMEDY}"

_WORDS = r"(?i)bad_alloc|out of memory|cannot allocate memory|memory allocation|failed to map segment|start new thread"
_SPARE_BYTES = 1 << 27  # with less than this, a library's own buffers or a thread's stack may have been refused


def is_mentioned(text: str) -> bool:
    return bool(re.search(_WORDS, text))


def explains(error: BaseException | None) -> bool:
    if error is None or isinstance(error, GateError | UsageError):
        return False
    is_foreign = not isinstance(error, QtoolError)  # our own may quote a device, whose memory is another matter
    if isinstance(error, MemoryError) or (is_foreign and is_mentioned(str(error))):
        return True
    is_unexplained = isinstance(error, RunError | MissingExtraError) or not isinstance(error, QtoolError | OSError)
    return (is_unexplained and _is_exhausted()) or explains(error.__context__)


def limit() -> int | None:
    """In bytes, where `ulimit` has set one."""
    if sys.platform == "win32":
        return None
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return min((size for size in limits if size != resource.RLIM_INFINITY), default=None)


def _is_exhausted() -> bool:
    try:
        mmap.mmap(-1, _SPARE_BYTES, access=mmap.ACCESS_COPY).close()
    except (OSError, MemoryError):
        return True
    return False
