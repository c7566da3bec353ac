"""Standard output holds the result; standard error holds progress and warnings."""

from __future__ import annotations

import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, TypeVar

import click

from qtool.errors import FileError
from qtool.text import Redacted
from qtool.text import printable as printable

if TYPE_CHECKING:
    from rich.console import Console

    from qtool.reports.results.common import Report
    from qtool.reports.results.quantize import QuantizeReport
    from qtool.targets.litert_versions import RuntimesReport

AnyReport = TypeVar("AnyReport", bound="Report")

_LOG_SECONDS = 10  # between two lines about one step: a job looks alive, and ten minutes still fit on a screen or two


def console(stderr: bool = False) -> Console:
    """Markup is off, because tensor names are users' text. Style with rich.text.Text."""
    from rich.console import Console

    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(report: Mapping[str, object]) -> None:
    import json

    click.echo(json.dumps(report, indent=2, allow_nan=False))


def size_in_words(report: QuantizeReport) -> str:
    after = report["output"]["bytes"]
    before = report["input"]["bytes"] or after
    return f"{before:,} -> {after:,} bytes ({after / before:.0%})"


def runtimes_in_words(report: RuntimesReport) -> str:
    """Empty where no release is known to compute the model."""

    def title(name: str) -> str:
        return name.replace("tflite-", "TensorFlow Lite ").replace("litert-", "LiteRT ")

    if not (oldest := report["oldest_runtime"]):
        return ""
    faulty = ", ".join(map(title, report["faulty_runtimes"]))
    return f"{title(oldest)} or later" + (f"; these may miscompute it: {faulty}" if faulty else "")


def finish(report: AnyReport, as_json: bool, show: Callable[[AnyReport], None]) -> None:
    """Prints the report's warnings and the report, then exits with 1 if it is not ok."""
    for warning in report["warnings"]:
        click.echo(f"Warning: {printable(Redacted.whole(warning))}", err=True)
    for each in report["diagnostics"]:
        if each["code"] in ("column-order", "tied-scores"):
            click.echo(f"Note: {printable(Redacted.whole(each['message']))}", err=True)
    (print_json if as_json else show)(report)
    if not report["ok"]:
        click.get_current_context().exit(1)


def fail(arguments: list[str], exit_code: int, kind: str, *lines: str) -> int:
    """Says why a command line cannot finish, as JSON too if it asked for that, and returns the exit code."""
    message = "\n".join(map(printable, lines))
    click.echo(f"Error: {message}", err=True)
    if "--json" in arguments:
        error = {"kind": kind, "message": message, "exit_code": exit_code}
        said = {"code": kind, "severity": "error", "message": message}
        with suppress(FileError):  # standard output itself may be what failed
            print_json({"schema": "error", "version": 1, "ok": False, "error": error, "diagnostics": [said]})
    return exit_code


class ProgressLog:
    """Names each step once. While a step lasts, it says now and then how much is done and how long the rest takes."""

    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self._clock = clock
        # By step, because a search runs other steps within its own.
        self._starts: dict[str, tuple[float, int, int]] = {}
        self._next_line: dict[str, float] = {}

    def __call__(self, step: str, done: int, total: int) -> None:
        now = self._clock()
        if step not in self._starts:
            click.echo(f"{step}...", err=True)
        began, done_then, total_then = self._starts.get(step, (now, done, total))
        if done <= done_then or total != total_then:  # it begins, or begins again
            self._next_line[step], self._starts[step] = now + _LOG_SECONDS, (now, done, total)
        elif done < total and now >= self._next_line[step]:
            self._next_line[step] = now + _LOG_SECONDS
            seconds = (now - began) / (done - done_then) * (total - done)
            left = f"{max(seconds, 1):.0f} s" if seconds < 90 else f"{seconds / 60:.0f} min"
            click.echo(f"{step}: {100 * done // total}%, about {left} left", err=True)


@contextmanager
def progress_bar() -> Iterator[Callable[[str, int, int], None]]:
    """Yields a callback of (step, done, total): a bar on a terminal, else lines for a log."""
    if not sys.stderr.isatty():
        yield ProgressLog()
        return

    from rich.progress import Progress

    # The time left follows from the speed of this step alone. A language model's may advance only once a minute.
    with Progress(console=console(stderr=True), transient=True, speed_estimate_period=3600) as bar:
        task = bar.add_task("Reading", total=None)

        def advance(step: str, done: int, total: int) -> None:
            if step != bar.tasks[0].description or done < bar.tasks[0].completed:
                bar.reset(task, description=step)
            bar.update(task, completed=done, total=total)

        yield advance
