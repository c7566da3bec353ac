"""Names what a file really is from its first bytes, for the message that refuses it."""

from __future__ import annotations

import os
import re
from typing import NamedTuple, TypeGuard

HEAD_BYTES = 1024
BUNDLE_MAGIC = b"LITERTLM"


class Foreign(NamedTuple):
    what: str  # follows "this is"
    remedy: str | None = None  # None where it depends on what the caller wanted
    is_model: bool = False
    is_certain: bool = True  # False where a damaged model, or a few raw bytes, could look the same


_TO_TFLITE = "Convert it to TFLite first, with {}."
_FROM_KERAS = _TO_TFLITE.format("tf.lite.TFLiteConverter")
_FROM_TORCH = _TO_TFLITE.format("litert-torch")
_FOR_BUNDLES = "Give its path to quantize, compare, inspect, check or explore, or unpack it with {}."
_UNPACK = "Unpack it, and give the file inside."
_ONNX = Foreign("an ONNX model", "Convert it to TFLite first, with `qtool convert`.", True)

# The first pattern that matches at the start of the file wins.
_SIGNATURES = (
    (rb"\Z", Foreign("an empty file", "Download or export it again.")),
    (rb"....TFL3", Foreign("a TFLite model", is_model=True)),
    (rb"....CIR0", Foreign("a Circle model", is_model=True)),
    (
        rb"version https://git-lfs",
        Foreign("a Git LFS pointer, not the file itself", "Fetch it with: git lfs pull", is_certain=False),
    ),
    (rb"(\.\./|/)*(\.git/)?annex/objects/", Foreign("a git-annex pointer", "Fetch the file with: git annex get")),
    (
        rb"(?i)(\xef\xbb\xbf)?\s*<(!doctype html|html|head|body|!--|\?xml)",
        Foreign("a web page", "Download the file itself, from its raw or direct link."),
    ),
    (rb"....ET\d\d", Foreign("an ExecuTorch program", "Export the original model with litert-torch.", True)),
    (rb"....ORTM", Foreign("an ONNX Runtime model", _TO_TFLITE.format("onnx2tf, from its ONNX original"), True)),
    (BUNDLE_MAGIC, Foreign("a LiteRT-LM bundle", _FOR_BUNDLES.format("litert-lm-builder"), True)),
    (rb"GGUF", Foreign("a GGUF model", "Export the original model with litert-torch.", True)),
    (rb'.{4}\0{4}\{\s*"', Foreign("a safetensors file of weights", _FROM_TORCH, True)),
    (rb"\x93NUMPY", Foreign("a NumPy array")),
    (rb"PK\x03\x04.{26}[^\0]{0,200}?\.npy", Foreign("a NumPy archive")),
    (rb"PK\x03\x04.{26}(metadata\.json|config\.json|model\.weights)", Foreign("a Keras model", _FROM_KERAS, True)),
    (rb"PK\x03\x04.{26}[^\0]{0,200}?(\.pkl|/version|/data/)", Foreign("a PyTorch file", _FROM_TORCH, True)),
    (rb"\0{1,4}PK\x03\x04", Foreign("a MediaPipe bundle", _FOR_BUNDLES.format("unzip"), True)),
    (rb"PK\x03\x04", Foreign("a ZIP archive", _UNPACK)),
    (rb"\x1f\x8b|BZh\d|\xfd7zXZ|7z\xbc\xaf|\x28\xb5\x2f\xfd|.{257}ustar", Foreign("an archive", _UNPACK)),
    (rb"\x89HDF\r\n", Foreign("an HDF5 file, such as a Keras model", _FROM_KERAS)),
    (rb"\x80[\x02-\x05]", Foreign("a Python pickle, which qtool never opens", is_certain=False)),
    (rb"\x08\x01\x12.{1,5}?\x0a", Foreign("a TensorFlow SavedModel", _FROM_KERAS, True)),
    (rb"\x08[\x01-\x10][\x12\x1a\x22\x28\x3a]", _ONNX),
    (rb"\x0a.{1,3}\x0a.{1,120}?\x12(\x0bPlaceholder|\x05Const)", Foreign("a TensorFlow graph", _FROM_KERAS, True)),
    (rb"\x89PNG|\xff\xd8\xff|GIF8|RIFF....WEBP", Foreign("an image")),
    (rb"%PDF", Foreign("a PDF document")),
    (rb"\0+\Z", Foreign("a file that starts with nothing but zeros", "Download or export it again.", is_certain=False)),
    (rb'\s*(\{\s*"|\[\s*\{)', Foreign("a JSON file")),
    (rb"[^\0-\x08\x0e-\x1f]+\Z", Foreign("a text file", is_certain=False)),
)


def is_model_file(path: str) -> bool:
    return head_of(path)[4:8] in (b"TFL3", b"CIR0")


def is_onnx(source: object) -> TypeGuard[str | os.PathLike[str]]:
    """Protobuf has no identifier, so the extension counts for a file that is not known to be something else."""
    if not isinstance(source, str | os.PathLike) or not (head := head_of(source)):
        return False
    foreign = identify(head)
    return foreign is _ONNX or (foreign is None and os.fspath(source).lower().endswith(".onnx"))


def head_of(path: str | os.PathLike[str]) -> bytes:
    """Empty for whatever cannot be read, which is left for `formats.load` to explain."""
    if not os.path.isfile(path) or not os.access(path, os.R_OK):
        return b""
    with open(path, "rb") as file:
        return file.read(HEAD_BYTES)


def identify(head: bytes) -> Foreign | None:
    """`head` is the first HEAD_BYTES of the file, or all of a shorter one."""
    return next((foreign for pattern, foreign in _SIGNATURES if re.match(pattern, head, re.DOTALL)), None)
