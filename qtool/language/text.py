"""Reads text as users keep it, and cuts it into passages of tokens."""

from __future__ import annotations

import codecs
import itertools
import json
import os
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qtool.errors import FileError, UsageError
from qtool.formats.foreign import HEAD_BYTES, identify
from qtool.language.tokenizer import Tokenizer
from qtool.model import Array

_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_TEXT_SUFFIXES = (".txt", ".text", ".md", ".rst", *_JSON_SUFFIXES)
# The usual fields of data sets, in the order in which they are joined.
_TEXT_KEYS = """system instruction input context prompt question text content value messages conversations
    output response completion answer"""
_GIVE_TEXT = "A language model takes text: a file, a folder of files, or JSON Lines with a field `text`."
# Several times what any tokenizer needs, so that a window of characters always fills a passage.
_CHARACTERS_PER_TOKEN = 16
_FILES_LOOKED_AT = 100  # to tell what a folder holds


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


def read_text(sources: Sequence[Path]) -> str:
    """Every document, with an empty line after each. In a folder, files that are not text are passed over."""
    documents = []
    for source in sources:
        found = [
            each for file in _files_at(source) for each in _documents(file, required=file == source) if each.strip()
        ]
        if not found:
            raise FileError(source, "it holds no text", _GIVE_TEXT)
        documents += found
    return "\n\n".join(document.replace("\r\n", "\n").strip() for document in documents)


def cut_passages(text: str, tokenizer: Tokenizer, count: int, length: int) -> Array:
    """Up to `count` passages, evenly spread. A text with under `length` tokens gives one short passage."""
    window = _CHARACTERS_PER_TOKEN * length
    if len(text) > count * window:  # a corpus may be far too long to tokenize
        starts = np.linspace(0, len(text) - window, count).astype(int)
        text = "\n\n".join(text[start : start + window] for start in starts)
    ids = np.array(tokenizer.encode(text), np.int32)
    count = max(min(count, len(ids) // length), 1)
    return ids[: len(ids) // count * count].reshape(count, -1)[:, :length].copy()


def _files_at(path: Path) -> list[Path]:
    if not path.is_dir():
        return [path]
    files = sorted(file for file in path.rglob("*") if file.is_file())
    return [file for file in files if not any(part.startswith(".") for part in file.relative_to(path).parts)]


def _documents(file: Path, required: bool) -> list[str]:
    try:
        content = file.read_bytes()
    except OSError as error:
        raise FileError(file, f"it cannot be read ({error.strerror})", "Check the path and its permissions.") from None
    if content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        text = content.decode("utf-16", "replace")
    elif b"\0" in content or content.startswith((b"%PDF", b"version https://git-lfs")):
        if required:
            foreign = identify(content[:HEAD_BYTES])
            raise FileError(file, f"this is {foreign.what if foreign else 'a binary file'}", _GIVE_TEXT)
        return []
    else:
        try:
            text = content.decode("utf-8-sig")
        except UnicodeDecodeError:  # as Windows saves it
            text = content.decode("cp1252", "replace")
    if file.suffix.lower() not in _JSON_SUFFIXES:
        return [text]
    records = _records(text, file)
    documents = ["\n".join(_strings(record)) for record in records]
    if required and records and not any(documents):
        fields = ", ".join(records[0]) if isinstance(records[0], dict) else "none"
        raise FileError(file, f"its records have no field of text; their fields are {fields}", _GIVE_TEXT)
    # JSON can spell half of a surrogate pair, which no tokenizer takes.
    return [document.encode("utf-8", "replace").decode() for document in documents]


def _records(text: str, file: Path) -> list[Any]:
    """JSON values one after another, however they are spread over lines. A list stands for its items."""
    decoder, records, at = json.JSONDecoder(), [], 0
    while at < len(text):
        if text[at].isspace():
            at += 1
            continue
        try:
            value, at = decoder.raw_decode(text, at)
        except json.JSONDecodeError as error:
            raise FileError(
                file, f"line {error.lineno} is not JSON ({error.msg})", "Mend or remove that line."
            ) from None
        records += value if isinstance(value, list) else [value]
    return records


def _strings(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        fields = {key.lower(): entry for key, entry in value.items()}
        value = [fields.get(key) for key in _TEXT_KEYS.split()]
    if isinstance(value, list):
        yield from (text for entry in value for text in _strings(entry))
    elif isinstance(value, str) and value:
        yield value
