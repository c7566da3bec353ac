"""The entry point: finds the command, and turns errors into messages and exit codes."""

from __future__ import annotations

import importlib
import sys

import click

import qtool
from qtool.errors import QtoolError

# Each is the `command` of the module of the same name. Listing them here keeps --help from importing any.
COMMANDS = {
    "quantize": "Write a quantized copy of a float model.",
    "calibrate": "Record tensor ranges, to quantize later or elsewhere.",
    "inspect": "Show a model's operators and tensors, or one tensor.",
    "compare": "Measure a quantized model against its float original.",
    "check": "Find what a target refuses or computes wrongly.",
    "convert": "Convert between TFLite and Circle, or to a C array.",
    "run-op": "Compute a runtime's integer arithmetic bit for bit.",
}


class LazyGroup(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        command: click.Command = importlib.import_module(f"qtool.cli.{cmd_name.replace('-', '_')}").command
        return command

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl(list(COMMANDS.items()))


def _show_version(ctx: click.Context, _: click.Parameter, wanted: bool) -> None:
    if wanted:
        from qtool import kernels

        click.echo(f"qtool {qtool.__version__}, kernels: {kernels.active()}")
        ctx.exit()


@click.group(cls=LazyGroup, context_settings={"help_option_names": ["-h", "--help"]})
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
        return int(cli.main(arguments, "qtool", standalone_mode=False) or 0)
    except click.ClickException as error:
        return _fail(arguments, 2, "usage", error.format_message())
    except QtoolError as error:
        return _fail(arguments, error.exit_code, error.kind, str(error))
    except click.Abort:
        return _fail(arguments, 130, "interrupted", "Interrupted.")
    except Exception as error:
        if "--debug" in arguments:
            import traceback

            traceback.print_exc()
        return _fail(arguments, 4, "bug", f"This is a bug in qtool: {error!r}. Run again with --debug and report it.")


def _fail(arguments: list[str], exit_code: int, kind: str, message: str) -> int:
    from qtool.cli.output import print_json

    click.echo(f"Error: {message}", err=True)
    if "--json" in arguments:
        error = {"kind": kind, "message": message, "exit_code": exit_code}
        print_json({"schema": "error", "version": 1, "ok": False, "error": error})
    return exit_code


def main() -> None:
    sys.exit(run(sys.argv[1:]))
