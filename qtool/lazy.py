"""Imports things only when they are used."""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping
from typing import TypeVar, cast

from qtool.errors import UsageError

Entry = TypeVar("Entry")


class Registry(Mapping[str, Entry]):
    """The values of a flag, each with the "module:name" of what it stands for."""

    def __init__(self, flag: str, places: dict[str, str]) -> None:
        self._flag, self.places = flag, places

    def __getitem__(self, name: str) -> Entry:
        if name not in self:
            raise UsageError(f"{self._flag} must be one of {', '.join(self)}, not {name!r}.")
        module, _, attribute = self.places[name].partition(":")
        return cast(Entry, getattr(importlib.import_module(module), attribute))

    def __contains__(self, name: object) -> bool:
        return isinstance(name, str) and name in self.places

    def __iter__(self) -> Iterator[str]:
        return iter(self.places)

    def __len__(self) -> int:
        return len(self.places)


def on_first_use(
    package: str, names: dict[str, tuple[str, ...]]
) -> tuple[Callable[[str], object], Callable[[], list[str]]]:
    """A package's `__getattr__` and `__dir__`. `names` lists what each module provides."""
    homes = {name: module for module, provided in names.items() for name in provided}

    def find(name: str) -> object:
        if name not in homes:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        value = vars(sys.modules[package])[name] = getattr(importlib.import_module(homes[name]), name)
        return value

    return find, lambda: sorted({*vars(sys.modules[package]), *homes})
