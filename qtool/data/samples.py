"""The samples of one signature or one sequence, in the shapes and types that the model takes."""

from __future__ import annotations

import bisect
import copy
import itertools
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property

import numpy as np

from qtool.data.frames import Frame
from qtool.data.options import DataOptions
from qtool.data.plausibility import Survey
from qtool.data.ports import MAX_SAMPLE_ELEMENTS, Entry, Port
from qtool.data.sources import Source, scattered
from qtool.data.token_inputs import IDS, MASK, real_tokens, role_of, takes_sentences
from qtool.errors import FileError
from qtool.model import Array
from qtool.operators import Trait, has_trait
from qtool.transforms.joins import head_of

Sample = tuple[Array, ...]

_LISTED_COLUMNS = 12


class SampleSet:
    """Reads each sample when it is asked for, from any thread and in any order. Samples are not to be written to."""

    def __init__(self, entry: Entry, sources: list[Source], options: DataOptions) -> None:
        self.graph_index, self.feedback, self.sequence = entry.graph_index, entry.feedback, options.sequence
        self._entry, self._ports, self._sources = entry, entry.ports, sources
        self._starts = [0, *itertools.accumulate(source.rows for source in sources)]
        self._label = sources[0].label + (f" and {len(sources) - 1} more" if len(sources) > 1 else "")
        self._notes = [warning for source in sources for warning in source.warnings]
        self.paths, self.is_open_ended = [source.label for source in sources], sources[-1].is_open_ended
        self.row_count, self._batch = self._starts[-1], self._rows_per_sample()  # before --samples
        self.rows = self._choose_rows(options.samples)  # where in the data those in use are
        self._count = len(self.rows) // self._batch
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
        rows = [self._read(row) for row in self.rows[index * self._batch : (index + 1) * self._batch]]
        sample = rows[0] if self._batch == 1 else tuple(map(self._join, self._ports, zip(*rows, strict=True)))
        self._survey.record(index, sample, self.name(index))
        return sample

    def real_tokens(self, index: int) -> Array | None:
        """[batch, tokens]: which positions of a text model's sample are no padding."""
        return real_tokens(*(self[index][port] for port in self._token_ports)) if self._token_ports else None

    def without_padding(self, index: int, *results: list[Array]) -> Sequence[list[Array]]:
        """Each text model's outputs for this sample. Nobody reads those of the padding, and they often err most."""
        if not self._has_outputs_by_token or (real := self.real_tokens(index)) is None:
            return results
        return [
            [each[real][None] if each.ndim == 3 and each.shape[:2] == real.shape else each for each in outputs]
            for outputs in results
        ]

    @cached_property
    def _has_outputs_by_token(self) -> bool:
        """Not where outputs are joined, since their parts are told apart only at the whole length."""
        graph = self._entry.model.graphs[self.graph_index]
        if not (self._token_ports and any(len(tensor.shape) == 3 for tensor in graph.outputs)):
            return False
        return not any(has_trait(op, Trait.JOINS) and op.outputs[0].dtype == "float32" for op in head_of(graph))

    @cached_property
    def _token_ports(self) -> list[int]:
        """Those of the ids and of their mask."""
        if not takes_sentences(self._entry.model):
            return []
        graph = self._entry.model.graphs[self.graph_index]
        roles = [role_of(graph, port.tensor, port.names) for port in self._ports]
        return [roles.index(IDS), roles.index(MASK)] if IDS in roles and roles.count(MASK) == 1 else []

    def holding(self, indices: Iterable[int]) -> SampleSet:
        """A copy that keeps these samples in memory."""
        twin = copy.copy(self)
        twin._held = {index: self[index] for index in indices}
        return twin

    def leading(self) -> SampleSet:
        """A copy with as many samples, but the first ones."""
        twin = copy.copy(self)
        twin.rows, twin._digest, twin._held = range(len(self.rows)), "", {}
        twin._survey = Survey(self._entry, self._count)
        return twin

    def position(self, index: int) -> int:
        """Where a sample stands in all the data."""
        return self.rows[index * self._batch] // self._batch

    def name(self, index: int) -> str:
        source, row = self._locate(self.rows[index * self._batch])
        return source.name(row)

    def files(self, every: bool = False) -> list[str]:
        """The file of each sample in use, or of each entry of a fixed batch. Empty for one that has none of its own."""
        rows = map(self._locate, range(self.row_count) if every else self.rows)
        return [source.name(row) if source.has_files else "" for source, row in rows]

    @property
    def frame(self) -> Frame | None:
        """None unless the samples are photos."""
        return self._sources[0].frame

    @property
    def warnings(self) -> list[str]:
        """Complete once the samples were read."""
        return self._notes + self._survey.doubts(self._label, self.name, self.__getitem__)

    @property
    def column_order(self) -> str | None:
        """Says how a table was read where only its user can tell that this is right."""
        if not (headings := self._sources[0].unnamed_columns):
            return None
        listed = ", ".join(headings if len(headings) <= _LISTED_COLUMNS else [*headings[:_LISTED_COLUMNS], "..."])
        return f"{self._label}: the model does not name these columns, so it gets them in this order: {listed}."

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

    def _choose_rows(self, wanted: int | None) -> Sequence[int]:
        available, spare = divmod(self.row_count, self._batch)
        if not available:
            cause = f"holds {self.row_count} samples, but the model takes {self._batch} at a time"
            raise FileError(self._label, cause, f"Give at least {self._batch}.")
        if wanted and wanted < available:
            is_ordered = self.sequence or self.feedback  # each step depends on those before it
            return range(wanted * self._batch) if is_ordered else scattered(self.row_count, wanted * self._batch)
        if spare:
            note = f"the last {spare} of {self.row_count} samples do not fill a batch of {self._batch}"
            self._notes.append(f"{self._label}: {note}, and are left out.")
        return range(available * self._batch)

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
