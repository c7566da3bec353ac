"""The files that DATA stands for, so that no output replaces one and no report names one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

from qtool.data.kinds import kind_by_name
from qtool.text import Redacted

_LONGEST_LIST = 1 << 27  # bytes; a million paths fit


def paths_in(sources: object) -> Iterator[str]:
    """The existing files and folders among paths, "NAME=path", and lists or dicts of those."""
    if isinstance(sources, str | os.PathLike):
        word = os.fspath(sources)
        yield from filter(os.path.exists, (word, os.path.expanduser(word.partition("=")[2])))
    elif isinstance(sources, list | tuple | Mapping):
        for each in sources.values() if isinstance(sources, Mapping) else sources:
            yield from paths_in(each)


def files_of(sources: object) -> Iterator[str]:
    """Those paths, with all that the folders hold and the lists name, whether or not it is read."""
    from qtool.data.files import files_under

    for path in paths_in(sources):
        yield path
        if os.path.isdir(path):
            yield from files_under(path)
        else:
            for name in map(os.path.expanduser, _listed_names(path)):
                yield from (name, os.path.join(os.path.dirname(path), name.replace("\\", "/")))


def _listed_names(path: str) -> set[str]:
    """Errs towards too many: each cell, word or start of a line that ends like the name of a sample."""
    if kind_by_name(path) or not os.path.isfile(path) or os.path.getsize(path) > _LONGEST_LIST:
        return set()
    text = os.fsdecode(Path(path).read_bytes().replace(b"\0", b"")).lstrip("\ufeff")
    lines = [line for line in text.splitlines() if re.search(r"\.[A-Za-z]{3}", line)]
    cells = [cell.strip() for line in lines for cell in (line, *re.split(r'[,;\t"]', line)) if cell.strip()]
    return {name for cell in cells for name in (cell, cell.rsplit(maxsplit=1)[0], *cell.split()) if kind_by_name(name)}


def without_paths(warnings: Iterable[str], *sources: object) -> list[str]:
    """For a report that may be committed or sent. The terminal still shows each warning whole."""
    originals = [Redacted.whole(warning) for warning in warnings]
    everything = "\n".join(originals)
    paths = set(files_of(sources)) if originals else set()
    spellings = paths | {os.path.basename(path) for path in paths if not os.path.isdir(path)}
    if not (named := sorted((name for name in spellings if name and name in everything), key=len, reverse=True)):
        return originals
    # A folder's name may be a plain word, such as "data". That is a path only ahead of a colon or a separator.
    patterns = (re.escape(name) + (r"(?=[:/\\])" if name.isalpha() else r"(?![^\W_])") for name in named)
    mention = re.compile(rf"(?<!\w)(?:\S*[/\\])?(?:{'|'.join(patterns)})(?:[/\\][^\s:,]*)?")
    return [Redacted(mention.sub("<data>", warning), warning) for warning in originals]
