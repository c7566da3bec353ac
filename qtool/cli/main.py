"""The entry point: finds the command, and turns errors into messages and exit codes."""

from __future__ import annotations

import os
import sys

import click

import qtool
from qtool.cli import memory
from qtool.cli.lazy import Entry, LazyGroup
from qtool.cli.streams import guard_streams
from qtool.errors import QtoolError

COMMANDS = {
    "quantize": Entry("quantize", "Write a quantized copy of a float model."),
    "explore": Entry("explore", "Try every form, and compare size, speed and accuracy."),
    "calibrate": Entry("calibrate", "Record tensor ranges, to quantize later or elsewhere."),
    "inspect": Entry("inspect", "Show a model's operators and tensors, or one tensor."),
    "compare": Entry("compare", "Measure a quantized model against its float original."),
    "check": Entry("check", "Find what a target refuses or computes wrongly."),
    "convert": Entry("convert", "Convert between TFLite and Circle, or to a C array."),
    "run-op": Entry("run_op", "Compute a runtime's integer arithmetic bit for bit."),
}


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted and not ctx.resilient_parsing:
        from qtool import kernels

        click.echo(f"qtool {qtool.__version__}, kernels: {kernels.active()}")
        ctx.exit()


@click.group(cls=LazyGroup, entries=COMMANDS, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and the kernels in use.",
)
def cli() -> None:
    """Quantize TFLite and Circle models, and see what the device will compute."""


def run(arguments: list[str]) -> int:
    """Runs one command line in this process and returns its exit code."""
    try:
        exit_code = int(cli.main(arguments, "qtool", standalone_mode=False) or 0)
        sys.stdout.flush()
    except click.exceptions.NoArgsIsHelpError as error:
        error.show()
        return 2
    except Exception as error:
        return _report(arguments, error)
    return exit_code


def _report(arguments: list[str], error: BaseException) -> int:
    from qtool.cli.output import fail

    if isinstance(error, click.Abort):
        if not isinstance(error.__cause__, EOFError):
            return fail(arguments, 130, "interrupted", "Interrupted.")
        error = error.__cause__  # click takes any EOFError for the user's
    if isinstance(error, click.ClickException):
        if isinstance(error, click.UsageError) and error.ctx:
            click.echo(f"{error.ctx.get_usage()}\nTry '{error.ctx.command_path} --help' for help.\n", err=True)
        return fail(arguments, 2, "usage", error.format_message().replace("\n\t", " "))
    if "--debug" in arguments:
        import traceback

        traceback.print_exception(error)
    if memory.explains(error):
        return fail(arguments, 3, "file", memory.NOT_ENOUGH)
    if isinstance(error, QtoolError):
        return fail(arguments, error.exit_code, error.kind, *str(error).split("\n"))
    if isinstance(error, OSError):
        remedy = "Check the path, its permissions and the free space, also of the temporary folder (TMPDIR)."
        return fail(arguments, 3, "file", f"{error.filename or 'A file'}: {error.strerror or error}. {remedy}")
    return fail(arguments, 4, "bug", f"This is a bug in qtool: {error!r}. Run again with --debug and report it.")


def main() -> None:
    arguments = sys.argv[1:]
    # The quantizer has threads of its own, and OpenBLAS would start a set more as NumPy is imported.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    guard_streams()
    if arguments[:1] and arguments[0] in COMMANDS:
        from qtool.cli.child import supervise

        exit_code = supervise(run, arguments)
    else:
        exit_code = run(arguments)
    sys.stderr.flush()
    os._exit(exit_code)  # all is written, and the interpreter's own shutdown takes several milliseconds
