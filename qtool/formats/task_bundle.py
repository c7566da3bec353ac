"""MediaPipe's `.task` bundles: a ZIP of models, other files and further bundles, each used in place."""

from __future__ import annotations

import os
import re
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, NamedTuple, TypeGuard

from qtool import formats
from qtool.errors import FileError, QtoolError
from qtool.formats.faults import EXPORT_AGAIN
from qtool.formats.files import scratch_folder
from qtool.formats.foreign import head_of
from qtool.formats.output import PathLike

if TYPE_CHECKING:
    from zipfile import ZipFile, ZipInfo

    from qtool.model import Model

FORMAT = "task"

_ALIGNMENT = 4  # of each member's content, which MediaPipe reaches with one to four zeros ahead of its header
_HEADER_BYTES, _ZIP64_BYTES, _ZIP64_FROM = 30, 20, 1 << 30
_MAX_DEPTH, _MAX_MEMBERS = 4, 1000
_MAX_EXPANSION, _SMALL_BYTES = 20, 1 << 26  # weights hardly compress


class Member(NamedTuple):
    size: int
    checksum: int
    model: Model | None


class TaskBundle(NamedTuple):
    path: str
    members: dict[str, Member]  # one within an inner bundle is named as if that were its folder

    @property
    def models(self) -> dict[str, Model]:
        return {name: member.model for name, member in self.members.items() if member.model}


def is_task_bundle(source: object) -> TypeGuard[PathLike]:
    """A ZIP archive that is padded as MediaPipe pads it, or is named as one."""
    return isinstance(source, str | os.PathLike) and _is_bundle(os.fspath(source), head_of(source))


def _is_bundle(name: str, head: bytes) -> bool:
    start = re.match(rb"(\0{0,4})PK\x03\x04", head)
    return bool(start and (start[1] or name.lower().endswith(f".{FORMAT}")))


def read_task_bundle(path: PathLike) -> TaskBundle:
    with _damage(path), open(path, "rb") as file:
        bundle = TaskBundle(os.fspath(path), dict(_read(file, os.fspath(path), "", _MAX_DEPTH)))
    if not bundle.models:
        raise FileError(path, "this ZIP archive holds no TFLite model", "Give a MediaPipe .task bundle.")
    return bundle


def _read(file: IO[bytes], path: str, prefix: str, depth: int) -> Iterator[tuple[str, Member]]:
    from zipfile import ZipFile

    room = max(_MAX_EXPANSION * file.seek(0, os.SEEK_END), _SMALL_BYTES)
    with ZipFile(file) as archive:
        entries = archive.infolist()
        if len({entry.filename for entry in entries}) < len(entries):
            raise ValueError("two members have one name")
        if not depth or len(entries) > _MAX_MEMBERS or sum(entry.file_size for entry in entries) > room:
            raise ValueError("it holds far more than a bundle does")
        for entry in entries:
            name = prefix + entry.filename
            with _extracted(archive, entry) as (copy, head):
                if _is_bundle(name, head):
                    with copy.open("rb") as inner:
                        yield from _read(inner, path, f"{name}/", depth - 1)
                else:
                    is_model = head[4:8] == b"TFL3" or name.lower().endswith(".tflite")
                    yield name, Member(entry.file_size, entry.CRC, _load(copy, f"{path}/{name}") if is_model else None)


def _load(file: Path, shown_path: str) -> Model:
    try:
        model = formats.load(file)  # the mapping outlasts the file
    except FileError as error:
        raise FileError(shown_path, error.cause, error.remedy) from None
    model.path = shown_path
    return model


def write_task_bundle(bundle: TaskBundle, replacements: Mapping[str, Path], file: IO[bytes]) -> None:
    """The same members in the same order: not compressed, aligned, and without dates, so that bytes repeat."""
    with open(bundle.path, "rb") as source:
        _write(source, "", replacements, file)


def _write(source: IO[bytes], prefix: str, replacements: Mapping[str, Path], file: IO[bytes]) -> None:
    from zipfile import ZipFile

    with ZipFile(source) as archive, ZipFile(file, "w") as packed:
        for entry in archive.infolist():
            name = prefix + entry.filename
            with _extracted(archive, entry) as (copy, head):
                content = replacements.get(name, copy)
                if _is_bundle(name, head):
                    content = copy.with_name("packed")
                    with copy.open("rb") as inner, content.open("wb") as stream:
                        _write(inner, f"{name}/", replacements, stream)
                _append(packed, file, entry.filename, content)


def _append(packed: ZipFile, file: IO[bytes], name: str, content: Path) -> None:
    from zipfile import ZipInfo

    entry, is_large = ZipInfo(name), content.stat().st_size >= _ZIP64_FROM
    entry.create_system, entry.external_attr = 3, 0o644 << 16  # otherwise it differs on Windows
    start = file.tell() + _HEADER_BYTES + len(name.encode()) + _ZIP64_BYTES * is_large
    file.write(bytes(_ALIGNMENT - start % _ALIGNMENT))
    packed.start_dir = file.tell()  # where zipfile puts the next header
    with content.open("rb") as stream, packed.open(entry, "w", force_zip64=is_large) as member:
        shutil.copyfileobj(stream, member)


@contextmanager
def _extracted(archive: ZipFile, entry: ZipInfo) -> Iterator[tuple[Path, bytes]]:
    """A scratch copy and its first bytes. Its name is not the member's, which could lead anywhere."""
    with scratch_folder() as folder:
        copy = Path(folder, "member")
        with archive.open(entry) as member, copy.open("wb") as stream:
            shutil.copyfileobj(member, stream)
        yield copy, head_of(copy)


@contextmanager
def _damage(path: PathLike) -> Iterator[None]:
    try:
        yield
    except (QtoolError, MemoryError):
        raise
    except OSError as error:
        remedy = "Check the file, and that the temporary folder (TMPDIR) has room for it."
        raise FileError(path, f"the bundle cannot be unpacked ({error.strerror or error})", remedy) from None
    except Exception as error:  # zipfile raises a dozen kinds of error for damaged archives
        raise FileError(path, f"the bundle is cut off or damaged ({error})", EXPORT_AGAIN) from None
