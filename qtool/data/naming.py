"""Finds what belongs to each sample's file, by names that were written down elsewhere."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from qtool.data.kinds import kind_by_name
from qtool.errors import FileError


def plain_name(name: str) -> str:
    """Without what differs between systems: letter case, and the form of accents."""
    return unicodedata.normalize("NFC", name).casefold()


def match_files(files: Sequence[str], names: Iterable[str], source: str) -> list[int | None]:
    """For each file, the position of the name that stands for it.

    Folders and the extension may be left out or differ. They decide only between names that are otherwise alike.
    """
    names = list(names)
    by_ending: dict[tuple[str, ...], list[int]] = defaultdict(list)
    for position, name in enumerate(names):
        for ending in _endings(name):
            by_ending[ending].append(position)
    claims: dict[int, list[tuple[tuple[int, bool], str]]] = defaultdict(list)
    for file in dict.fromkeys(files):
        if best := next((ending for ending in _endings(os.path.abspath(file)) if ending in by_ending), None):
            position, *others = by_ending[best][:2]
            if others:
                cause = f"has two entries for {file}: {names[position]!r} and {names[others[0]]!r}"
                raise FileError(source, cause, "Keep one, or write each with its folder.")
            claims[position].append(((len(best), bool(best[-1])), file))
    owners = {}
    for position, rivals in claims.items():
        rivals.sort()
        if len(rivals) > 1 and rivals[-1][0] == rivals[-2][0]:
            cause = f"has one entry that fits both {rivals[-2][1]} and {rivals[-1][1]}"
            raise FileError(source, cause, "Give each its own, named with its folder.")
        owners[rivals[-1][1]] = position
    return [owners.get(file) for file in files]


def require_all(files: Sequence[str], positions: Sequence[int | None], source: str, what: str) -> list[int]:
    if missing := [file for file, position in zip(files, positions, strict=True) if position is None]:
        more = f" and {len(missing) - 1} more" if len(missing) > 1 else ""
        raise FileError(source, f"has no {what} for {missing[0]}{more}", "Add it, or leave the sample out of the data.")
    return [position for position in positions if position is not None]


def _endings(name: str) -> Iterator[tuple[str, ...]]:
    """The last folders, the stem and the extension or "", from the most telling to the bare stem."""
    name = plain_name(name).replace("\\", "/")
    stem, extension = os.path.splitext(name) if kind_by_name(name) else (name, "")
    parts = stem.split("/")
    return ((*parts[start:], last) for start in range(len(parts)) for last in dict.fromkeys((extension, "")))
