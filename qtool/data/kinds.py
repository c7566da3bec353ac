"""What a data file is, by its first bytes where it has telling ones and otherwise by its name."""

from __future__ import annotations

import os
import stat

from qtool.data.text import StrPath, reading
from qtool.errors import FileError

_IMAGES = ("avif", "bmp", "gif", "jfif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp")
_BY_EXTENSION = {
    "npy": "npy",
    "npz": "npz",
    "bin": "raw",
    "raw": "raw",
    "wav": "sound",
    **dict.fromkeys(_IMAGES, "image"),
}
_BY_START = {b"\x93NUMPY": "npy", b"PK\3\4": "npz", b"PK\5\6": "npz", b"\x89HDF\r\n": "HDF5"}


def kind_by_name(name: str) -> str | None:
    """For the files that hold one sample: npy, npz, raw, image or sound."""
    return _BY_EXTENSION.get(os.path.splitext(name)[1][1:].lower())


def file_kind(path: StrPath) -> str:
    """npy, npz, HDF5, raw, image, sound or text."""
    from qtool.formats.foreign import HEAD_BYTES, identify

    with reading(path):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            cause = "is a folder" if stat.S_ISDIR(mode) else "is a pipe or a device"
            raise FileError(path, f"{cause}, not a file", "Give the path of a file.")
        with open(path, "rb") as file:
            head = file.read(HEAD_BYTES)
    if kind := next((kind for mark, kind in _BY_START.items() if head.startswith(mark)), None):
        return kind
    named = kind_by_name(os.fspath(path))
    # Raw bytes can begin like anything by chance, so they are suspect only if they read as text.
    if named == "raw" and (b"\0" in head or not head.isascii()):
        return named
    if head[:4] + head[8:12] == b"RIFFWAVE":
        return "sound"
    if head[4:12] in (b"ftypavif", b"ftypavis"):
        return "image"
    foreign = identify(head)
    if foreign and foreign.what == "an image":
        return "image"
    if foreign and foreign.what != "a text file" and (named != "raw" or (foreign.remedy and not foreign.is_model)):
        remedy = None if foreign.is_model else foreign.remedy
        raise FileError(path, f"is {foreign.what}", remedy or "Give the numbers as .npy, .npz or text.")
    if named in ("npy", "npz"):
        raise FileError(path, "is not a NumPy file, despite its name", "Save it with numpy.save or numpy.savez.")
    return named or "text"
