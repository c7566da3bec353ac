"""Watches samples as they are read: refuses what is not finite, and says what looks wrong for the model."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from qtool.data.metadata import described_inputs
from qtool.data.ports import Entry
from qtool.errors import FileError
from qtool.model import Array
from qtool.numerics.statistics import min_max

FEW_SAMPLES = 10


class Survey:
    def __init__(self, entry: Entry, count: int) -> None:
        self._entry = entry
        # Each sample writes only its own entries, so threads need no lock and their order does not matter.
        self._extremes = np.zeros((count, len(entry.ports), 2))
        self._has_many_values = np.zeros(len(entry.ports), bool)  # only ever set, by whichever thread
        self._seen = np.zeros(count, bool)

    def record(self, index: int, sample: tuple[Array, ...], name: str) -> None:
        if self._seen[index]:
            return
        for position, array in enumerate(sample):
            present = array[~np.isnan(array)] if self._entry.ports[position].takes_nan else array
            low, high = _extremes(present) if present.size else (0, 0)
            if not (math.isfinite(low) and math.isfinite(high)):
                cause = f"holds {'NaN' if math.isnan(low) else 'infinity'} for {self._entry.ports[position]}"
                raise FileError(name, cause, "Remove that sample, or mend the code that made it.")
            self._extremes[index, position] = low, high
            if array.size > 3:
                self._has_many_values[position] = True
        self._seen[index] = True

    def doubts(self, label: str, name: Callable[[int], str], read: Callable[[int], tuple[Array, ...]]) -> list[str]:
        count, seen = len(self._seen), np.flatnonzero(self._seen).tolist()
        found = []
        if count < FEW_SAMPLES:
            few = f"only {count} sample{'s are' if count > 1 else ' is'} used"
            found.append(f"{label}: {few}. A hundred or more that cover real use are much safer.")
        if constant := self._constant(seen):
            verb = "are constant, the first being" if len(constant) > 1 else "is constant:"
            found.append(f"{len(constant)} of {len(seen)} samples {verb} {name(constant[0])}. Is that real data?")
        elif len(seen) > 1 and self._all_alike(seen, read):
            found.append(f"{label}: the samples are all the same. Use samples that cover real use.")
        return found + self._contradictions(label, seen)

    def _constant(self, seen: list[int]) -> list[int]:
        """Samples with one value throughout each input. That says nothing of a state, or of an input of few values."""
        ports = enumerate(self._entry.ports)
        telling = [position for position, p in ports if not p.is_state and self._has_many_values[position]]
        low, high = self._extremes[seen][:, telling].T
        return np.array(seen)[(low == high).all(axis=0)].tolist() if telling else []

    def _all_alike(self, seen: list[int], read: Callable[[int], tuple[Array, ...]]) -> bool:
        if (self._extremes[seen] != self._extremes[seen[0]]).any():
            return False
        first = read(seen[0])
        return all(all(map(np.array_equal, first, read(index))) for index in seen[1:])

    def _contradictions(self, label: str, seen: list[int]) -> list[str]:
        found = []
        for position, described in described_inputs(self._entry).items():
            if described.range is None:
                continue
            low, high = self._extremes[seen, position, 0].min(), self._extremes[seen, position, 1].max()
            least, most = described.range
            span = most - least
            # Pixels in 0..1 for a model that takes -1..1 stay inside its range, but fill only half of it.
            narrow = described.mean is not None and high - low < 0.55 * span
            if narrow or low < least - 0.1 * span or high > most + 0.1 * span:
                found.append(
                    f"{label}: {self._entry.ports[position]} ranges from {low:.4g} to {high:.4g}, but the model's"
                    f" metadata says {least:.4g} to {most:.4g}. Check how the data was normalized."
                )
        return found


def _extremes(array: Array) -> tuple[float, float]:
    if array.dtype == np.float32:  # one pass, where NumPy takes two
        return min_max(array)
    values = np.abs(array) if array.dtype.kind == "c" else array
    return float(values.min()), float(values.max())
