"""A program that runs a runner, and ends all of its processes when it exits or when qtool lets go of standard input.

That pipe closes however qtool ends, even by SIGKILL. A process group would not do: programs such as `timeout` leave it,
and one in the background cannot ask for a password. This prints the runner's exit status, or why it cannot start.
"""

import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable
from contextlib import suppress

import psutil

_PR_SET_CHILD_SUBREAPER = 36
_MOST_ROUNDS = 10


def guard(command: list[str]) -> str:
    for name in ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT"):
        if hasattr(signal, name):  # these reach the whole group, and this process must outlast the others
            signal.signal(getattr(signal, name), lambda *_: None)
    if sys.platform == "linux":  # so that orphans stay its descendants
        ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    try:
        runner = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.DEVNULL)
    except OSError as error:
        return str(error.strerror)
    over = threading.Event()

    def follow(wait: Callable[[], object]) -> None:
        wait()
        over.set()

    for wait in (runner.wait, lambda: os.read(0, 1)):
        threading.Thread(target=follow, args=(wait,), daemon=True).start()
    over.wait()
    for _ in range(_MOST_ROUNDS):  # one may have started another meanwhile
        if not (killed := _kill_descendants()):
            break
        psutil.wait_procs(killed, timeout=1)
    return str(runner.returncode)


def _kill_descendants() -> list[psutil.Process]:
    """Returns those that it could kill; one started with sudo is out of reach."""
    killed = []
    for process in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            process.kill()
            killed.append(process)
    return killed


if __name__ == "__main__":
    outcome = guard(sys.argv[1:])
    with suppress(OSError):  # qtool may be gone
        os.write(1, outcome.encode())
