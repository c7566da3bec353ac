"""Flags that several commands share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, TypeVar

import click

Command = TypeVar("Command", bound=Callable[..., Any])


def report_options(command: Command) -> Command:
    """Adds --json, passed as `as_json`, and --debug."""
    command = click.option("--debug", is_flag=True, expose_value=False, help="Show the traceback of a bug.")(command)
    return click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of text.")(command)
