"""qtool run-op: one operation, computed bit for bit as a runtime does."""

from __future__ import annotations

import importlib

import click

# Where each subcommand is, so that only the one in use is imported.
SUBCOMMANDS = {
    "rsqrt": "run_op.rsqrt:command",
    "requantize": "run_op.requantize:command",
    "multiplier": "run_op.requantize:multiplier_command",
    "quantize": "run_op.affine:quantize_command",
    "dequantize": "run_op.affine:dequantize_command",
    "params": "run_op.affine:params_command",
    "saturate": "run_op.saturate:command",
    "layer": "run_op_layer:command",
}


class _Subcommands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(SUBCOMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in SUBCOMMANDS:
            return None
        module, name = SUBCOMMANDS[cmd_name].split(":")
        subcommand: click.Command = getattr(importlib.import_module(f"qtool.cli.{module}"), name)
        return subcommand


@click.group("run-op", cls=_Subcommands)
def command() -> None:
    """Compute a runtime's integer arithmetic bit for bit.

    Type the values, or give --input FILE. -o writes the results, and --expect compares them with yours.
    """
