"""qtool inspect: a model's operators and tensors, or one tensor's values."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import click

from qtool.cli import inspect_text
from qtool.cli.options import report_options
from qtool.cli.output import finish
from qtool.formats.foreign import is_model_file

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class _ModelByDefault(click.Group):
    """`inspect MODEL` is short for `inspect model MODEL`."""

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        words = [argument for argument in args if not argument.startswith("-")]
        if words and words[0] in self.commands and (len(words) > 1 or not os.path.isfile(words[0])):
            args.remove(words[0])
            args.insert(0, words[0])
        elif args and not set(args) <= set(ctx.help_option_names):
            args.insert(0, "model")
        return super().parse_args(ctx, args)

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """The first word is nearly always a model, and bash cannot offer both files and subcommands."""
        command = self.commands["model"]
        if incomplete.startswith("-"):
            return command.shell_complete(ctx, incomplete)
        return command.params[0].shell_complete(ctx, incomplete)


@click.group("inspect", cls=_ModelByDefault, subcommand_metavar="MODEL | tensor FILE [NAME|INDEX]")
def command() -> None:
    """Show a model's operators and tensors, or one tensor. Both take --json.

    \b
      qtool inspect model.tflite
      qtool inspect tensor model.tflite 7
      qtool inspect tensor calibration.npy
    """


@command.command("model", short_help="A model's summary, operators and tensors (the default).")
@click.argument("path", metavar="MODEL")
@report_options
def model_command(path: str, as_json: bool) -> None:
    """Show a model's summary, its operators, and every tensor's type, shape and parameters."""
    from qtool.analysis.inspection import describe_model
    from qtool.formats import load
    from qtool.formats.bundle import is_bundle
    from qtool.formats.task_bundle import is_task_bundle

    if is_task_bundle(path):
        from qtool.analysis.task_bundles import describe_task_bundle

        finish(describe_task_bundle(path), as_json, inspect_text.show_model)
    elif is_bundle(path):
        from qtool.analysis.bundles import describe_bundle

        finish(describe_bundle(path), as_json, inspect_text.show_model)
    else:
        finish(describe_model(load(path)), as_json, inspect_text.show_model)


@command.command("tensor", short_help="One tensor of a model, or an array file.")
@click.argument("path", metavar="FILE")
@click.argument("name", metavar="[NAME|INDEX]", required=False)
@click.option("--graph", type=click.IntRange(0), metavar="N", help="The subgraph to look in.")
@report_options
def tensor_command(path: str, name: str | None, graph: int | None, as_json: bool) -> None:
    """Show one tensor of a model, or an array in a .npy, .npz or text file.

    It gives the parameters, statistics and a histogram; for float values, also the parameters that they would get
    and the error that those would cause.
    """
    from qtool.analysis import inspection
    from qtool.formats import load
    from qtool.formats.bundle import is_bundle
    from qtool.workloads.language.language_model import LanguageModel

    if not (is_model_file(path) or is_bundle(path) or path.lower().endswith((".tflite", ".circle", ".litertlm"))):
        report = inspection.describe_array(path, name)
    else:
        model = LanguageModel.of_bundle(path).model if is_bundle(path) else load(path)
        if name is None:
            raise click.UsageError(f"Give a tensor's name or index. `qtool inspect {path}` lists them.")
        report = inspection.describe_tensor(model, *inspection.find_tensor(model, name, graph))
    finish(report, as_json, inspect_text.show_tensor)
