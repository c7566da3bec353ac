"""Times whole processes and watches their memory."""

import os
import subprocess
import time
from contextlib import suppress
from pathlib import Path

# Installed programs start from cached bytecode, and choose their own BLAS threads.
ENVIRONMENT = {k: v for k, v in os.environ.items() if k not in ("PYTHONDONTWRITEBYTECODE", "OPENBLAS_NUM_THREADS")}
QUIET = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL, "env": ENVIRONMENT}


def seconds(commands, repeats=3):
    """The best time of each command; None if it fails. They take turns, so that a busy spell slows them all."""
    times = [[] for _ in commands]
    for _ in range(repeats):
        for command, own in zip(commands, times, strict=True):
            start = time.perf_counter()
            if None not in own:
                failed = subprocess.run(command, **QUIET).returncode
                own.append(None if failed else time.perf_counter() - start)
    return [None if None in own else min(own) for own in times]


def megabytes(command, field="VmRSS"):
    """The peak of a field of /proc/PID/status, summed over the process and its children. Linux only.

    VmRSS is resident memory, and RssAnon the part of it that is not mapped files.
    """
    peak = 0
    with subprocess.Popen(command, **QUIET) as process:
        while process.poll() is None:
            with suppress(OSError):
                peak = max(peak, _family_kilobytes(process.pid, field))
            time.sleep(0.001)
    return peak / 1024 if process.returncode == 0 else None


def usage(command):
    """Of one long run: seconds on the clock and of CPU, and peak bytes, resident and without mapped files."""
    start, before, peaks = time.perf_counter(), os.times(), {"VmRSS": 0, "RssAnon": 0}
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, env=ENVIRONMENT) as process:
        while process.poll() is None:
            with suppress(OSError):
                peaks = {
                    field: max(peak, 1024 * _family_kilobytes(process.pid, field)) for field, peak in peaks.items()
                }
            time.sleep(0.05)
    if process.returncode:
        raise subprocess.CalledProcessError(process.returncode, command)
    after = os.times()
    cpu = after.children_user + after.children_system - before.children_user - before.children_system
    return time.perf_counter() - start, cpu, *peaks.values()


def _family_kilobytes(pid, field):
    children = Path(f"/proc/{pid}/task/{pid}/children").read_text().split()
    return sum(_kilobytes(each, field) for each in (pid, *children))


def _kilobytes(pid, field):
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return sum(int(line.split()[1]) for line in lines if line.startswith(field))  # a finished process has no such line
