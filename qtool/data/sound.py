"""WAV files as a model's waveform input."""

from __future__ import annotations

import math
import struct

import numpy as np

from qtool.data.ports import Port
from qtool.data.text import reading
from qtool.errors import FileError
from qtool.model import Array

# Fewer values than this are a window of features, not a waveform.
_SHORTEST = 128
_INTEGERS, _FLOATS, _EXTENSIBLE = 1, 3, 0xFFFE


def read_waveform(port: Port, path: str) -> Array:
    """One channel in -1..1, or in the whole range of an integer input. It is cut or padded with silence to fit."""
    lengths = [length for length in (port.single[1:] if len(port.single) > 1 else port.single) if length != 1]
    if len(lengths) != 1 or 0 <= lengths[0] < _SHORTEST:
        cause = f"is sound, but {port} has shape {list(port.shape)}, which is not that of a waveform"
        raise FileError(path, cause, "Compute the features as training did, and give them as arrays.")
    wave = _decode(path)[0].mean(1)
    if lengths[0] > 0:
        wave = np.pad(wave[: lengths[0]], (0, max(lengths[0] - len(wave), 0)))
    if port.dtype.kind == "i":
        limits = np.iinfo(np.int8 if port.dtype.itemsize == 1 else np.int16)
        return np.asarray((wave * -limits.min).round().clip(limits.min, limits.max))
    return np.asarray(wave)


def doubts_about(port: Port, paths: list[str]) -> list[str]:
    """A model does not say what rate it was trained at, so all that can be done is to name an unusual one."""
    clips = [(len(values), rate) for values, rate in map(_decode, paths)]
    rates, length = sorted({rate for _, rate in clips}), abs(math.prod(port.single)) // port.batch
    doubts = []
    if rates != [16000]:
        listed = " and ".join(f"{rate:,}" for rate in rates)
        doubts.append(f"Clips such as {paths[0]} are at {listed} Hz and are not resampled. Use the model's own rate.")
    if -1 not in port.single and any(frames > 1.5 * length for frames, _ in clips):
        doubts.append(f"Clips such as {paths[0]} are longer than {port}, so only their first {length:,} values count.")
    return doubts


def _decode(path: str) -> tuple[Array, int]:
    """Frames by channels, and the rate. The standard library's reader refuses floats, which audio editors write."""
    with reading(path), open(path, "rb") as file:
        content = file.read()
    chunks, at = {}, 12
    while content[:4] + content[8:12] == b"RIFFWAVE" and at + 8 <= len(content):
        name, size = struct.unpack_from("<4sI", content, at)
        chunks[name] = content[at + 8 : at + 8 + size]
        at += 8 + size + size % 2
    remedy = "Save it as a WAV file of 16-bit PCM."
    if len(header := chunks.get(b"fmt ", b"")) < 16 or not (data := chunks.get(b"data")):
        raise FileError(path, "is not a WAV file, or holds no sound", remedy)
    coding, channels, rate, _, _, bits = struct.unpack_from("<HHIIHH", header)
    coding = int.from_bytes(header[24:26], "little") if coding == _EXTENSIBLE else coding
    width = bits // 8
    if not channels or width not in {_INTEGERS: (1, 2, 3, 4), _FLOATS: (4, 8)}.get(coding, ()):
        raise FileError(path, "is compressed sound", remedy)
    codes = np.frombuffer(data, np.uint8, len(data) - len(data) % (width * channels)).reshape(-1, width)
    if coding == _FLOATS:
        values = codes.view(f"<f{width}").astype(np.float64)
    elif width == 1:
        values = codes / 128 - 1
    else:
        values = np.pad(codes, ((0, 0), (4 - width, 0))).view("<i4") / 2**31
    return values.reshape(-1, channels), rate
