"""A group of commands that imports only the one in use."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import click

if TYPE_CHECKING:
    from click.shell_completion import CompletionItem


class Entry(NamedTuple):
    module: str  # within qtool.cli
    summary: str  # given here, so that the group's --help imports no command
    attribute: str = "command"


class LazyGroup(click.Group):
    def __init__(self, *arguments: Any, entries: Mapping[str, Entry], **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.entries = entries

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.entries)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if (entry := self.entries.get(cmd_name)) is None:
            return None
        command: click.Command = getattr(importlib.import_module(f"qtool.cli.{entry.module}"), entry.attribute)
        return command

    def resolve_command(
        self, ctx: click.Context, args: list[str]
    ) -> tuple[str | None, click.Command | None, list[str]]:
        if args[0] not in self.entries and not ctx.resilient_parsing:
            import difflib

            hint = "".join(f" Did you mean {name!r}?" for name in difflib.get_close_matches(args[0], self.entries, 1))
            ctx.fail(f"No such command {args[0]!r}.{hint}")
        name, command, rest = super().resolve_command(ctx, args)
        if command and ctx.resilient_parsing:  # a shell is asking for completions
            _complete_text_as_paths(command)
        return name, command, rest

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        """A plain group would import every command for its summary."""
        from click.shell_completion import CompletionItem

        names = [name for name in self.entries if name.startswith(incomplete)]
        flags = click.Command.shell_complete(self, ctx, incomplete)
        return [*(CompletionItem(name, help=self.entries[name].summary) for name in names), *flags]

    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, entry.summary) for name, entry in self.entries.items()])


def _complete_text_as_paths(command: click.Command) -> None:
    """Commands take paths as plain text, so that they can explain a bad one, and click completes no plain text."""
    for param in command.params:
        if param.type is click.STRING:
            param.type = click.Path()
    for subcommand in command.commands.values() if isinstance(command, click.Group) else ():
        _complete_text_as_paths(subcommand)
