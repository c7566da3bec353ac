"""Holds the arguments of a public function to its annotations, since no command line has checked them."""

from __future__ import annotations

import functools
import inspect
import numbers
import re
import reprlib
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from types import UnionType
from typing import Any, ParamSpec, TypeVar, Union, get_args, get_origin, get_type_hints, is_typeddict

from qtool.errors import UsageError

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def checked(*options: type) -> Callable[[Callable[Parameters, Result]], Callable[Parameters, Result]]:
    """The annotations of the classes in `options` describe further keywords."""

    def decorate(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
        @functools.wraps(function)
        def call(*arguments: Parameters.args, **keywords: Parameters.kwargs) -> Result:
            hints = {name: hint for owner in (*options, function) for name, hint in get_type_hints(owner).items()}
            hints["input_shape"] = hints.get("input_shapes", Any)  # as the flag is spelled
            for name, value in (
                *zip(inspect.signature(function).parameters, arguments, strict=False),
                *keywords.items(),
            ):
                if not _fits(value, hint := hints.get(name, Any)):
                    wanted = re.sub(r"\w+\.|<class '|'>", "", str(hint))
                    raise UsageError(f"{name} must be {wanted}, not {reprlib.repr(value)}.")
            return function(*arguments, **keywords)

        return call

    return decorate


def _fits(value: Any, hint: Any) -> bool:
    """NumPy's numbers count as numbers, and any collection but text as a sequence."""
    kind: Any = dict if is_typeddict(hint) else get_origin(hint) or hint
    parts = get_args(hint)
    if kind in (Union, UnionType):
        return any(_fits(value, part) for part in parts)
    if kind is Mapping:
        return isinstance(value, Mapping) and all(_fits(k, parts[0]) and _fits(v, parts[1]) for k, v in value.items())
    if kind is tuple:
        return _fits(value, Sequence[Any]) and len(value) == len(parts) and all(map(_fits, value, parts))
    if kind is Sequence:
        entries = value.items() if isinstance(value, Mapping) else value
        return isinstance(value, Collection) and not isinstance(value, str) and all(_fits(e, parts[0]) for e in entries)
    if kind is bool:
        return isinstance(value, Hashable) and value in (None, False, True)
    return kind is Any or isinstance(value, {int: numbers.Integral, float: numbers.Real}.get(kind, kind))
