"""Labels, lined up with the samples."""

from __future__ import annotations

import hashlib
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from qtool.data import SampleSet
from qtool.data.frames import Frame
from qtool.errors import UsageError
from qtool.model import Array


class Labels:
    """The truth of each sample, in the form that its task takes."""

    def __init__(
        self,
        sets: Sequence[SampleSet],
        truth: Callable[[int], Any],
        content: Iterable[Array | bytes],
        warnings: Sequence[str] = (),
    ) -> None:
        """`truth` counts the samples through all the sets. `content` is what the digest is taken of."""
        self._starts = dict(zip(sets, itertools.accumulate(map(len, sets), initial=0), strict=False))
        self._truth, self.warnings = truth, list(warnings)
        digest = hashlib.sha256()
        for piece in content:
            digest.update(piece if isinstance(piece, bytes) else piece.tobytes())
        self.digest = digest.hexdigest()

    def of(self, samples: SampleSet, index: int) -> Any:
        """None for the samples of another signature."""
        return self._truth(self._starts[samples] + index) if samples in self._starts else None


def photos_of(sets: Sequence[SampleSet], labels: Any, kinds: str) -> tuple[str, list[str], Frame, int]:
    """For labels that go by name: their path, the photos, how those fill the input, and how many make a sample."""
    if not isinstance(labels, str | os.PathLike):
        raise UsageError(f"labels must be the path of {kinds}, not {type(labels).__name__}.")
    files = [file for samples in sets for file in samples.files()]
    if not all(files) or not (frame := sets[0].frame):
        raise UsageError(f"--labels {labels} are matched to photos by name, so give the data as a folder of photos.")
    return os.fspath(labels), files, frame, len(files) // sum(map(len, sets))
