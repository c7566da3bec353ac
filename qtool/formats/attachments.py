"""The ZIP of labels and vocabularies that may follow a model in its file."""

from __future__ import annotations

import mmap
from typing import BinaryIO

from qtool.formats.faults import EXPORT_AGAIN, Damaged, Fault, Unsupported
from qtool.formats.limits import MAX_ATTACHMENT_BYTES

_END_RECORD, _END_RECORD_BYTES, _MAX_COMMENT_BYTES = b"PK\x05\x06", 22, 0xFFFF
_MEMBER_RECORD = b"PK\x03\x04"


def read_attachments(file: BinaryIO, mapping: mmap.mmap) -> dict[str, bytes]:
    # Most models have none, and importing zipfile takes longer than reading them.
    if not _ends_in_archive(mapping):
        return {}
    import zipfile

    try:
        with zipfile.ZipFile(file) as archive:
            members = archive.infolist()
            if (size := sum(member.file_size for member in members)) > MAX_ATTACHMENT_BYTES:
                raise Unsupported.beyond(f"{size:,} bytes of appended files", MAX_ATTACHMENT_BYTES)
            if any(member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED) for member in members):
                raise Damaged("its appended files are compressed in a way that no runtime reads")
            # A read of the declared size expands no more than that, whatever the member really holds.
            return {member.filename: archive.open(member).read(member.file_size) for member in members}
    except Fault:
        raise
    except Exception as error:  # zipfile raises a dozen kinds of error for damaged archives
        raise Damaged(f"its appended ZIP cannot be read ({error})") from error


def require_no_partial_archive(mapping: mmap.mmap, model_end: int) -> None:
    if mapping[model_end : model_end + 64].lstrip(b"\0").startswith(_MEMBER_RECORD):
        raise Fault("the file is cut off within the labels or other files appended to the model", EXPORT_AGAIN)


def append_attachments(file: BinaryIO, attachments: dict[str, bytes]) -> int:
    """Stored without compression, which on-device readers need, and without dates, so that bytes repeat."""
    import zipfile

    start = file.tell()
    with zipfile.ZipFile(file, "w") as archive:
        for name, content in attachments.items():
            member = zipfile.ZipInfo(name)
            member.create_system = 3  # otherwise it differs on Windows
            archive.writestr(member, content)
    return file.tell() - start


def _ends_in_archive(mapping: mmap.mmap) -> bool:
    start = mapping.rfind(_END_RECORD, max(len(mapping) - _END_RECORD_BYTES - _MAX_COMMENT_BYTES, 0))
    end = start + _END_RECORD_BYTES
    return start >= 0 and end + int.from_bytes(mapping[end - 2 : end], "little") == len(mapping)
