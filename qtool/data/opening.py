"""From what the user gave as DATA to sample sets."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from qtool.data.arrays import open_npy, open_npz
from qtool.data.kinds import file_kind
from qtool.data.normalization import image_ports, normalized
from qtool.data.options import DataOptions
from qtool.data.original_layout import open_in_original_layout
from qtool.data.ports import Entry, entries
from qtool.data.samples import SampleSet
from qtool.data.sources import Source, by_name, by_position, from_python, is_array, iterated, joined, spooled, stacked
from qtool.data.token_inputs import takes_sentences
from qtool.errors import FileError, UsageError
from qtool.model import Model

_IN_MEMORY = "<data>"


def open_data(model: Model, sources: Any, options: DataOptions | None = None) -> list[SampleSet]:
    """One sample set for each signature that has data; with `sequence` or `state`, one for each DATA.

    `sources` is a path, "SIGNATURE=path", "INPUT=path", a list of those, an array, a list or dict of arrays with
    one for each input, a dict of such data by signature, or an iterable of samples.
    """
    options = options or DataOptions()
    options.validate()
    known = entries(model, options)
    opened: dict[int, list[Source]] = {entry.graph_index: [] for entry in known}
    for key, data in _by_signature(_gather_inputs(sources, known), known):
        candidates = [entry for entry in known if key is None or key in entry.keys]
        for entry, source in _open_for_each(candidates, data, options):
            opened[entry.graph_index].append(source)
    _require_images(known, opened, options)
    sets = []
    for entry in known:
        _require_one_column_order(found := opened[entry.graph_index])
        groups = [[source] for source in found] if options.sequence or entry.feedback else [found]
        sets += [SampleSet(entry, group, options) for group in groups if group]
    return sets


def _require_images(known: list[Entry], opened: dict[int, list[Source]], options: DataOptions) -> None:
    """A flag that nothing heeds would leave the data other than the user believes."""
    sources = [source for found in opened.values() for source in found]
    if not sources or any(source.frame for source in sources):
        return
    if options.bgr:
        raise UsageError(
            f"--bgr is for image files, and {sources[0].label} has none. Give arrays in the model's order."
        )
    if options.mentions_images and not any(image_ports(entry) for entry in known if opened[entry.graph_index]):
        raise UsageError(
            f"--mean, --std and --resize are for images, but {sources[0].label} feeds no input of real values that has"
            " the shape of one. Leave them out, and give the values as the model takes them."
        )


def _require_one_column_order(sources: list[Source]) -> None:
    """Nothing says which of two orders is the model's."""
    first_with: dict[frozenset[str], Source] = {}
    for source in sources:
        first = first_with.setdefault(frozenset(source.unnamed_columns), source)
        if first.unnamed_columns != source.unnamed_columns:
            cause = f"has the columns of {first.label} in another order, and the model does not name them"
            raise FileError(source.label, cause, "Put the columns of both in the order of the model's inputs.")


def _is_path(value: Any) -> bool:
    return isinstance(value, str | os.PathLike)


def _gather_inputs(sources: Any, known: list[Entry]) -> Any:
    """Turns the words "INPUT=path" into dicts by input. An input that comes again starts the next dict."""
    words = [sources] if isinstance(sources, str) else sources
    if not isinstance(words, list | tuple) or not words or not all(map(_is_path, words)):
        return sources
    inputs = {name for entry in known for port in entry.ports for name in port.names}
    keys = {key for entry in known for key in entry.keys}
    gathered: list[Any] = []
    for word in words:
        name, sign, path = os.fspath(word).partition("=")
        is_index = len(known) == 1 and name.isdecimal() and int(name) < len(known[0].ports)
        if not sign or name in keys or not (name in inputs or is_index) or os.path.exists(word):
            gathered.append(word)
            continue
        name = name if name in inputs else known[0].ports[int(name)].names[0]
        if (group := next((g for g in gathered if isinstance(g, dict) and name not in g), None)) is None:
            gathered.append(group := {})
        group[name] = os.path.expanduser(path)
    return gathered


def _has_paths(value: Any) -> bool:
    return _is_path(value) or (isinstance(value, Mapping) and any(map(_is_path, value.values())))


def _by_signature(sources: Any, known: list[Entry], key: str | None = None) -> Iterator[tuple[str | None, Any]]:
    keys = [key for entry in known for key in entry.keys]
    inputs = {name for entry in known for port in entry.ports for name in port.names}
    if isinstance(sources, str) and "=" in sources and not os.path.exists(sources):
        prefix, _, path = sources.partition("=")
        if prefix not in keys and os.path.exists(path):
            names = dict.fromkeys(port.names[0] for entry in known for port in entry.ports)
            raise UsageError(
                f"{sources}: the model has no signature {prefix!r}. It has: {', '.join(keys) or 'none'}. "
                f"Nor is that one of its inputs: {', '.join(names)}."
            )
        yield (prefix, os.path.expanduser(path)) if prefix in keys else (key, sources)
    elif isinstance(sources, list | tuple) and sources and all(map(_has_paths, sources)):
        for path in sources:
            yield from _by_signature(path, known, key)
    elif key is None and isinstance(sources, Mapping) and sources.keys() & set(keys) - inputs:
        for name, data in sources.items():
            if name not in keys:
                raise UsageError(f"The model has no signature {name!r}. It has: {', '.join(keys)}.")
            yield from _by_signature(data, known, name)
    else:
        yield key, sources


