"""The samples of one signature or one sequence, in the shapes and types that the model takes."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from qtool.data.frames import Frame
from qtool.data.options import DataOptions, per_channel
from qtool.data.plausibility import Survey
from qtool.data.ports import MAX_SAMPLE_ELEMENTS, Entry, Port
from qtool.data.sources import Source
from qtool.errors import FileError
from qtool.model import Array

Sample = tuple[Array, ...]


class SampleSet:
    """Reads each sample when it is asked for, from any thread and in any order. Samples are not to be written to."""

    def __init__(self, entry: Entry, sources: list[Source], options: DataOptions) -> None:
        self.graph_index, self.feedback, self.sequence = entry.graph_index, entry.feedback, options.sequence
        self._ports, self._sources = entry.ports, sources
        self._starts = [0, *itertools.accumulate(source.rows for source in sources)]
        self._label = sources[0].label + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
        self._notes = [warning for source in sources for warning in source.warnings]
        if options.mentions_images and not any(source.frame for source in sources):
            flags = "--mean, --std, --resize and --bgr"
            self._notes.append(f"{self._label} holds no image files, so {flags} are not applied to it.")
        elif max(per_channel(options.std, 1)) < 1:
            self._notes.append("--mean and --std apply to pixels of 0..255. If yours are for 0..1, multiply by 255.")
        self._batch = self._rows_per_sample()
        self.available = self._starts[-1] // self._batch  # before --samples
        self._count = min(self.available, options.samples or self.available)
        self._note_spare_rows()
        self._survey = Survey(entry, self._count)
        self._digest = ""
        self._held: dict[int, Sample] = {}
        self[0]  # Data for another model is refused before any work starts.

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Sample]:
        return map(self.__getitem__, range(self._count))

    def __getitem__(self, index: int) -> Sample:
        index = range(self._count)[index]
        if index in self._held:
            return self._held[index]
        rows = [self._read(index * self._batch + offset) for offset in range(self._batch)]
        sample = rows[0] if self._batch == 1 else tuple(map(self._join, self._ports, zip(*rows, strict=True)))
        self._survey.record(index, sample, self.name(index))
        return sample

    def holding(self, indices: Iterable[int]) -> SampleSet:
        """A copy that keeps these samples in memory."""
        twin = copy.copy(self)
        twin._held = {index: self[index] for index in indices}
        return twin

    def name(self, index: int) -> str:
        source, row = self._locate(index * self._batch)
        return source.name(row)

    def files(self) -> list[str]:
        """The file of each sample in use, or of each entry of a fixed batch. Empty for one that has none of its own."""
        rows = map(self._locate, range(self._count * self._batch))
        return [source.name(row) if source.has_files else "" for source, row in rows]

    @property
    def frame(self) -> Frame | None:
        """None unless the samples are photos."""
        return self._sources[0].frame

    @property
    def warnings(self) -> list[str]:
        """Complete once the samples were read."""
        return self._notes + self._survey.doubts(self._label, self.name, self.__getitem__)

    def digest(self) -> str:
        """SHA-256 of the samples as the model takes them, so it is the same for every form of the same data."""
        import hashlib

        if not self._digest:
            digest = hashlib.sha256()
            for array in itertools.chain.from_iterable(self):
                digest.update(f"{array.dtype}{list(array.shape)}".encode())
                digest.update(array.data)
            self._digest = digest.hexdigest()
        return self._digest

    def _locate(self, row: int) -> tuple[Source, int]:
        position = bisect.bisect_right(self._starts, row) - 1
        return self._sources[position], row - self._starts[position]

    def _rows_per_sample(self) -> int:
        """More than 1 where the model has a fixed batch and the data holds its entries one by one."""
        for source in self._sources:
            if not source.rows:
                raise FileError(source.label, "holds no samples", "Give at least one; a few hundred are best.")
        if all(port.batch == 1 for port in self._ports):
            return 1
        first = self._sources[0].read(0)
        return max((port.batch for port, array in first.items() if port.fit(array.shape) is None), default=1)

    def _note_spare_rows(self) -> None:
        rows = self._starts[-1]
        if not self.available:
            cause = f"holds {rows} samples, but the model takes {self._batch} at a time"
            raise FileError(self._label, cause, f"Give at least {self._batch}.")
        if rows % self._batch and self._count == self.available:
            note = f"the last {rows % self._batch} of {rows} samples do not fill a batch of {self._batch}"
            self._notes.append(f"{self._label}: {note}, and are left out.")

    def _read(self, index: int) -> Sample:
        source, position = self._locate(index)
        row, name = source.read(position), source.name(position)
        return tuple(self._conform(port, row[port], name) if port in row else port.zeros() for port in self._ports)

    def _conform(self, port: Port, array: Array, name: str) -> Array:
        if self._batch == 1:
            shape = port.fit(array.shape)
        else:
            shape = port.fit_row(array.shape) if port.batch == self._batch else None
        if shape is None:
            raise port.misfit(name, array.shape)
        if array.size > MAX_SAMPLE_ELEMENTS:
            raise FileError(name, f"is over the limit of {MAX_SAMPLE_ELEMENTS:,} values", "Use smaller samples.")
        return np.require(port.convert(array.reshape(shape), name), requirements=("C", "A"))

    def _join(self, port: Port, rows: tuple[Array, ...]) -> Array:
        if rows[0].ndim == len(port.shape):
            return rows[0]  # the zeros of a state that was left out
        if len({row.shape for row in rows}) > 1:
            cause = f"the samples of one batch for {port} differ in shape"
            raise FileError(self._label, cause, "Pad them to one shape.")
        return np.stack(rows)
