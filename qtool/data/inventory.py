"""The files that DATA stands for, so that no output replaces one and no report names one."""

from __future__ import annotations

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress

from qtool.errors import FileError
from qtool.text import Redacted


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
    from qtool.data.files import files_under, is_list, list_lines

    for path in paths_in(sources):
        yield path
        if os.path.isdir(path):
            yield from files_under(path)
        elif os.path.isfile(path):
            with suppress(FileError):  # it is no list, or is refused where it is read
                for line in list_lines(path) if is_list(path) else ():
                    yield from line.files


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
