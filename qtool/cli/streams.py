"""The standard streams of the command's process: ours stay clean, whatever native libraries print."""

from __future__ import annotations

import errno
import io
import os
import sys
from contextlib import suppress
from typing import Any, TextIO

from qtool.errors import FileError


class _Outlet(io.FileIO):
    """Once its reader has left, as `head` does, output is dropped. The command still ends with its own exit code."""

    reports_faults = False

    def write(self, data: Any) -> int:
        try:
            return super().write(data)
        except OSError as error:
            # Windows reports a closed pipe as EINVAL.
            if self.reports_faults and error.errno not in (errno.EPIPE, errno.EINVAL):
                self.reports_faults = False
                cause = f"it cannot be written ({error.strerror})"
                raise FileError("standard output", cause, "Free some space, or send it elsewhere.") from error
            return len(data)


def guard_streams() -> None:
    """Moves sys.stdout and sys.stderr to descriptors of their own, which leaves 1 and 2 to native code."""
    while (descriptor := os.open(os.devnull, os.O_RDWR)) <= 2:
        pass  # a stream that the caller closed
    os.close(descriptor)
    with suppress(OSError):
        # Libraries ask descriptor 1 for the width.
        os.environ.setdefault("COLUMNS", str(os.get_terminal_size(1 if os.isatty(1) else 2).columns or 80))
    sys.stdout, sys.stderr = _duplicate(1, sys.stdout), _duplicate(2, sys.stderr)


def _duplicate(descriptor: int, original: TextIO | None) -> TextIO:
    encoding = original.encoding if original else "utf-8"
    if os.isatty(descriptor):
        return open(os.dup(descriptor), "w", 1, encoding, "backslashreplace")
    outlet = _Outlet(os.dup(descriptor), "w")
    outlet.reports_faults = descriptor == 1
    return io.TextIOWrapper(io.BufferedWriter(outlet), encoding, "backslashreplace", line_buffering=descriptor == 2)


def divert_native_output(log: str | None) -> None:
    """Sends what native code prints to a file, or with None to standard error."""
    if log:
        descriptor = os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        os.dup2(descriptor, 2)
        os.close(descriptor)
    os.dup2(2, 1)
