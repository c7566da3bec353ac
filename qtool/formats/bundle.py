"""LiteRT-LM bundles: a FlatBuffer header, then sections that hold models, a tokenizer and metadata.

The header is read with litert-lm-builder, and then edited in place. Its builder would rewrite the metadata, and stamp
every file with the time.
"""

from __future__ import annotations

import mmap
import os
import shutil
import struct
import tempfile
import uuid
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, TypeGuard

from qtool.errors import FileError, MissingExtraError
from qtool.formats.faults import EXPORT_AGAIN, Fault
from qtool.formats.files import read_mapped
from qtool.formats.foreign import BUNDLE_MAGIC, head_of
from qtool.formats.output import PathLike
from qtool.model import Model

FORMAT = "litertlm"
MODEL = "TFLiteModel"

_PREFIX = struct.Struct("<8s3I4xQ")  # the magic, the version, and where the header ends
_BEGIN_SLOT, _END_SLOT = 6, 8  # in a section's vtable; the bindings have no setters
_MAJOR_VERSION = 1
_ALIGNMENT = 1 << 14
_MAX_HEADER_BYTES = 1 << 20


class Section(NamedTuple):
    kind: str  # as the header's schema names it, such as TFLiteModel or SP_Tokenizer
    role: str  # of a model, such as prefill_decode or embedder; empty where the header gives none
    start: int
    size: int


class Bundle(NamedTuple):
    path: str
    version: tuple[int, ...]
    header: bytes
    identity: bytes  # the UUID in the header, or empty
    sections: list[Section]

    def find(self, kind: str) -> list[Section]:
        return [section for section in self.sections if section.kind == kind]

    def content(self, section: Section) -> bytes:
        with open(self.path, "rb") as file:
            file.seek(section.start)
            return file.read(section.size)

    def load(self, section: Section) -> Model:
        """A model whose weights stay in the bundle's file."""
        try:
            model = read_mapped(self._mapped(section))
        except Fault as fault:
            raise FileError(
                self.path, f"in section {self.sections.index(section)}, {fault.cause}", fault.remedy
            ) from None
        model.path, model.is_bundled = self.path, True
        return model

    def _mapped(self, section: Section) -> mmap.mmap:
        if section.start % mmap.ALLOCATIONGRANULARITY == 0:
            with open(self.path, "rb") as file:
                return mmap.mmap(file.fileno(), section.size, access=mmap.ACCESS_READ, offset=section.start)
        with tempfile.TemporaryFile() as copy:  # Windows, and Linux with large pages, map only at multiples of 64 KiB
            self.copy_out(section, copy)
            copy.flush()
            return mmap.mmap(copy.fileno(), 0, access=mmap.ACCESS_READ)

    def copy_out(self, section: Section, target: BinaryIO) -> None:
        with open(self.path, "rb") as file:
            file.seek(section.start)
            for done in range(0, section.size, 1 << 22):
                target.write(file.read(min(1 << 22, section.size - done)))


@contextmanager
def needs_extra(purpose: str) -> Iterator[None]:
    """Goes around the import of a package that language models need."""
    try:
        yield
    except ImportError:
        raise MissingExtraError.of_package("'tflite-qtool[lm]'", purpose) from None


def is_bundle(source: object) -> TypeGuard[PathLike]:
    """By its first bytes. Whatever cannot be read is left for `formats.load` to explain."""
    return isinstance(source, str | os.PathLike) and head_of(source).startswith(BUNDLE_MAGIC)


