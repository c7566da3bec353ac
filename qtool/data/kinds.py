"""What a data file is, by its first bytes where it has telling ones and otherwise by its name."""

from __future__ import annotations

import os
import stat

from qtool.data.text import StrPath, reading
from qtool.errors import FileError

_IMAGES = ("bmp", "gif", "jfif", "jpeg", "jpg", "pgm", "png", "ppm", "tif", "tiff", "webp")
_BY_EXTENSION = {"npy": "npy", "npz": "npz", "bin": "raw", "raw": "raw", **dict.fromkeys(_IMAGES, "image")}
_BY_START = {b"\x93NUMPY": "npy", b"PK\3\4": "npz", b"PK\5\6": "npz", b"\x89HDF\r\n": "HDF5"}

_FORMS = "Give .npy, .npz, .csv or .h5 data, a folder of samples or a list of files."
_FOREIGN = {
    (b"version https://git-lfs",): ("a Git LFS pointer, not the data", "Fetch the data with `git lfs pull`."),
    (b"<!doctype", b"<html"): ("a web page, not the data", "Download the raw file instead."),
    (b"\x80\2", b"\x80\3", b"\x80\4", b"\x80\5"): ("a pickle, which qtool never loads", "Save it with numpy.save."),
    (b"\x1f\x8b",): ("compressed with gzip", "Unpack it first."),
    (b"riff", b"flac", b"oggs", b"id3"): ("a sound or media file", "Save what the model takes as .npy."),
}


def kind_by_name(name: str) -> str | None:
    """For the files that hold one sample: npy, npz, raw or image."""
    return _BY_EXTENSION.get(os.path.splitext(name)[1][1:].lower())


def file_kind(path: StrPath) -> str:
    """npy, npz, HDF5, raw, image or text."""
    with reading(path):
        mode = os.stat(path).st_mode
        if not stat.S_ISREG(mode):
            cause = "is a folder" if stat.S_ISDIR(mode) else "is a pipe or a device"
            raise FileError(path, f"{cause}, not a file", "Give the path of a file.")
        with open(path, "rb") as file:
            start = file.read(64)
    if not start:
        raise FileError(path, "is empty", "Save or download it again.")
    named = kind_by_name(os.fspath(path))
    for marks, (what, remedy) in _FOREIGN.items():
        # Raw bytes and images can begin with any short mark by chance.
        if start.lstrip().lower().startswith(marks) and (named not in ("raw", "image") or len(marks[0]) > 8):
            raise FileError(path, f"is {what}", remedy)
    if start[4:8] in (b"TFL3", b"CIR0"):
        raise FileError(path, "is a model, not data", _FORMS)
    kind = next((kind for mark, kind in _BY_START.items() if start.startswith(mark)), None)
    if kind is None and named in ("npy", "npz"):
        raise FileError(path, "is not a NumPy file, despite its name", "Save it with numpy.save or numpy.savez.")
    return kind or named or "text"