def _open_for_each(candidates: list[Entry], data: Any, options: DataOptions) -> list[tuple[Entry, Source]]:
    """Data that names no signature goes to each one that it fits."""
    if len(candidates) == 1:
        return [(candidates[0], _open(candidates[0], data, options))]
    if isinstance(data, Iterator):
        raise UsageError("The model has several signatures, so give an iterator as {signature: iterator}.")
    fitting, refusals = [], []
    for entry in candidates:
        try:
            source = _open(entry, data, options)
            SampleSet(entry, [source], options)
            fitting.append((entry, source))
        except FileError as refusal:
            refusals.append(refusal)
    if not fitting:
        raise refusals[0]
    if len(fitting) > 1:
        entry, source = fitting[0]
        keys = ", ".join(key for entry, _ in fitting for key in entry.keys)
        note = f"{source.label} is used for each of the signatures {keys}. SIGNATURE=DATA gives each its own data."
        fitting[0] = entry, source._replace(warnings=[*source.warnings, note])
    return fitting


def _open(entry: Entry, data: Any, options: DataOptions) -> Source:
    entry.require_feedable()
    if _has_paths(data) and not _is_path(data):
        return _open_by_input(entry, data, options)
    opener = _open_path if _is_path(data) else _open_in_memory
    source = open_in_original_layout(entry, lambda original: opener(original, data, options))
    return normalized(entry, source, options)


def _open_in_memory(entry: Entry, data: Any, options: DataOptions) -> Source:
    one_for_each_input = isinstance(data, list | tuple) and entry.ports_for(len(data)) and all(map(is_array, data))
    if is_array(data) or isinstance(data, Mapping) or one_for_each_input:
        return stacked(from_python(entry, data, _IN_MEMORY), _IN_MEMORY)
    items = data() if callable(data) else data  # TensorFlow's representative datasets are functions
    if not isinstance(items, Iterable):
        raise UsageError(f"Data must be a path, arrays or an iterable of samples, not {type(data).__name__}.")
    # Only a list is known to end, so anything else is read no further than --samples needs.
    most = (
        None if isinstance(items, Sequence) else options.samples and options.samples * max(p.batch for p in entry.ports)
    )
    source = spooled(itertools.islice(iterated(entry, items, _IN_MEMORY), most), _IN_MEMORY)
    return source._replace(is_open_ended=source.rows == most)


def _open_by_input(entry: Entry, data: Mapping[str, Any], options: DataOptions) -> Source:
    label = os.fspath(next(filter(_is_path, data.values())))
    given = {port: data[name] for port in entry.ports for name in port.names if name in data}
    if missing := [port for port in entry.needed if port not in given]:
        cause = f"feeds one input, and nothing feeds {missing[0]}"
        raise FileError(label, cause, f"Give each input its own, as in {missing[0].names[0]}=DATA.")
    return joined({port: _open(entry.only(port), each, options) for port, each in given.items()})


def _open_path(entry: Entry, data: Any, options: DataOptions) -> Source:
    path = os.fspath(data)
    if "*" in path and not os.path.exists(path):
        raise FileError(path, "is a pattern, not a file", "Give the folder, or a text file that lists the samples.")
    kind = "folder" if os.path.isdir(path) else file_kind(path)
    if kind == "npy":
        return stacked(by_position(entry, [open_npy(path)], path), path)
    if kind == "npz":
        return stacked(by_name(entry, open_npz(path), path), path)
    if kind == "HDF5":
        from qtool.data.hdf5 import read_hdf5

        return spooled(read_hdf5(entry, path), path)
    from qtool.data import files, sentences

    if kind == "folder":
        return files.open_folder(entry, path, options)
    if kind == "raw":
        return files.open_raw(entry, path)
    if kind in ("image", "sound"):
        return files.open_files(entry, [[path]], path, options)
    if options.tokenizer and any(port.dtype.kind != "f" for port in entry.needed):
        return sentences.open_sentences(entry, path, options.tokenizer)
    return _open_list_or_table(entry, path, options)


def _open_list_or_table(entry: Entry, path: str, options: DataOptions) -> Source:
    """To a text encoder, words where numbers were expected are most likely sentences."""
    from qtool.data import files, tables

    hint = "For sentences, add --tokenizer tokenizer.json." if takes_sentences(entry.model) else ""
    try:
        if files.is_list(path):
            return files.open_files(entry, files.read_list(path), path, options)
        source = tables.open_table(entry, path)
    except FileError as error:
        if not hint:
            raise
        raise FileError(error.path, error.cause, f"{error.remedy} {hint}") from None
    if hint and not source.rows:
        raise FileError(path, "holds no token ids", hint)
    return source