def read_bundle(path: PathLike) -> Bundle:
    def damaged(detail: str) -> FileError:
        return FileError(path, f"the bundle is cut off or damaged: {detail}", EXPORT_AGAIN)

    schema, size = _schema(path), os.path.getsize(path)
    with open(path, "rb") as file:
        _, *version, header_end = _PREFIX.unpack(file.read(_PREFIX.size).ljust(_PREFIX.size, b"\xff"))
        if not _PREFIX.size < header_end <= min(size, _MAX_HEADER_BYTES):
            raise damaged(f"its header does not end within its {size:,} bytes")
        header = file.read(header_end - _PREFIX.size)
    if version[0] != _MAJOR_VERSION:
        raise FileError(path, f"the bundle has version {version[0]} of the format", "It needs a newer qtool.")
    kinds = {number: name for name, number in vars(schema.AnySectionDataType).items() if name[0].isupper()}
    try:
        sections = [
            Section(kinds.get(each.DataType(), "unknown"), _role(each), each.BeginOffset(), _size(each))
            for each in _entries(schema, header)
        ]
        identity = _identity(schema, header)
    except Exception:  # the bindings check nothing, and fail in any way on a wrong offset
        raise damaged("its header cannot be read") from None
    end = header_end
    for section in sorted(sections, key=lambda each: (each.start, each.size)):
        number = sections.index(section)
        if section.start < end or section.start % _ALIGNMENT or section.size < (section.kind == MODEL):
            raise damaged(f"section {number} is not where a section can be")
        if (end := section.start + section.size) > size:
            raise damaged(f"section {number} ends at byte {end:,}, and the file has {size:,}")
    if not any(section.kind == MODEL for section in sections):
        raise FileError(path, "the bundle holds no TFLite model", "Give the bundle that the export wrote.")
    return Bundle(os.fspath(path), tuple(version), header, identity, sections)


def bundle_size(bundle: Bundle, model_sizes: Mapping[Section, int]) -> int:
    """Of what `write_bundle` would write, if the models had these sizes."""
    *others, last = (model_sizes.get(section, section.size) for section in bundle.sections)
    return _aligned(_PREFIX.size + len(bundle.header)) + sum(map(_aligned, others)) + last


def write_bundle(bundle: Bundle, models: Mapping[Section, Path], file: BinaryIO) -> None:
    """Writes `bundle` with these files in place of its sections. Every other section is kept byte for byte."""
    header = bytearray(_with_new_identity(bundle, models))
    end = _PREFIX.size + len(header)
    for section, entry in zip(bundle.sections, _entries(_schema(bundle.path), bundle.header), strict=True):
        start = file.seek(_aligned(end))
        if section in models:
            with models[section].open("rb") as source:
                shutil.copyfileobj(source, file)
        else:
            bundle.copy_out(section, file)
        end = file.tell()
        for slot, offset in ((_BEGIN_SLOT, start), (_END_SLOT, end)):
            struct.pack_into("<Q", header, entry._tab.Pos + entry._tab.Offset(slot), offset)
    file.truncate(end)
    file.seek(0)
    file.write(_PREFIX.pack(BUNDLE_MAGIC, *bundle.version, _PREFIX.size + len(header)) + header)


def _with_new_identity(bundle: Bundle, models: Mapping[Section, Path]) -> bytes:
    """Other weights are another bundle, so it gets another UUID. That follows from them, so that bytes repeat."""
    import hashlib

    digest = hashlib.sha256(bundle.identity)
    for path in models.values():
        with path.open("rb") as source:
            digest.update(hashlib.file_digest(source, "sha256").digest())
    renewed = str(uuid.UUID(bytes=digest.digest()[:16], version=4)).encode()
    return bundle.header.replace(bundle.identity, renewed) if len(renewed) == len(bundle.identity) else bundle.header


def _schema(path: PathLike) -> Any:
    with needs_extra(f"{os.fspath(path)} is a LiteRT-LM bundle, which"):
        from litert_lm_builder import litertlm_header_schema_py_generated
    return litertlm_header_schema_py_generated


def _entries(schema: Any, header: bytes) -> list[Any]:
    table = schema.LiteRTLMMetaData.GetRootAs(header).SectionMetadata()
    return [table.Objects(index) for index in range(table.ObjectsLength())]


def _size(entry: Any) -> int:
    return int(entry.EndOffset() - entry.BeginOffset())


def _role(entry: Any) -> str:
    from litert_lm_builder.litertlm_peek import get_model_type

    return str(get_model_type(entry) or "").lower().removeprefix("tf_lite_")


def _identity(schema: Any, header: bytes) -> bytes:
    from litert_lm_builder.litertlm_peek import kvp_to_dict

    table = schema.LiteRTLMMetaData.GetRootAs(header).SystemMetadata()
    pairs = (kvp_to_dict(table.Entries(index)) for index in range(table.EntriesLength() if table else 0))
    return next((str(pair["value"]).encode() for pair in pairs if pair["key"] == "uuid"), b"")


def _aligned(offset: int) -> int:
    return offset + -offset % _ALIGNMENT
