"""The ZIP of labels and vocabularies that may follow a model in its file."""

from __future__ import annotations

import mmap
from typing import BinaryIO

from qtool.formats.faults import EXPORT_AGAIN, Damaged, Fault, Unsupported
from qtool.formats.limits import MAX_ATTACHMENT_BYTES

_MEMBER_RECORD, _END_RECORD = b"PK\x03\x04", b"PK\x05\x06"


def read_attachments(file: BinaryIO, mapping: mmap.mmap, model_end: int) -> dict[str, bytes]:
    if mapping.find(_MEMBER_RECORD, model_end) < 0:
        return {}
    if mapping.rfind(_END_RECORD, model_end) < 0:
        raise Fault("the file is cut off within the labels or other files appended to the model", EXPORT_AGAIN)
    import zipfile  # takes longer than reading a small model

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
        raise Damaged(f"its appended ZIP is cut off or cannot be read ({error})") from error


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
