"""Sources of rows: arrays whose axis 0 counts them, and streams that can be read only once."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np

from qtool.data.arrays import StoredArray, require_numeric
from qtool.data.frames import Frame
from qtool.data.mapping import spill
from qtool.data.ports import Entry, Port
from qtool.errors import FileError
from qtool.model import Array

# One sample as it was stored, or one entry of a batch, by input. A state input may be missing.
Row = dict[Port, Array]
Item = TypeVar("Item")
Shaped = TypeVar("Shaped", bound=Array | StoredArray)

_GOLDEN_RATIO = (1 + 5**0.5) / 2


class Source(NamedTuple):
    label: str
    rows: int
    read: Callable[[int], Row]
    name: Callable[[int], str]
    warnings: Sequence[str] = ()
    frame: Frame | None = None  # how its photos become the input, if it has photos
    has_files: bool = False  # whether each row's name is the path of its own file
    is_open_ended: bool = False  # whether these are only the first rows of an iterator
    unnamed_columns: Sequence[str] = ()  # a table's headings, in their order, unless each names an input


def numbered(label: str) -> Callable[[int], str]:
    return lambda index: f"{label}, sample {index}"


def scattered(total: int, count: int) -> list[int]:
    """Up to `count` of `total` positions in rising order, one from each equal stretch, as data is often sorted.

    The place within the stretch moves on by the golden ratio, since even steps would keep meeting the same one
    of several classes that take turns.
    """
    count = min(count, total)
    stretches = itertools.pairwise(step * total // count for step in range(count + 1))
    return [start + int(step * _GOLDEN_RATIO % 1 * (end - start)) for step, (start, end) in enumerate(stretches)]


def by_position(entry: Entry, arrays: Sequence[Item], label: str) -> dict[Port, Item]:
    ports = entry.ports_for(len(arrays))
    if ports is None:
        cause = f"holds {len(arrays)} array{'s' * (len(arrays) != 1)}, but the model takes {_listed(entry.ports)}"
        remedy = "Give one array for each input, as numpy.savez(path, first, second) does, or each as INPUT=DATA."
        raise FileError(label, cause, remedy)
    return dict(zip(ports, arrays, strict=True))


def by_name(entry: Entry, arrays: Mapping[str, Shaped], label: str) -> dict[Port, Shaped]:
    """Keys are the inputs' names, or count them as arr_0... or x0... do. A model's only input takes the only fit."""
    named = {port: arrays[name] for port in entry.fed or entry.ports for name in reversed(port.names) if name in arrays}
    if all(port in named for port in entry.needed):
        return named
    for prefix in () if named else ("arr_", "x"):
        keys = list(itertools.takewhile(arrays.__contains__, (f"{prefix}{n}" for n in itertools.count())))
        if entry.ports_for(len(keys)):
            return by_position(entry, [arrays[key] for key in keys], label)
    if len(entry.needed) == 1 and not named:
        port = entry.needed[0]
        fitting = [a for a in arrays.values() if len(arrays) == 1 or port.takes(a.shape[1:]) or port.takes(a.shape)]
        if len(fitting) == 1:
            return {port: fitting[0]}
    cause = f"holds {', '.join(map(repr, list(arrays)[:8])) or 'nothing'}, but the model takes {_listed(entry.ports)}"
    raise FileError(label, cause, "Name one array after each input, or name them arr_0, arr_1... in that order.")


def _listed(ports: Iterable[Port]) -> str:
    return ", ".join(f"{port.names[0]!r} {list(port.shape)}" for port in ports)


def from_python(entry: Entry, value: Any, label: str) -> dict[Port, Array]:
    """One array, or a list or dict of them with one for each input."""
    if isinstance(value, Mapping):
        return by_name(entry, {name: _as_array(item, label) for name, item in value.items()}, label)
    if not isinstance(value, list | tuple) or (len(entry.fed or entry.ports) == 1 and not any(map(is_array, value))):
        value = [value]
    return by_position(entry, [_as_array(item, label) for item in value], label)


def is_array(value: Any) -> bool:
    """NumPy's, or another library's that converts to it."""
    return hasattr(value, "__array__")


def _as_array(value: Any, label: str) -> Array:
    try:
        array = np.asarray(value)
    except ValueError as error:
        raise FileError(label, "holds lists of uneven length", "Use arrays of numbers.") from error
    require_numeric(array.dtype, label)
    return array


def stacked(arrays: Mapping[Port, Array | StoredArray], label: str) -> Source:
    """Axis 0 counts rows; an array that lacks such an axis is one row."""
    stacks: dict[Port, Array | StoredArray] = {}
    for port, array in arrays.items():
        require_numeric(array.dtype, label)
        if not (array.shape and port.takes(array.shape[1:])):
            if not port.takes(array.shape):
                raise port.misfit(label, array.shape)
            array = (array.view() if isinstance(array, StoredArray) else array)[None]
        stacks[port] = array
    counts = [stack.shape[0] for stack in stacks.values()]
    if len(set(counts)) > 1:
        cause = f"its arrays hold different numbers of samples: {', '.join(map(str, counts))}"
        raise FileError(label, cause, "Give each input one entry for each sample, along axis 0.")

    def read(index: int) -> Row:
        return {port: np.asarray(stack[index]) for port, stack in stacks.items()}

    return Source(label, counts[0], read, numbered(label))


def joined(sources: Mapping[Port, Source]) -> Source:
    """Each input has a source of its own, and they pair up by position. The one with photos names the samples."""
    first = next((source for source in sources.values() if source.frame), next(iter(sources.values())))
    rows = max(source.rows for source in sources.values())
    if any(source.rows not in (1, rows) for source in sources.values()):
        counts = ", ".join(f"{source.rows} for {port}" for port, source in sources.items())
        remedy = "Give each input as many as the others, or just one that holds for all."
        raise FileError(first.label, f"the inputs have different numbers of samples: {counts}", remedy)
    if first.rows < rows:
        first = next(source for source in sources.values() if source.rows == rows)._replace(frame=first.frame)

    def read(index: int) -> Row:
        return {port: source.read(index % source.rows)[port] for port, source in sources.items()}

    return first._replace(read=read, warnings=[note for source in sources.values() for note in source.warnings])


def spooled(rows: Iterable[Row], label: str) -> Source:
    """Keeps rows in a scratch file, for random access and for more than one pass."""
    layouts: dict[Any, Any] = {}  # rows of the same types and shapes share one description
    index: list[tuple[int, Any]] = []

    def pieces() -> Iterator[bytes]:
        offset = 0
        for row in rows:
            layout = tuple((port, array.shape, array.dtype) for port, array in row.items())
            index.append((offset, layouts.setdefault(layout, layout)))
            for array in row.values():
                offset += array.nbytes
                yield array.tobytes()

    mapping = spill(pieces())

    def read(position: int) -> Row:
        row, (offset, layout) = {}, index[position]
        for port, shape, dtype in layout:
            row[port] = mapping.take(mapping.view(offset, shape, dtype))
            offset += row[port].nbytes
        return row

    return Source(label, len(index), read, numbered(label))


def iterated(entry: Entry, items: Iterable[Any], label: str) -> Iterator[Row]:
    """Each item is one sample, or a batch of them."""
    for index, item in enumerate(items):
        name = f"{label}, item {index}"
        arrays = from_python(entry, item, name)
        if all(port.takes(array.shape) for port, array in arrays.items()):
            yield arrays
        else:
            batch = stacked(arrays, name)
            yield from map(batch.read, range(batch.rows))
