"""Finds a spectrogram that the model computes for itself. Loudness spans more than any integer type can."""

from __future__ import annotations

import math
from collections.abc import Mapping

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan.precision import weight_positions
from qtool.transforms import layers
from qtool.transforms.cut import needed_for

REASON = "it is part of a spectrogram, where quiet sounds would round to zero"

# The cosines, the sines and the mel filters of a Fourier transform that is spelled with layers. Those without a bias
# do not count, since a constant-Q transform has some for each octave.
_MAX_LAYERS = 3


def front_end_choices(graph: Graph, settings: Settings) -> dict[Tensor, Choice]:
    """In a model that is nothing else, measuring decides which operators can be integers."""
    found = spectrogram_operators(graph)
    weighted = [op for op in graph.operators if weight_positions(op)]
    filters = [op.outputs[0] for op in weighted if op in found and "weight-only" in settings.target.modes]
    unpacked = dict.fromkeys(filters, Choice("weight-only", REASON))
    if settings.is_static and settings.allows_float and not found.issuperset(weighted):
        floats = {op.outputs[0]: Choice("float32", REASON) for op in graph.operators if op in found}
        return floats | unpacked if settings.max_bytes else floats
    return unpacked if settings.mode == "dynamic" else {}


def spectrogram_operators(graph: Graph) -> set[Operator]:
    """From the waveform up to the logarithm or root that compresses it or, without one, up to the transform."""
    producers, found = graph.producers(), set[Operator]()
    for op in graph.operators:
        compresses = op.kind in ("LOG", "POW")
        if compresses or _is_complex(op):
            chain = _linear_ancestry(op, producers)
            shape = op.outputs[0].shape
            has_frames = op.kind == "LOG" and (len(shape) > 2 or math.prod(shape[:-1]) > 1)  # a clip may have no batch
            if chain and (any(map(_is_complex, chain)) or (has_frames and _squares_layers(chain, producers))):
                found.update(chain)
    return found | _normalization(graph, found) if found else found


def _normalization(graph: Graph, spectrogram: set[Operator]) -> set[Operator]:
    """What takes a clip's own loudness out of it. A range ahead of that would clip every louder one."""
    plain = {tensor for op in spectrogram for tensor in op.outputs}
    statistics, normalized = set[Tensor](), list[Tensor]()
    for op in graph.operators:
        sources = {tensor for tensor in op.operands if tensor.dtype == "float32" and not tensor.is_constant}
        if op in spectrogram or not sources or not sources <= plain or record_of(op).weight_positions or op.subgraphs:
            continue
        plain.update(op.outputs)
        if has_trait(op, Trait.SUMMARIZES) or op.kind == "REDUCE_MIN" or sources <= statistics:
            statistics.update(op.outputs)
        elif not statistics.isdisjoint(sources):
            normalized += op.outputs
    return {op for op in needed_for(graph, normalized) if plain.intersection(op.outputs)}


def _is_complex(op: Operator) -> bool:
    return any(tensor.dtype.startswith("complex") for tensor in op.operands + op.outputs)


def _linear_ancestry(last: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator] | None:
    """It and all that leads to it, unless that holds part of a network.

    Converters write the floor under a logarithm as a ReLU, so one may come after the squares.
    """
    chain, count, energies = [last], 0, {last} if last.kind == "LOG" else set()
    for op in chain:
        is_layer = record_of(op).weights is not None
        count += is_layer and _has_bias(op)
        activation = op.kind if has_trait(op, Trait.ACTIVATION) else op.activation if is_layer else "NONE"
        if count > _MAX_LAYERS or not (activation == "NONE" or (activation == "RELU" and op in energies)):
            return None
        sources = dict.fromkeys(producers[tensor] for tensor in op.operands if tensor in producers)
        chain += [source for source in sources if source not in chain]
        if op in energies and not (is_layer or _is_square(op) or _is_complex(op)):
            energies.update(sources)
    return chain


def _has_bias(op: Operator) -> bool:
    """So counts a layer whose weights are computed, as in attention."""
    if not layers.is_layer(op):
        return True
    return (bias := layers.bias_of(op)) is not None and bool(bias.real().any())


def _is_square(op: Operator) -> bool:
    return op.kind == "SQUARE" or (op.kind == "MUL" and op.inputs[0] is op.inputs[1])


def _squares_layers(chain: list[Operator], producers: Mapping[Tensor, Operator]) -> bool:
    squares = filter(_is_square, chain)
    return any(record_of(step).weights for op in squares for step in _linear_ancestry(op, producers) or ())
