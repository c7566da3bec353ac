"""Finds a spectrogram that the model computes for itself. Loudness spans more than any integer type can."""

from __future__ import annotations

import math
from collections.abc import Mapping

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.options.rules import Choice
from qtool.options.settings import Settings
from qtool.plan.decision import Decision
from qtool.plan.precision import weight_positions
from qtool.plan.prepared import Overrides, Prepared
from qtool.transforms import layers
from qtool.transforms.cut import needed_for
from qtool.transforms.editing import float_activations, takes_magnitude

REASON = "it is part of a spectrogram, where quiet sounds would round to zero"

# The cosines, the sines and the mel filters of a Fourier transform that is spelled with layers. Those without a bias
# do not count, since a constant-Q transform has some for each octave.
_MAX_LAYERS = 3


def front_end_choices(graph: Graph, settings: Settings) -> dict[Tensor, Choice]:
    """In a model that is nothing else, measuring decides which operators can be integers."""
    found = spectrogram_operators(graph)
    weighted = [op for op in graph.operators if weight_positions(op)]
    if settings.is_static and settings.allows_float and not found.issuperset(weighted):
        return {op.outputs[0]: Choice("float32", REASON) for op in graph.operators if op in found}
    is_dynamic = settings.mode == "dynamic"
    return {op.outputs[0]: Choice("weight-only", REASON) for op in weighted if op in found and is_dynamic}


def unpacked_filters(prepared: Prepared, decisions: Mapping[Operator, Decision]) -> Overrides:
    """Those that are float, as weight-only. They can take as many bytes as the network behind them."""
    if "weight-only" not in prepared.settings.target.modes:
        return {}
    return {
        position: Choice("weight-only", REASON, measured=True)
        for position, op in enumerate(prepared.model.operators())
        if op in decisions and decisions[op][:2] == ("float32", REASON) and weight_positions(op)
    }


def spectrogram_operators(graph: Graph) -> set[Operator]:
    """From the waveform up to the logarithm or root that compresses it or, without one, up to the transform."""
    producers, found = graph.producers(), set[Operator]()
    for op in graph.operators:
        if (op.kind in ("LOG", "POW", "SQRT") or _is_complex(op)) and (chain := _linear_ancestry(op, producers)):
            is_fourier = op.kind != "SQRT" and any(map(_is_complex, chain))
            if is_fourier or (_compresses(op, graph, producers) and _rectifies_filters(chain, producers)):
                found.update(chain)
    return found | _normalization(graph, found) if found else found


def _normalization(graph: Graph, spectrogram: set[Operator]) -> set[Operator]:
    """What takes a clip's own loudness out of it. A range ahead of that would clip every louder one."""
    plain = {tensor for op in spectrogram for tensor in op.outputs}
    statistics, normalized = set[Tensor](), list[Tensor]()
    for op in graph.operators:
        sources = float_activations(op)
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


def _compresses(op: Operator, graph: Graph, producers: Mapping[Tensor, Operator]) -> bool:
    """The loudness of several frames. A square root alone only turns power into size, as in a normalization."""
    shape = op.outputs[0].shape
    if len(shape) <= 2 and math.prod(shape[:-1]) == 1:  # a clip may have no batch
        return False
    scalers = (each for each in graph.operators if each.kind in ("MUL", "DIV") and op.outputs[0] in each.operands)
    if op.kind != "LOG" and any(not any(tensor.is_constant for tensor in each.operands) for each in scalers):
        return False  # an image codec divides by such a root
    exponent = {"LOG": 0.0, "SQRT": 0.5}.get(op.kind, 1.0)
    if op.kind == "POW" and op.operand(1).is_constant and op.operand(1).real().min(initial=1) > 0:
        exponent = float(op.operand(1).real().max(initial=0))
    is_second = any(record_of(each).weights or each.kind == "SQRT" for each in _since_magnitudes(op, producers)[1:])
    return exponent < 0.5 or (exponent < 1 and is_second)


def _since_magnitudes(last: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator]:
    """It and what leads to it, back to the squares or the mel filters."""
    found = [last]
    for op in found:
        if not (record_of(op).weights or takes_magnitude(op) or _is_complex(op)):
            found += [each for each in dict.fromkeys(map(producers.get, op.operands)) if each and each not in found]
    return found


def _linear_ancestry(last: Operator, producers: Mapping[Tensor, Operator]) -> list[Operator] | None:
    """It and all that leads to it, unless that holds part of a network.

    Converters write the floor under a logarithm as a ReLU, so one may come after the squares.
    """
    chain, count = [last], 0
    floors = _since_magnitudes(last, producers) if last.kind == "LOG" else []
    for op in chain:
        is_layer = record_of(op).weights is not None
        count += is_layer and not _is_plain_filter(op)
        activation = op.kind if has_trait(op, Trait.ACTIVATION) else op.activation if is_layer else "NONE"
        if count > _MAX_LAYERS or not (activation == "NONE" or (activation == "RELU" and op in floors)):
            return None
        sources = dict.fromkeys(producers[tensor] for tensor in op.operands if tensor in producers)
        chain += [source for source in sources if source not in chain]
    return chain


def _is_plain_filter(op: Operator) -> bool:
    """Constant weights, and no bias."""
    if not layers.is_layer(op):
        return any(tensor.is_constant for tensor in op.operands[:2])
    return (bias := layers.bias_of(op)) is None or not bias.real().any()


def _rectifies_filters(chain: list[Operator], producers: Mapping[Tensor, Operator]) -> bool:
    magnitudes = filter(takes_magnitude, chain)
    return any(record_of(step).weights for op in magnitudes for step in _linear_ancestry(op, producers) or ())
