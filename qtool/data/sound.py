"""WAV files as a model's waveform input, at the model's rate."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from qtool.data.metadata import described_inputs
from qtool.data.options import MAX_SAMPLE_RATE, DataOptions
from qtool.data.ports import Entry, Port
from qtool.data.text import reading
from qtool.errors import FileError
from qtool.model import Array

# Fewer values than this are a window of features, not a waveform.
_SHORTEST = 128
_USUAL_RATE = 16000
_REMEDY = "Save it as a WAV file of 16-bit PCM."


class SoundReader:
    def __init__(self, entry: Entry, port: Port, options: DataOptions, paths: Sequence[str]) -> None:
        lengths = [length for length in (port.single[1:] if len(port.single) > 1 else port.single) if length != 1]
        if len(lengths) != 1 or 0 <= lengths[0] < _SHORTEST:
            cause = f"is sound, but {port} has shape {list(port.shape)}, which is not that of a waveform"
            raise FileError(paths[0], cause, "Compute the features as training did, and give them as arrays.")
        self._port, self._length, self._clips = port, lengths[0], {path: _measure(path) for path in paths}
        described = described_inputs(entry).get(entry.ports.index(port))
        self._rate = options.sample_rate or (described and described.sample_rate) or self._evident_rate()

    def _evident_rate(self) -> int:
        """The clips' own, if they share the usual one, or share another and most have just the input's length."""
        examples = {rate: path for path, (_, rate) in reversed(self._clips.items())}
        fitting = sum(frames == self._length for frames, _ in self._clips.values())
        if len(examples) == 1 and (_USUAL_RATE in examples or 2 * fitting > len(self._clips)):
            return next(iter(examples))
        (rate, path), *others = examples.items()
        cause = f"is at {rate:,} Hz" + "".join(f", {other} at {its:,} Hz" for its, other in others[:1])
        remedy = "Give the rate that it was trained at, as in --sample-rate 16000."
        raise FileError(path, f"{cause}, and the model does not say what rate it takes", remedy)

    @property
    def warnings(self) -> list[str]:
        found = []
        if slow := next((path for path, (_, rate) in self._clips.items() if rate < self._rate), None):
            found.append(f"Clips such as {slow} were recorded below {self._rate:,} Hz, so they lack the highest tones.")
        long = (path for path, (frames, rate) in self._clips.items() if frames * self._rate > 1.5 * self._length * rate)
        if self._length > 0 and (path := next(long, None)):
            seconds = self._length / self._rate
            found.append(
                f"Clips such as {path} are longer than {self._port}, so only their first {seconds:.3g} s count."
            )
        return found

    def read(self, path: str) -> Array:
        """One channel in -1..1, or in the whole range of an integer input. It is cut or padded with silence to fit."""
        # Twice what is needed, so that the resampler's filter does not meet the cut.
        channels, rate = _decode(path, 2 * self._length / self._rate if self._length > 0 else None)
        wave = channels.mean(1)
        if rate != self._rate:
            from scipy.signal import resample_poly

            wave = resample_poly(wave, self._rate, rate)
        if self._length > 0:
            wave = np.pad(wave[: self._length], (0, max(self._length - len(wave), 0)))
        if self._port.dtype.kind == "i":
            limits = np.iinfo(np.int8 if self._port.dtype.itemsize == 1 else np.int16)
            wave = (wave * -limits.min).round().clip(limits.min, limits.max)
        return np.asarray(wave)


def _measure(path: str) -> tuple[int, int]:
    """The number of frames, and the rate."""
    with _opened(path) as clip:
        return clip.frames, clip.samplerate


def _decode(path: str, seconds: float | None = None) -> tuple[Array, int]:
    """Frames by channels, and the rate."""
    with _opened(path) as clip:
        frames = clip.frames if seconds is None else min(clip.frames, math.ceil(seconds * clip.samplerate))
        return clip.read(frames, always_2d=True), clip.samplerate


@contextmanager
def _opened(path: str) -> Iterator[Any]:
    import soundfile

    try:
        with reading(path), open(path, "rb") as file, soundfile.SoundFile(file) as clip:
            if not clip.frames or clip.samplerate > MAX_SAMPLE_RATE:
                raise FileError(path, "holds no sound", _REMEDY)
            # As with 24 bits in four bytes, where they may lie at either end. libsndfile guesses, often wrongly.
            if "known to be broken" in clip.extra_info:
                raise FileError(path, "has a header that does not say how its bits are laid out", _REMEDY)
            yield clip
    except soundfile.LibsndfileError as error:
        raise FileError(path, f"is not a WAV file, or is damaged ({error.error_string.rstrip('.')})", _REMEDY) from None
