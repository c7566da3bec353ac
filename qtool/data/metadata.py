"""What a model's TFLITE_METADATA says about its inputs."""

from __future__ import annotations

from typing import Any, NamedTuple

from qtool.data.options import MAX_SAMPLE_RATE
from qtool.data.ports import Entry
from qtool.formats.metadata import (
    DAMAGE,
    KEY,
    MODEL_SUBGRAPHS,
    STATS_MAX,
    STATS_MIN,
    SUBGRAPH_INPUTS,
    TENSOR_STATS,
    Reader,
)

# The slots of further fields.
_TENSOR_CONTENT, _TENSOR_PROCESS_UNITS = 3, 4
_CONTENT_PROPERTIES_TYPE, _CONTENT_PROPERTIES = 0, 1
_AUDIO_SAMPLE_RATE = 0
_UNIT_OPTIONS_TYPE, _UNIT_OPTIONS = 0, 1
_NORMALIZATION_MEAN, _NORMALIZATION_STD = 0, 1

_NORMALIZATION_TYPE, _AUDIO_TYPE = 1, 4


class Described(NamedTuple):
    mean: tuple[float, ...] | None
    std: tuple[float, ...] | None
    range: tuple[float, float] | None  # of real values
    sample_rate: int | None = None


def described_inputs(entry: Entry) -> dict[int, Described]:
    """By input position. Metadata is advisory, so what is missing or damaged describes nothing."""
    if KEY not in entry.model.metadata:
        return {}
    try:
        file = Reader(entry.model.metadata[KEY])
        subgraph = file.tables(file.root(), MODEL_SUBGRAPHS)[entry.graph_index]
        inputs = zip(file.tables(subgraph, SUBGRAPH_INPUTS), entry.ports, strict=True)
        return {position: _describe(file, tensor, port.is_quantized) for position, (tensor, port) in enumerate(inputs)}
    except DAMAGE:
        return {}


def _describe(file: Reader, tensor: Any, quantized: bool) -> Described:
    for unit in file.tables(tensor, _TENSOR_PROCESS_UNITS):
        if file.byte(unit, _UNIT_OPTIONS_TYPE) == _NORMALIZATION_TYPE and (options := file.table(unit, _UNIT_OPTIONS)):
            mean, std = file.floats(options, _NORMALIZATION_MEAN), file.floats(options, _NORMALIZATION_STD)
            if mean and std and min(std) > 0:
                return Described(mean, std, (-max(mean) / min(std), (255 - min(mean)) / min(std)))
    rate = _sample_rate(file, tensor)
    # A quantized input's statistics are codes.
    if not quantized and (stats := file.table(tensor, TENSOR_STATS)):
        low, high = file.floats(stats, STATS_MIN), file.floats(stats, STATS_MAX)
        if low and high:
            return Described(None, None, (min(low), max(high)), rate)
    return Described(None, None, None, rate)


def _sample_rate(file: Reader, tensor: Any) -> int | None:
    content = file.table(tensor, _TENSOR_CONTENT)
    is_audio = content and file.byte(content, _CONTENT_PROPERTIES_TYPE) == _AUDIO_TYPE
    audio = file.table(content, _CONTENT_PROPERTIES) if is_audio else None
    rate = file.uint32(audio, _AUDIO_SAMPLE_RATE) if audio else 0
    return rate if 0 < rate <= MAX_SAMPLE_RATE else None
