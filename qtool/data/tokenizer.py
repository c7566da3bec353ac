"""Hugging Face and SentencePiece tokenizers, from a file or from a bundle."""

from __future__ import annotations

import os
import re
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from qtool.errors import FileError
from qtool.formats.bundle import Bundle, needs_extra
from qtool.formats.output import PathLike

_FILE_NAMES = ("tokenizer.json", "tokenizer.model")
_MAX_JSON_BYTES = 1 << 28
_LONGEST_TEXT = 512  # tokens, where neither the model nor the tokenizer says; BERT and its kin have no more positions
_REMEDY = "Give --tokenizer the model's tokenizer.json, or its SentencePiece tokenizer.model."


class Tokenizer(NamedTuple):
    path: str  # for messages
    encode: Callable[[str], list[int]]  # it adds no token of its own
    decode: Callable[[Sequence[int]], str]
    id_of: Callable[[str], int | None]  # of a single token
    piece_of: Callable[[int], str | None]
    size: int
    start: int | None  # the token that it would put ahead of every text
    definition: bytes  # the same for one tokenizer, however its file is laid out


class Framed(NamedTuple):
    ids: list[int]
    mask: list[int]
    types: list[int]
    is_cut: bool


class Framer(NamedTuple):
    """A tokenizer as an encoder needs it: it marks a text or a pair, and pads and cuts it to one length."""

    path: str
    frame: Callable[[Sequence[str]], Framed]
    size: int


def read_tokenizer(path: PathLike) -> Tokenizer:
    file, content = _read(path)
    return _hugging_face(text, file) if (text := _as_json(content)) else _sentencepiece(content, file)


def read_framer(path: PathLike, length: int | None) -> Framer:
    """Without a length, nothing is padded."""
    file, content = _read(path)
    if not (text := _as_json(content)):
        cause = "it is not a tokenizer.json, and only that says which tokens mark the ends of an encoder's text"
        raise FileError(file, cause, "Write one with AutoTokenizer.from_pretrained(NAME).save_pretrained(FOLDER).")
    inner = _parsed(text, file)
    cutting, padding = inner.truncation or {}, inner.padding or {}
    inner.enable_truncation(
        length or cutting.get("max_length", _LONGEST_TEXT), direction=cutting.get("direction", "right")
    )
    inner.no_padding()
    if length:
        added = inner.get_added_tokens_decoder().items()
        named = next((id_ for id_, token in added if re.fullmatch(r"(?i)\W+pad(ding)?\W+", token.content)), 0)
        inner.enable_padding(**{"pad_id": named} | padding | {"length": length, "pad_to_multiple_of": None})

    def frame(texts: Sequence[str]) -> Framed:
        encoded = inner.encode(*texts)
        return Framed(encoded.ids, encoded.attention_mask, encoded.type_ids, bool(encoded.overflowing))

    return Framer(file, frame, inner.get_vocab_size())


def _read(path: PathLike) -> tuple[str, bytes]:
    """From a file, or from the folder that a model was exported to."""
    file = next((Path(path, name) for name in _FILE_NAMES if os.path.isfile(Path(path, name))), Path(path))
    try:
        return str(file), file.read_bytes()
    except OSError as error:
        raise FileError(path, f"it cannot be read as a tokenizer ({error.strerror})", _REMEDY) from None


def _as_json(content: bytes) -> bytes | None:
    text = content.removeprefix(b"\xef\xbb\xbf").lstrip()
    return text if text.startswith(b"{") else None


def bundled_tokenizer(bundle: Bundle) -> Tokenizer | None:
    for section in bundle.find("SP_Tokenizer"):
        return _sentencepiece(bundle.content(section), bundle.path)
    for section in bundle.find("HF_Tokenizer_Zlib"):
        try:  # the size of the JSON comes first, in eight bytes
            content = zlib.decompressobj().decompress(bundle.content(section)[8:], _MAX_JSON_BYTES)
        except zlib.error as error:
            raise _unreadable(bundle.path, error) from None
        return _hugging_face(content, bundle.path)
    return None


def _parsed(content: bytes, path: str) -> Any:
    with needs_extra("A Hugging Face tokenizer"):
        import tokenizers
    try:
        return tokenizers.Tokenizer.from_str(content.decode())
    except Exception as error:  # it raises no narrower kind
        raise _unreadable(path, error) from None


def _hugging_face(content: bytes, path: str) -> Tokenizer:
    inner = _parsed(content, path)
    inner.no_truncation()
    inner.no_padding()

    def encode(text: str) -> list[int]:
        return list(inner.encode(text, add_special_tokens=False).ids)

    marked = inner.encode("a").ids
    start = marked[0] if marked[:1] != encode("a")[:1] else None
    size, definition = inner.get_vocab_size(), inner.to_str().encode()
    return Tokenizer(
        path, encode, lambda ids: inner.decode(list(ids)), inner.token_to_id, inner.id_to_token, size, start, definition
    )


def _sentencepiece(content: bytes, path: str) -> Tokenizer:
    with needs_extra("A SentencePiece tokenizer"):
        import sentencepiece
    inner = sentencepiece.SentencePieceProcessor()
    try:
        inner.LoadFromSerializedProto(content)
    except (RuntimeError, ValueError):
        raise _unreadable(path, "it is neither JSON nor a SentencePiece model") from None
    size = inner.GetPieceSize()

    def id_of(piece: str) -> int | None:
        found = int(inner.PieceToId(piece))
        return found if inner.IdToPiece(found) == piece else None

    def decode(ids: Sequence[int]) -> str:
        return str(inner.Decode([each for each in ids if each < size]))  # models pad their vocabularies

    start = inner.bos_id() if inner.bos_id() >= 0 else None
    return Tokenizer(path, inner.Encode, decode, id_of, inner.IdToPiece, size, start, content)


def _unreadable(path: str, error: object) -> FileError:
    return FileError(path, f"the tokenizer cannot be read: {error}", _REMEDY)
