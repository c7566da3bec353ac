"""Keeps a session in another process, under a time limit, since device runtimes abort and hang on what they dislike.

Starting Python costs more than most sessions do, so a process that has met no trouble serves the next one too.
"""

from __future__ import annotations

import atexit
import faulthandler
import os
import pickle
import shutil
import subprocess
import sys
import tempfile
import weakref
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from qtool import formats
from qtool.errors import RunError
from qtool.formats.files import scratch_folder, write_scratch
from qtool.model import Array, Model
from qtool.runtime import limits
from qtool.runtime.steps import Runner

_TIMED_OUT = b"Timeout ("  # how faulthandler begins


class _Host:
    def __init__(self) -> None:
        self.is_sound = True
        self.log = tempfile.TemporaryFile(prefix="qtool-")  # noqa: SIM115 - it lasts as long as the process
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-c", f"from {__name__} import serve; serve()"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self.log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "OPENBLAS_NUM_THREADS": "1"},
        )

    def ask(self, *request: object) -> tuple[str, Any]:
        """The outcome is "done", "refused" or "died"."""
        assert self.process.stdin is not None
        assert self.process.stdout is not None
        self.is_sound = False  # also if this thread is interrupted while it waits
        self.log.seek(0)
        self.log.truncate()
        try:
            pickle.dump(request, self.process.stdin)
            self.process.stdin.flush()
            outcome, result = pickle.load(self.process.stdout)
        except (EOFError, OSError, pickle.UnpicklingError):
            return "died", self.process.wait()
        self.is_sound = outcome == "done"
        return outcome, result

    def printed(self) -> bytes:
        self.log.seek(0)
        return self.log.read()

    def stop(self) -> None:
        self.process.kill()
        with suppress(OSError), self.log, self.process:  # leaving them closes their files
            pass


_idle: defaultdict[int, list[_Host]] = defaultdict(list)  # by process, since a forked one must not share them


def _release(host: _Host, owner: int) -> None:
    if owner == os.getpid():
        if host.is_sound:
            _idle[owner].append(host)
        else:
            host.stop()


@atexit.register
def _stop_idle_hosts() -> None:
    for host in _idle.pop(os.getpid(), []):
        host.stop()


class IsolatedSession:
    """`session` is a class or function of a module. The other process calls it with the model, fresh from its file.

    That is a copy of `file`, if given, since writing a model anew mends some faults that a device would meet.
    """

    # For loading a model, and for each sample. It trades the wait on a hang against the size of model that is proved.
    seconds = 30
    warnings: tuple[str, ...] = ()

    def __init__(self, session: Callable[[Model], Runner], model: Model, title: str, file: Path | None = None) -> None:
        self._title, self._shown_path, self._seconds = title, model.path, limits.time_limit(self.seconds)
        try:
            self._host = _idle[os.getpid()].pop()
        except IndexError:
            self._host = _Host()
        weakref.finalize(self, _release, self._host, os.getpid())
        with scratch_folder() as folder:
            path = folder / f"model.{model.format}"
            if file:
                shutil.copyfile(file, path)
            else:
                write_scratch(Model(model.graphs, format=model.format, path=model.path), path)
            self._ask("load", session, path)

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        outputs: list[Array] = self._ask("run", list(sample), reset)
        return outputs

    def _printed(self) -> bytes:
        return self._host.printed()

    def _ask(self, action: str, *arguments: object) -> Any:
        outcome, result = self._host.ask(action, self._seconds, *arguments)
        if outcome == "done":
            return result
        printed = self._printed()
        if outcome == "refused":
            cause, remedy = result
            raise RunError(self._shown_path, limits.with_last_words(cause.rstrip("."), printed), remedy)
        if _TIMED_OUT in printed:
            cause = f"{self._title} {limits.overdue(self._seconds)} when asked to {action} it"
        else:
            cause = limits.with_last_words(f"{self._title} {limits.ending(result)} when asked to {action} it", printed)
        raise RunError(self._shown_path, cause, "`qtool check --target` finds what a runtime is known to refuse.")


def serve() -> None:
    """The other process. It ends when its pipe does, and its own watchdog ends it if native code never returns."""
    requests, answers = os.fdopen(0, "rb"), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # what a runtime prints must not get among the answers
    session: Any = None
    while requests.peek(1):
        action, seconds, *arguments = pickle.load(requests)
        faulthandler.dump_traceback_later(seconds, exit=True)
        answer: tuple[str, object]
        try:
            if action == "load":
                open_session, path = arguments
                tempfile.tempdir = str(path.parent)  # which is removed even if this process dies
                session, answer = open_session(formats.load(path)), ("done", None)
            else:
                answer = "done", session.run(*arguments)
        except RunError as error:
            answer = "refused", (error.cause, error.remedy)
        faulthandler.cancel_dump_traceback_later()
        pickle.dump(answer, answers)
        answers.flush()
