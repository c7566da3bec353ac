"""Finds what belongs to each sample's file, by names that were written down elsewhere."""

from __future__ import annotations

import os
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence

from qtool.data.kinds import kind_by_name
from qtool.errors import FileError


def plain_name(name: str) -> str:
    """Without what differs between systems: letter case, the form of accents, and Latin-1 in place of UTF-8."""
    if any("\udc80" <= character <= "\udcff" for character in name):
        name = name.encode("utf-8", "surrogateescape").decode("cp1252", "replace")
    return unicodedata.normalize("NFC", name).casefold()


def match_files(files: Sequence[str], names: Iterable[str], source: str) -> list[int | None]:
    """For each file, the position of the name that stands for it.

    Folders and the extension may be left out or differ. They decide only between names that are otherwise alike.
    """
    by_stem: dict[str, list[tuple[int, str]]] = defaultdict(list)
    for position, name in enumerate(names):
        by_stem[_parts(name)[0]].append((position, name))
    claims: dict[int, list[tuple[tuple[int, bool], str]]] = defaultdict(list)
    for file in dict.fromkeys(files):
        ranked = sorted((_likeness(file, name), position, name) for position, name in by_stem[_parts(file)[0]])
        if len(ranked) > 1 and ranked[-1][0] == ranked[-2][0]:
            cause = f"has two entries for {file}: {ranked[-2][2]!r} and {ranked[-1][2]!r}"
            raise FileError(source, cause, "Keep one, or write each with its folder.")
        if ranked:
            claims[ranked[-1][1]].append((ranked[-1][0], file))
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


def _parts(name: str) -> list[str]:
    """The name without its extension, and then its folders from the inside out."""
    name = plain_name(name).replace("\\", "/")
    return (os.path.splitext(name)[0] if kind_by_name(name) else name).split("/")[::-1]


def _likeness(file: str, name: str) -> tuple[int, bool]:
    pairs = zip(_parts(os.path.abspath(file)), _parts(name), strict=False)
    same = [ours == theirs for ours, theirs in pairs]
    return [*same, False].index(False), os.path.splitext(file)[1].lower() == os.path.splitext(name)[1].lower()
