"""Widens operators without weights where 8 bits are measured to destroy the result.

The hazards on the operators' records only nominate the regions to try. The measurement decides.
"""

from __future__ import annotations

import itertools
import math
from collections import defaultdict
from collections.abc import Collection, Iterable

from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.parts import output_parts
from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import EVERYTHING, Range, Trait, has_trait, record_of
from qtool.quantizer.options.rules import Choice
from qtool.quantizer.plan.encodings import Encoding
from qtool.quantizer.plan.precision import weight_positions
from qtool.quantizer.prepared import Widening
from qtool.quantizer.techniques.candidates import CandidateBuilder
from qtool.quantizer.techniques.technique import Technique, may_widen_activations
from qtool.runtime.subsets import at_most
from qtool.transforms.canonicalize.fuse import as_affine
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.layers import macs
from qtool.transforms.statistics import Statistics

_SOUND_DB = 36.0  # a result this good is not destroyed
# Widening costs time on the device, and an NPU may refuse it. So it must win a whole bit, or 4 dB below this figure.
# The three numbers separate the traps in docs/accuracy.md, which need widening, from the models there, which do not.
_WEAK_DB, _GAIN_DB, _GAIN_IF_WEAK_DB = 24.0, 6.0, 4.0
_MINOR_DB = 6.0  # an error this far under the whole is a quarter of it, and taking it away gains 1.2 dB
_MAX_TRIMMED = 24  # larger regions are kept or dropped whole
_TRIMMING_PRODUCTS = 2e10  # and so are those of large models
_SMALL_MODEL_PRODUCTS = 1e5  # a sample; up to here, judging on many costs next to nothing
_MANY_SAMPLES = 256
_TRIAL_SECONDS = 4.0  # of running, for each of the half dozen trials of a large model
_UNLIKE = 8  # a feature that spans an eighth of its tensor's range has lost three bits


def widened(builder: CandidateBuilder, positions: Iterable[int], precision: str, reason: str) -> dict[int, Choice]:
    """Those of the operators that the target runs at this precision. A table stays narrow, with float rows out."""
    target, stats = builder.prepared.settings.target, builder.prepared.stats

    def bounds(tensor: Tensor) -> Range:
        return stats.range_of(tensor) or EVERYTHING

    choices = {}
    for position in positions:
        op = builder.operators[position]
        reads_table = op.kind == "EMBEDDING_LOOKUP" and weight_positions(op)
        own = "dynamic" if reads_table and builder.prepared.settings.is_static else precision
        if not target.refusal(op, own, bounds):
            choices[position] = Choice(own, reason, measured=True)
    return choices


def may_widen(builder: CandidateBuilder, op: Operator) -> bool:
    decision = builder.decisions.get(op)
    free = bool(op.outputs) and builder.prepared.choice_for(op).precision is None
    if decision is None or not free:
        return False
    return decision.precision == builder.prepared.settings.mode or (
        decision.for_speed and decision.precision != "float32"
    )


def wider_types(builder: CandidateBuilder) -> list[str]:
    """The cheapest first."""
    settings = builder.prepared.settings
    return [dtype for dtype in settings.target.wider_types if dtype != settings.mode]


def widen_where_destroyed(builder: CandidateBuilder, earlier: Widening) -> Widening:
    regions, types = _regions(builder), wider_types(builder)
    if not regions or not types:
        return {}
    evaluator = _evaluator_for_trials(builder)
    kept = {position for members in regions.values() for position in members}
    alone = _last_softmaxes_alone(builder, kept, evaluator)
    if alone >= _SOUND_DB + _MINOR_DB:
        return {}

    work = sum(macs(op) for op in builder.operators if op.outputs) * len(builder.evaluator.samples)
    trimmed = [
        each for each in regions.values() if len(each) <= _MAX_TRIMMED and len(each) * work <= _TRIMMING_PRODUCTS
    ]
    done, most_trials = itertools.count(), 1 + len(regions) + sum(map(len, trimmed)) + len(types)

    def widening(positions: Collection[int], precision: str = types[-1], reason: str = "") -> Widening:
        return widened(builder, positions, precision, reason)

    def sqnr(positions: Collection[int], precision: str = types[-1]) -> float:
        return builder.trial({**earlier, **widening(positions, precision)}, evaluator, next(done), most_trials)

    narrow = sqnr(())
    needed = _needed_gain(narrow, any(_overflows(builder, builder.operators[position]) for position in kept))
    if needed is None or alone >= narrow + _MINOR_DB or (wide := sqnr(kept)) < narrow + needed:
        return {}
    enough = wide - min(builder.prepared.settings.effort.widening_tolerance_db, needed / 2)
    for members in regions.values() if len(regions) > 1 else ():
        if sqnr(kept - set(members)) >= enough:
            kept -= set(members)
    for members in trimmed:
        for position in members if kept.issuperset(members) else ():
            if _is_on_edge(builder, position, kept) and sqnr(kept - {position}) >= enough:
                kept.discard(position)
    precision = next((dtype for dtype in types[:-1] if sqnr(kept, dtype) >= enough), types[-1])
    result: dict[int, Choice] = {}
    for hazard, members in regions.items():
        reason = f"part of {hazard}: {narrow:.1f} dB in {builder.prepared.settings.mode}, {wide:.1f} dB widened"
        result |= widening(kept.intersection(members), precision, reason)
    return result


