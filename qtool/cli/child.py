"""Runs a command in a child process, so that a native crash or a signal still ends in a message and a clean-up."""

from __future__ import annotations

import gc
import itertools
import os
import platform
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import NoReturn

from qtool.cli import memory
from qtool.cli.output import fail
from qtool.cli.scratch import Scratch
from qtool.cli.streams import divert_native_output, guard_streams
from qtool.formats.foreign import is_model_file

Run = Callable[[list[str]], int]

_STOPS = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGHUP") if hasattr(signal, name)]
# Added to the child's exit code, to tell it from that of a native library which calls exit(1).
_FINISHED = 100
_ABANDONED = 99
_SECONDS_TO_LEAVE_NATIVE_CODE = 0.5
# Imports and graphs are many objects and hardly any garbage. Collecting as often as usual takes up to a sixth of a run.
_OBJECTS_BETWEEN_COLLECTIONS = 200_000
# M_TRIM_THRESHOLD, M_TOP_PAD, M_MMAP_THRESHOLD and M_ARENA_MAX. In one arena, a thread reuses what another has freed.
_MALLOC_SETTINGS = {-1: 128 << 20, -2: 16 << 20, -3: 32 << 20, -8: 1}


class _Supervisor:
    """Kills the child on the first signal. It has nothing to save, and could be deep in native code."""

    def __init__(self) -> None:
        self.stopped_by = 0
        self._kill: Callable[[], object] | None = None
        for number in _STOPS:
            if signal.getsignal(number) != signal.SIG_IGN:  # as under nohup
                signal.signal(number, self._stop)

    def _stop(self, number: int, _: object) -> None:
        self.stopped_by = self.stopped_by or number
        self._watch(self._kill)

    def _watch(self, kill: Callable[[], object] | None) -> None:
        self._kill = kill
        if kill and self.stopped_by:
            with suppress(ProcessLookupError):
                kill()

    def fork(self, run: Run, arguments: list[str], scratch: Scratch) -> int:
        """The child's exit code, or minus the signal that ended it."""
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # if the caller ignores it, the status is lost
        lifeline, held = os.pipe()
        if (pid := os.fork()) == 0:
            os.close(held)
            _work(run, arguments, scratch, partial(os.read, lifeline, 1))
        self._watch(partial(os.kill, pid, signal.SIGKILL))
        status = os.waitpid(pid, 0)[1]
        self._watch(None)
        return os.waitstatus_to_exitcode(status)

    def spawn(self, run: Run, arguments: list[str], scratch: Scratch) -> int:
        """The same where there is no fork."""
        import multiprocessing

        process = multiprocessing.get_context("spawn").Process(target=_work_spawned, args=(run, arguments, scratch))
        process.start()
        self._watch(process.kill)
        while process.exitcode is None:
            process.join(0.1)  # on Windows, signals are handled only between waits
        return process.exitcode


def supervise(run: Run, arguments: list[str]) -> int:
    supervisor, scratch = _Supervisor(), Scratch()
    try:
        status = (supervisor.fork if hasattr(os, "fork") else supervisor.spawn)(run, arguments, scratch)
        last_words = scratch.last_native_line()
    except OSError as error:
        return fail(arguments, 3, "file", f"Cannot start a process: {error.strerror}. Free some memory and try again.")
    finally:
        scratch.remove()
    if status - _FINISHED in (0, 1, 2, 3, 4, 130):
        return status - _FINISHED
    if sys.stderr.isatty():
        sys.stderr.write("\r\x1b[2K\x1b[?25h")  # a progress bar may have hidden the cursor
    if stop := supervisor.stopped_by or (signal.SIGTERM if status == _ABANDONED else 0):
        fail(arguments, 130, "interrupted", "Interrupted.")
        return 130 if stop == signal.SIGINT else 128 + stop
    return fail(arguments, 3, "file", _crash_message(arguments, status, last_words))


def _work_spawned(run: Run, arguments: list[str], scratch: Scratch) -> NoReturn:
    import multiprocessing

    parent = multiprocessing.parent_process()
    assert parent is not None
    guard_streams()
    _work(run, arguments, scratch, parent.join)


def _work(run: Run, arguments: list[str], scratch: Scratch, await_parent: Callable[[], object]) -> NoReturn:
    def abandon(*_: object) -> NoReturn:
        scratch.remove()
        os._exit(_ABANDONED)

    def follow_parent() -> None:
        """If the parent is killed outright, cleaning up falls to the child: to its main thread, if that can be had."""
        await_parent()
        signal.raise_signal(signal.SIGTERM)
        time.sleep(_SECONDS_TO_LEAVE_NATIVE_CODE)
        abandon()

    exit_code = 4
    try:
        # Ctrl-C reaches both processes, and the parent answers it. A runner would inherit SIG_IGN, and run on.
        for number in _STOPS:
            signal.signal(number, abandon if number == signal.SIGTERM else lambda *_: None)
        scratch.adopt()
        _hide_chatter(scratch, "--debug" in arguments)
        threading.Thread(target=follow_parent, daemon=True).start()
        _reuse_freed_memory()
        gc.set_threshold(_OBJECTS_BETWEEN_COLLECTIONS)
        exit_code = run(arguments)
    except (MemoryError, RuntimeError, ImportError) as error:  # too early or too deep for `run` to report
        if memory.explains(error):
            exit_code = fail(arguments, 3, "file", memory.NOT_ENOUGH)
    finally:
        os._exit(_FINISHED + exit_code)  # unloading NumPy and LiteRT in good order would only cost time


def _reuse_freed_memory() -> None:
    """glibc hands large arrays back to the system at once. Faulting the next ones in takes a tenth of a run."""
    if platform.libc_ver()[0] == "glibc":
        import ctypes

        for parameter, value in _MALLOC_SETTINGS.items():
            ctypes.CDLL(None).mallopt(parameter, value)


def _hide_chatter(scratch: Scratch, debug: bool) -> None:
    divert_native_output(None if debug else scratch.native_log)
    if debug:
        import faulthandler

        faulthandler.enable()
    else:
        warnings.simplefilter("ignore")


def _crash_message(arguments: list[str], status: int, last_words: str) -> str:
    models = " or ".join(_models_among(arguments)) or "qtool"
    if -status == getattr(signal, "SIGKILL", None):
        return f"{models}: the system killed the work, most likely for lack of memory. {memory.REMEDY}"
    if memory.is_mentioned(last_words):
        return memory.NOT_ENOUGH
    how = (signal.strsignal(-status) if -signal.NSIG < status < 0 else None) or f"exit status {status}"
    crash = f"{models}: native code crashed ({'; '.join(filter(None, (how, last_words)))})"
    if limit := memory.limit():
        return f"{crash}, most likely for lack of memory under the limit of {limit >> 20:,} MB. {memory.REMEDY}"
    return (
        f"{crash}. The model is probably damaged, or holds something that the runtime mishandles."
        " Export or download it again; --debug shows where it happens."
    )


def _models_among(arguments: list[str]) -> list[str]:
    """The model files that a command line reads."""
    inputs = (word for before, word in itertools.pairwise(arguments) if before not in ("-o", "--output"))
    return list(dict.fromkeys(filter(is_model_file, (word.removeprefix("--model=") for word in inputs))))
