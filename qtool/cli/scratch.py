"""One folder for all that a command would leave behind if it died, so that another process can remove it."""

from __future__ import annotations

import os
import sys
from contextlib import suppress
from typing import Any

# How qtool.formats.output names an output until it is whole.
_UNFINISHED_PREFIX = ".qtool-"


class Scratch:
    """Where no folder can be made, the command runs without one."""

    def __init__(self) -> None:
        parent = next(filter(None, map(os.environ.get, ("TMPDIR", "TEMP", "TMP"))), "/tmp")
        self._folder = os.path.abspath(os.path.join(parent, f"qtool-{os.urandom(6).hex()}"))
        try:
            os.mkdir(self._folder, 0o700)
        except OSError:
            self._folder = ""
        self.native_log, self._unfinished = (
            os.path.join(self._folder, name) if self._folder else os.devnull for name in ("native.log", "unfinished")
        )

    def adopt(self) -> None:
        """From now on this process keeps its temporary files here, and notes each output that it begins."""
        if self._folder:
            os.environ["TMPDIR"] = self._folder
            if tempfile := sys.modules.get("tempfile"):
                vars(tempfile)["tempdir"] = None  # it may have chosen a folder already

        def note(event: str, arguments: tuple[Any, ...]) -> None:
            if event == "open" and os.path.basename(str(arguments[0])).startswith(_UNFINISHED_PREFIX):
                path, _, flags = arguments
                if flags & os.O_EXCL:
                    with suppress(OSError), open(self._unfinished, "ab") as notes:
                        notes.write(os.fsencode(os.path.abspath(path)) + b"\0")

        sys.addaudithook(note)

    def last_native_line(self) -> str:
        with suppress(OSError), open(self.native_log, "rb") as log:
            log.seek(max(os.path.getsize(self.native_log) - 400, 0))
            lines = log.read().decode(errors="replace").strip().splitlines()
            return lines[-1] if lines and not lines[-1].startswith("INFO") else ""
        return ""

    def remove(self) -> None:
        with suppress(OSError), open(self._unfinished, "rb") as notes:
            for path in notes.read().split(b"\0")[:-1]:
                with suppress(OSError):
                    os.unlink(path)
        # shutil.rmtree would do, but importing it takes longer than all the rest of this module's work.
        for folder, _, files in os.walk(self._folder, topdown=False):
            with suppress(OSError):
                for name in files:
                    os.unlink(os.path.join(folder, name))
                os.rmdir(folder)