def _last_softmaxes_alone(builder: CandidateBuilder, positions: Collection[int], evaluator: Evaluator) -> float:
    """Softmaxes that end the model only round its outputs, so the objective with that error alone needs no trial.

    Minus infinity if these operators do more.
    """
    settings, model, steps = builder.prepared.settings, before_opaque_operators(builder.prepared.model), {}
    entries = {model.graphs.index(graph): graph for graph in model.entry_graphs()}
    ends = {tensor: (index, at) for index, graph in entries.items() for at, tensor in enumerate(graph.outputs)}
    read = {tensor for op in builder.operators for tensor in op.operands}
    for op in map(builder.operators.__getitem__, positions):
        if has_trait(op, Trait.RESHAPES):
            continue
        fixed = settings.target.fixed_output(op, settings.mode) if op.kind == "SOFTMAX" else None
        if not fixed or op.outputs[0] not in ends or op.outputs[0] in read:
            return -math.inf
        steps[ends[op.outputs[0]]] = fixed[0]
    return evaluator.score_rounded(steps).objective


def _evaluator_for_trials(builder: CandidateBuilder) -> Evaluator:
    """Nothing is fitted yet, so any sample may judge."""
    if _is_small(builder.operators):  # near a pole, one sample in a hundred can hold all the error
        return builder.evaluator.on(at_most(builder.context.calibration, _MANY_SAMPLES))
    affordable = max(int(_TRIAL_SECONDS / (builder.seconds + 1e-9)), 1)
    if affordable < len(builder.evaluator.samples):  # a sample that large has many values to judge by
        return builder.evaluator.on(at_most(builder.context.calibration, affordable))
    return builder.evaluator


def _is_small(operators: list[Operator]) -> bool:
    working = [op for op in operators if op.outputs]
    if any(-1 in op.outputs[0].declared_shape[1:-1] for op in working):
        return False  # only the data tells
    return sum(macs(op) + op.outputs[0].size for op in working) <= _SMALL_MODEL_PRODUCTS


def _needed_gain(narrow: float, overflows: bool) -> float | None:
    """How many decibels widening must bring; None if it is not worth trying."""
    if overflows:  # the few judged samples may show little of what calibration saw
        return 1.0
    if narrow >= _SOUND_DB:
        return None
    return _GAIN_DB if narrow >= _WEAK_DB else _GAIN_IF_WEAK_DB


def _overflows(builder: CandidateBuilder, op: Operator) -> bool:
    """Whether calibration saw outputs far below the range that the integer kernel dictates."""
    settings, stats = builder.prepared.settings, builder.prepared.stats.range_of(op.outputs[0])
    fixed = settings.target.fixed_output(op, settings.mode)
    return bool(fixed and stats and stats[0] < Encoding(settings.mode, *fixed).range[0] - 2 * fixed[0])


def _is_on_edge(builder: CandidateBuilder, position: int, kept: set[int]) -> bool:
    op, others = builder.operators[position], [builder.operators[other] for other in kept]
    fed = any(tensor in op.operands for other in others for tensor in other.outputs)
    feeds = any(tensor in op.outputs for other in others for tensor in other.operands)
    return not (fed and feeds)


def _regions(builder: CandidateBuilder) -> dict[str, list[int]]:
    """Connected operators without weights around each hazard, joined by the kind of hazard."""
    positions = {op: position for position, op in enumerate(builder.operators)}
    regions: defaultdict[str, list[int]] = defaultdict(list)
    for graph in builder.prepared.model.graphs:
        hazards = {op: hazard for op in graph.operators if (hazard := record_of(op).hazard)}
        hazards |= dict.fromkeys(_input_scalers(graph, builder.prepared.stats), "the scaling of unlike input features")
        joins = (op for part in output_parts(graph) for op, _ in part.steps)
        hazards |= dict.fromkeys(joins, "an output that concatenates unlike ranges")
        weightless = {op for op in graph.operators if op in builder.decisions and not _multiplies_matrices(op)}
        for component in _components(graph, weightless):
            if names := sorted({hazards[op] for op in component if op in hazards}):
                regions[" and ".join(names)] += [positions[op] for op in component if may_widen(builder, op)]
    return {hazard: sorted(members) for hazard, members in regions.items() if members}


def _input_scalers(graph: Graph, stats: Statistics) -> list[Operator]:
    """Arithmetic with a constant for each feature of an input, where one scale cannot serve all of them."""
    uneven = {t for t in graph.inputs if t in stats.channels and _has_unlike_channels(*stats.channels[t])}
    return [op for op in graph.operators if any(as_affine(op, t, len(t.shape) - 1) for t in uneven & {*op.operands})]


def _has_unlike_channels(lows: Array, highs: Array) -> bool:
    varying = highs > lows
    span = max(float(highs.max()), 0) - min(float(lows.min()), 0)
    return bool((highs[varying].astype(float) - lows[varying] < span / _UNLIKE).any())


def _multiplies_matrices(op: Operator) -> bool:
    if op.kind == "EMBEDDING_LOOKUP":  # its table stays as narrow, and gets a scale for each row
        return False
    return bool(weight_positions(op) or op.subgraphs) or op.kind in ("BATCH_MATMUL", "GATHER")


def _components(graph: Graph, members: set[Operator]) -> list[list[Operator]]:
    producers, readers = graph.producers(), graph.consumers()
    components, unvisited = [], set(members)
    for start in graph.operators:
        component = [start] if start in unvisited else []
        unvisited.discard(start)
        for op in component:
            sources = [producers.get(tensor) for tensor in op.operands if tensor.dtype == "float32"]
            users = [user for tensor in op.outputs if tensor.dtype == "float32" for user in readers[tensor]]
            found = [other for other in dict.fromkeys([*sources, *users]) if other in unvisited and other]
            unvisited.difference_update(found)
            component += found
        components += [component] if component else []
    return components


MIXED_PRECISION = Technique("mixed-precision", may_widen_activations, widen=widen_where_destroyed)
