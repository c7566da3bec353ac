"""Lets a package import each of its public names only when it is used."""

import importlib
import sys
from collections.abc import Callable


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
