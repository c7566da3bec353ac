"""Reads text as users keep it, and cuts it into passages of tokens."""

from __future__ import annotations

import itertools
import json
import os
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtool.data.text import read_pieces, reading
from qtool.data.tokenizer import Tokenizer
from qtool.errors import FileError, UsageError
from qtool.formats.foreign import HEAD_BYTES, identify
from qtool.model import Array
from qtool.workloads.language.chat import Template, TemplateRefusal, is_message, turns_of

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", *_JSON_SUFFIXES)
# The usual fields of data sets, in the order in which they are joined.
_TEXT_KEYS = """system instruction input context prompt question text content value messages conversations
    output response completion answer"""
_GIVE_TEXT = "A language model takes text: a file, a folder of files, or JSON Lines with a field `text`."
# Several times what any tokenizer needs, so that a window of characters always fills a passage.
_CHARACTERS_PER_TOKEN = 16
_FILES_LOOKED_AT = 100  # to tell what a folder holds
# A longer text is thinned to at most so many blocks of so many characters as it is read.
_BLOCKS, _BLOCK = 256, 1 << 14


def sources_of(data: Any) -> list[Path]:
    entries = list(data) if isinstance(data, list | tuple) else [data]
    if not entries or not all(isinstance(entry, str | os.PathLike) for entry in entries):
        raise UsageError(f"{_GIVE_TEXT} Give their paths.")
    return list(map(Path, entries))


def is_text(data: Any) -> bool:
    """Whether DATA names text, as opposed to arrays for a model's ports."""
    entries = data if isinstance(data, list | tuple) else [data]
    paths = [Path(entry) for entry in entries if isinstance(entry, str | os.PathLike)]
    files = (file for path in paths for file in (path, *itertools.islice(path.rglob("*"), _FILES_LOOKED_AT)))
    return any(file.suffix.lower() in _TEXT_SUFFIXES for file in files)


def read_text(sources: Sequence[Path], template: Template | None = None) -> Iterator[str]:
    """Every document in pieces, with empty lines between documents. In a folder, files of other kinds are left out."""
    gap = ""
    for source in sources:
        is_empty = True
        for document in (each for file in _files_at(source) for each in _documents(file, file == source, template)):
            is_first = True
            for piece in document:
                piece = piece.lstrip() if is_first else piece
                if words := piece.rstrip():
                    yield gap + words
                    gap, is_first, is_empty = "", False, False
                gap += piece[len(words) :]
            gap = gap if is_first else "\n\n"
        if is_empty:
            raise FileError(source, "it holds no text", _GIVE_TEXT)


def cut_passages(pieces: Iterable[str], tokenizer: Tokenizer, count: int, length: int) -> Array:
    """Up to `count` passages, evenly spread. A text with under `length` tokens gives one short passage."""
    window = _CHARACTERS_PER_TOKEN * length
    text = _thinned(pieces, max(_BLOCKS, 4 * count * window // _BLOCK))
    if len(text) > count * window:  # a corpus may be far too long to tokenize
        starts = np.linspace(0, len(text) - window, count).astype(int)
        text = "\n\n".join(text[start : start + window] for start in starts)
    ids = np.array(tokenizer.encode(text), np.int32)
    count = max(min(count, len(ids) // length), 1)
    return ids[: len(ids) // count * count].reshape(count, -1)[:, :length].copy()


def _thinned(pieces: Iterable[str], most: int) -> str:
    """At most so many blocks, at even steps through a text whose length is not known before its end."""
    kept, rest, seen, step = [], "", 0, 1
    for piece in pieces:
        rest += piece
        whole = len(rest) - len(rest) % _BLOCK
        for start in range(0, whole, _BLOCK):
            if seen % step == 0:
                kept.append(rest[start : start + _BLOCK])
            if len(kept) > most:
                kept, step = kept[::2], 2 * step
            seen += 1
        rest = rest[whole:]
    return "".join([*kept, rest])


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def _documents(file: Path, required: bool, template: Template | None) -> Iterator[Iterable[str]]:
    suffix = file.suffix.lower()
    if file.is_file() and (other := _other_kind(file)):
        if required:
            raise FileError(file, f"this is {other}", _GIVE_TEXT)
    elif suffix not in _JSON_SUFFIXES:
        yield read_pieces(file, _BLOCK)
    else:
        fields, has_text = None, False
        for number, record in enumerate(_records(file), 1):
            fields = fields or (", ".join(record) if isinstance(record, dict) else "none")
            try:
                text = template(turns) if template and (turns := turns_of(record, _text_of)) else _text_of(record)
            except TemplateRefusal as refusal:
                cause = f"the bundle's chat template does not take conversation {number} ({refusal})"
                raise FileError(file, cause, "Mend or remove it, or give its text in a field `text`.") from None
            has_text = has_text or bool(text)
            yield [text]
        if fields and not has_text and (required or suffix != ".json"):  # a data set's folder describes itself in .json
            raise FileError(file, f"its records have no field of text; their fields are {fields}", _GIVE_TEXT)


def _other_kind(file: Path) -> str | None:
    """What a file is, if not text. One that is named as text is read, so that a wrong encoding is reported."""
    with reading(file), open(file, "rb") as stream:
        head = stream.read(HEAD_BYTES)
    is_binary = b"\0" in head and file.suffix.lower() not in _TEXT_SUFFIXES
    if not is_binary and not head.startswith((b"%PDF", b"version https://git-lfs")):
        return None
    return foreign.what if (foreign := identify(head)) else "a binary file, or text that is not UTF-8"


def _records(file: Path) -> Iterator[Any]:
    """JSON values one after another. A list stands for its items, unless they are the messages of one conversation.

    From a value that spans lines on, all is read at once.
    """
    decoder, lines = json.JSONDecoder(), read_pieces(file, -1)
    for number, text in enumerate(lines):
        at = 0
        while at < len(text):
            if text[at].isspace():
                at += 1
                continue
            try:
                value, at = decoder.raw_decode(text, at)
            except json.JSONDecodeError as error:
                if error.pos >= len(text.rstrip()) and (rest := "".join(lines)):
                    text += rest
                    continue
                cause = f"line {number + error.lineno} is not JSON ({error.msg})"
                raise FileError(file, cause, "Mend or remove that line.") from None
            yield from value if isinstance(value, list) and not all(map(is_message, value)) else [value]


def _text_of(value: Any) -> str:
    """JSON can spell half of a surrogate pair, which no tokenizer takes."""
    return "\n".join(_strings(value)).replace("\r\n", "\n").encode("utf-8", "replace").decode()


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        fields = {key.lower(): entry for key, entry in value.items()}
        value = [fields.get(key) for key in _TEXT_KEYS.split()]
    if isinstance(value, list):
        yield from (text for entry in value for text in _strings(entry))
    elif isinstance(value, str) and value:
        yield value
