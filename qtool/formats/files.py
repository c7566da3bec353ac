"""Loads and saves model files, and gives every fault its file's name."""

from __future__ import annotations

import io
import mmap
import os
import stat
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import BinaryIO

from qtool.errors import FileError, UsageError
from qtool.formats.attachments import append_attachments, read_attachments
from qtool.formats.decoder import Decoder
from qtool.formats.faults import EXPORT_AGAIN, Fault
from qtool.formats.foreign import HEAD_BYTES, identify
from qtool.formats.narrowing import narrowed_through_int8
from qtool.formats.output import PathLike, atomic_output, require_distinct
from qtool.formats.portability import require_portable
from qtool.formats.reader import read_model
from qtool.formats.schema import DIALECTS, Dialect
from qtool.formats.staleness import remember_structure
from qtool.formats.validation import validate
from qtool.formats.writer import write_model
from qtool.model import Model

_GIVE_A_MODEL = "Give a .tflite or .circle file."


def load(path: PathLike) -> Model:
    """Reads and validates a TFLite or Circle model. Its weights stay in the file, which must not change meanwhile."""
    _require_path(path)
    try:
        _require_file(path)
        with open(path, "rb") as file:
            model = _read(file)
    except OSError as error:
        raise FileError(path, f"it cannot be read ({error.strerror})", "Check the path and its permissions.") from error
    except Fault as fault:
        raise FileError(path, fault.cause, fault.remedy) from None
    model.path = os.fspath(path)
    return model


def save(model: Model, path: PathLike) -> int:
    """Writes a model whole or not at all, in the format that the extension names. Returns the file's size."""
    if not isinstance(model, Model):
        raise UsageError(f"save takes a Model first, as in save(result.model, path), not {type(model).__name__}.")
    _require_path(path)
    require_distinct(path, model.path)
    require_model_name(path)
    with atomic_output(path) as temporary, temporary.open("wb") as file:
        return write(model, file, format_for(path, model.format))


def write(model: Model, file: BinaryIO, format: str) -> int:
    """Writes a model to the start of an open file, and returns the number of bytes."""
    if (model.format, format) == ("circle", "tflite"):
        model = narrowed_through_int8(model)
    try:
        require_portable(model, DIALECTS[format])
        size = write_model(model, file, DIALECTS[format])
    except Fault as fault:
        raise FileError(model.path, fault.cause, fault.remedy) from None
    if model.attachments:
        size += append_attachments(file, model.attachments)
    file.flush()
    return size


def write_scratch(model: Model, path: Path, format: str | None = None) -> Path:
    """To a path of qtool's own, which needs none of the care of `save`. The format is the model's unless given."""
    with path.open("wb") as file:
        write(model, file, format or model.format)
    return path


@contextmanager
def scratch_folder() -> Iterator[Path]:
    """Windows cannot remove a file that is still mapped, and that must not fail a command."""
    with tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextmanager
def scratch_file(model: Model) -> Iterator[Path]:
    """Holds the model, under its format's extension, which some runtimes go by."""
    with scratch_folder() as folder:
        yield write_scratch(model, folder / f"model.{model.format}")


def size_of(model: Model) -> int:
    """Of its file. A ZIP's size comes from the file's position, which the null device does not keep."""
    appended = append_attachments(io.BytesIO(), model.attachments) if model.attachments else 0
    with open(os.devnull, "wb") as nowhere:
        return write(replace(model, attachments={}), nowhere, model.format) + appended


def format_for(path: PathLike, default: str) -> str:
    extension = Path(path).suffix.lower().removeprefix(".")
    return extension if extension in DIALECTS else default


def require_model_name(path: PathLike) -> None:
    """Refuses an extension that promises something other than a bare model."""
    extension = Path(path).suffix.lower()
    if extension in (".c", ".cc", ".cpp", ".cxx", ".h", ".hpp"):
        raise UsageError(f"{path} would not be source code. Write a model, then run `qtool convert` to make a .cc.")
    if extension in (".litertlm", ".task"):
        raise UsageError(
            f"{path} would be a bare model, without the tokenizer and metadata of a bundle. "
            "Name it .tflite, or give `qtool quantize` the bundle that the model came from."
        )


def _require_path(path: object) -> None:
    if not isinstance(path, str | os.PathLike):
        raise UsageError(f"A model file is given by its path, not as {type(path).__name__}.")


def _require_file(path: PathLike) -> None:
    mode = os.stat(path).st_mode
    if stat.S_ISDIR(mode) and Path(path, "saved_model.pb").exists():
        raise Fault("this is a TensorFlow SavedModel", "Convert it to TFLite first, with tf.lite.TFLiteConverter.")
    if stat.S_ISDIR(mode):
        raise Fault("this is a folder", _GIVE_A_MODEL)
    if not stat.S_ISREG(mode):
        raise Fault("this is a pipe or a device", "Save the model to a file first.")


def _read(file: BinaryIO) -> Model:
    _dialect_of(file.read(HEAD_BYTES))  # an empty file cannot be mapped
    return read_mapped(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ), file)


def read_mapped(mapping: mmap.mmap, file: BinaryIO | None = None) -> Model:
    """`file` is given if the model fills it. Only then can it have attachments."""
    decoder = Decoder(mapping)
    try:
        model = read_model(decoder, _dialect_of(mapping[:HEAD_BYTES]))
    except struct.error:
        cause = f"the file is cut off or damaged: the model goes on past its {len(mapping):,} bytes"
        raise Fault(cause, EXPORT_AGAIN) from None
    finally:
        decoder.close()
    if file:
        model.attachments = read_attachments(file, mapping, decoder.end)
    validate(model)
    remember_structure(model)
    return model


def _dialect_of(head: bytes) -> Dialect:
    for dialect in DIALECTS.values():
        if head[4:8] == dialect.identifier:
            return dialect
    if foreign := identify(head):
        raise Fault(f"this is not a TFLite or Circle model, but {foreign.what}", foreign.remedy or _GIVE_A_MODEL)
    raise Fault("this is not a TFLite or Circle model: bytes 4 to 7 are neither TFL3 nor CIR0", _GIVE_A_MODEL)
