"""Short globs for tensors, whose names run to hundreds of characters once a converter has fused layers."""

from __future__ import annotations

import glob
import re
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase

_SHORT = 40


def short_pattern(name: str, names: Iterable[str]) -> str:
    """A glob that can be typed, and that matches this name but no other of the `names`."""
    if len(name) <= _SHORT:
        return _typed(name)
    others = set(names) - {name}
    candidates = sorted(_abbreviations(name), key=lambda pattern: (len(pattern), pattern))
    return next((each for each in candidates if not any(fnmatchcase(other, each) for other in others)), _typed(name))


def _abbreviations(name: str) -> Iterator[str]:
    """Cut between words, and long enough to be recognized."""
    cuts = [match.end() for match in re.finditer(r"[/;]", name)]
    heads = [name[:cut] for cut in cuts if cut <= 2 * _SHORT]
    tails = [name[cut:] for cut in [*cuts, len(name) - _SHORT // 2] if len(name) - cut <= 2 * _SHORT]
    middles = [name[start:end] for start in cuts for end in cuts if _SHORT // 2 <= end - start <= _SHORT]
    yield from (f"*{_typed(tail)}" for tail in tails if len(tail) >= _SHORT // 3)
    yield from (f"{_typed(head)}*{_typed(tail)}" for head in heads for tail in tails if len(head + tail) < len(name))
    yield from (f"*{_typed(middle)}*{_typed(name[-3:])}" for middle in middles if middle in name[:-3])


def _typed(text: str) -> str:
    return "".join(character if character.isprintable() else "?" for character in glob.escape(text))
