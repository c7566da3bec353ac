"""ONE's calibration files: a dataset /value/<sample>/<input> for each, both counted from 0."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from qtool.data.arrays import require_numeric
from qtool.data.ports import MAX_SAMPLE_ELEMENTS, Entry, Port
from qtool.data.sources import Row, by_position
from qtool.errors import FileError, MissingExtraError, QtoolError
from qtool.model import Array

_REMEDY = "It needs ONE's layout: a dataset /value/SAMPLE/INPUT for each, both counted from 0."


def read_hdf5(entry: Entry, path: str) -> Iterator[Row]:
    try:
        import h5py
    except ImportError:
        raise MissingExtraError.of_package("h5py", f"Reading {path}") from None
    try:
        with h5py.File(path, "r") as file:
            if "value" not in file:
                raise FileError(path, "is an HDF5 file with no group /value", _REMEDY)
            samples = file["value"]
            raw = "rawData" in samples.attrs
            for index in range(len(samples)):
                sample, name = samples[str(index)], f"{path}, sample {index}"
                datasets = by_position(entry, [sample[str(position)] for position in range(len(sample))], name)
                yield {port: _read(port, dataset, raw, name) for port, dataset in datasets.items()}
    except (QtoolError, MemoryError):
        raise
    except Exception as error:  # h5py has no error type of its own
        raise FileError(path, f"is damaged, or laid out in another way ({error})", _REMEDY) from error


def _read(port: Port, dataset: Any, raw: bool, name: str) -> Array:
    if dataset.external or dataset.is_virtual:
        raise FileError(name, "keeps its values in another file", "Store the values in the file itself.")
    if dataset.size > MAX_SAMPLE_ELEMENTS:
        raise FileError(name, f"is over the limit of {MAX_SAMPLE_ELEMENTS:,} values", "Use smaller samples.")
    if raw:
        return np.frombuffer(dataset[()].tobytes(), port.tensor.dtype)
    require_numeric(dataset.dtype, name)
    return np.asarray(dataset[()])
