"""One folder for all that a command would leave behind if it died, so that another process can remove it."""

from __future__ import annotations

import os
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

from qtool.formats import output


class Scratch:
    """Where no folder can be made, the command runs without one."""

    def __init__(self) -> None:
        try:
            self._folder = os.path.abspath(tempfile.mkdtemp(prefix="qtool-"))
        except OSError:
            self._folder = ""
        self.native_log, self._unfinished = (
            os.path.join(self._folder, name) if self._folder else os.devnull for name in ("native.log", "unfinished")
        )

    def adopt(self) -> None:
        """From now on this process keeps its temporary files here, and notes each output that it begins."""
        if self._folder:
            tempfile.tempdir = os.environ["TMPDIR"] = self._folder
            output.watchers.append(self._note_unfinished)

    def _note_unfinished(self, path: Path) -> None:
        with suppress(OSError), open(self._unfinished, "ab") as notes:
            notes.write(os.fsencode(path) + b"\0")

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
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)
