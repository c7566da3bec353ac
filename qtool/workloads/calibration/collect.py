"""Runs the float model and gathers statistics that merge exactly, however the samples are split."""

from __future__ import annotations

import itertools
import math
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.numerics.statistics import no_extremes, row_min_max, update_extremes
from qtool.operators import Trait, has_trait
from qtool.progress import Progress, no_progress
from qtool.runtime.litert import Program, Session, to_real
from qtool.runtime.subsets import SampleId, Subset, run_subsets, sample_ids
from qtool.transforms.canonicalize.trained_ranges import has_trained_ranges
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.statistics import Statistics
from qtool.workloads.calibration.derived import Derivation, Ends, derivations

TOP_K = 9
_MAX_CHANNELS = 8192
_MASKED_ROW = -900.0  # a softmax row whose maximum is lower has no entry left unmasked


class Calibration(NamedTuple):
    stats: Statistics
    outputs: dict[SampleId, list[Array]]
    peaks: dict[SampleId, Array]  # [-minimum, maximum] of each of `watched_tensors`
    top_k_peaks: dict[Tensor, Array]  # each channel's highest peaks in single samples, falling: [TOP_K, 2, channels]


def watched_tensors(graph: Graph) -> list[Tensor]:
    tensors = [*graph.inputs, *graph.producers(), *(tensor for tensor in graph.tensors if tensor.is_variable)]
    return [tensor for tensor in dict.fromkeys(tensors) if tensor.dtype == "float32"]


def holds_state(op: Operator) -> bool:
    """Whether it touches state that outlives a run, so that it cannot be repeated out of context."""
    called = (inner for callee in op.subgraphs.values() for graph in callee.with_callees() for inner in graph.operators)
    opaque_operands = any(tensor.dtype in ("resource", "variant") for tensor in op.operands + op.outputs)
    return opaque_operands or any(has_trait(each, Trait.STATEFUL) for each in (op, *called))


def calibrate(
    model: Model,
    subsets: Sequence[Subset],
    threads: int,
    detailed: bool = False,
    keep_outputs: Collection[SampleId] = (),
    progress: Progress = no_progress,
    path: Path | None = None,
    held_back: Collection[SampleId] = (),
) -> Calibration:
    """`detailed` adds the extremes of each channel, and each sample's peaks. `path` is a file that holds `model`.

    The samples that are `held_back` count for all but `top_k_peaks`, if enough others are left.
    """
    result = Calibration(Statistics(samples=sum(len(subset.indices) for subset in subsets)), {}, {}, {})
    wanted, unranked = set(keep_outputs), held_back if result.stats.samples - len(held_back) >= TOP_K else ()

    def visit(observer: _Observer, sample: SampleId, outputs: list[Array]) -> None:
        if sample in wanted:
            result.outputs[sample] = outputs
        if detailed:
            result.peaks[sample] = observer.peaks
            if sample not in unranked:
                observer.rank_peaks()

    runnable, indices = before_opaque_operators(model), dict.fromkeys(each.samples.graph_index for each in subsets)
    derived = {index: derivations(runnable.graphs[index], detailed) for index in indices}
    with Program(runnable, path if runnable is model else None) as program:
        observers = run_subsets(
            subsets,
            lambda index: _Observer(program, index, detailed, derived[index]),
            visit,
            program.observing_threads(threads),
            progress,
            "Calibrating",
        )
    for observer in observers:
        observer.report_to(result)
    with np.errstate(all="ignore"):
        for index in indices:
            _derive_extremes(result.stats, derived[index], detailed)
            if detailed and derived[index]:
                _derive_peaks(result, derived[index], runnable.graphs[index], index)
    return result


def _derive_extremes(stats: Statistics, derived: dict[Tensor, Derivation], by_channel: bool) -> None:
    def ends(tensor: Tensor) -> Ends:
        low, high = np.array(stats.ranges[tensor], np.float32)[:, None]
        return stats.channels.get(tensor, (low, high)) if by_channel else (low, high)

    for tensor, derivation in derived.items():
        if all(source in stats.ranges for source in derivation.sources):
            merge_extremes(stats, tensor, *derivation.ends(*map(ends, derivation.sources)))


def _derive_peaks(result: Calibration, derived: dict[Tensor, Derivation], graph: Graph, index: int) -> None:
    samples = [sample for sample in result.peaks if sample[0].graph_index == index]
    measured = np.array([result.peaks[sample] for sample in samples]).transpose(2, 0, 1)[..., None]
    peaks = dict(zip((tensor for tensor in watched_tensors(graph) if tensor not in derived), measured, strict=True))
    for tensor, derivation in derived.items():
        peaks[tensor] = derivation.peaks(peaks).max(axis=2, keepdims=True)
        result.top_k_peaks[tensor] = derivation.peaks(result.top_k_peaks)
    whole_peaks = np.concatenate([peaks[tensor] for tensor in watched_tensors(graph)], axis=2)
    result.peaks.update(zip(samples, whole_peaks, strict=True))


def values_of(model: Model, tensors: Sequence[Tensor], subsets: Sequence[Subset]) -> list[list[Array]]:
    """What these tensors of one graph hold, for each sample in order."""
    found: dict[SampleId, list[Array]] = {}

    def record(session: Session, sample: SampleId, _: object) -> None:
        found[sample] = [session.read(tensor) for tensor in tensors]

    with Program(model) as program:
        run_subsets(subsets, program.observing_session, record, threads=1)
    return [found[sample] for sample in sample_ids(subsets)]


def merge_extremes(stats: Statistics, tensor: Tensor, lows: Array, highs: Array) -> None:
    """`lows` and `highs` have an entry for each channel, or one for the whole tensor."""
    if (lows > highs).all():
        return
    if tensor in stats.ranges:
        before = stats.channels.pop(tensor, stats.ranges[tensor])
        lows, highs = np.minimum(lows, before[0]), np.maximum(highs, before[1])
    if tensor.shape[-1:] == lows.shape:
        stats.channels[tensor] = lows, highs
    stats.ranges[tensor] = float(lows.min()), float(highs.max())


def merge_floor(stats: Statistics, tensor: Tensor, floor: float) -> None:
    if math.isfinite(floor):
        stats.floors[tensor] = min(floor, stats.floors.get(tensor, floor))


class _Observer:
    """Runs one graph on one thread. LiteRT shows only a loop's last iteration, so called graphs are run again here."""

    def __init__(self, program: Program, graph_index: int, detailed: bool, derived: Collection[Tensor] = ()) -> None:
        self._program, self._detailed = program, detailed
        self._graph = graph = program.model.graphs[graph_index]
        self._tensors = [tensor for tensor in watched_tensors(graph) if tensor not in derived]
        self._session = program.observing_session(graph_index, self._tensors if derived else None)
        self._widths = [_channel_count(tensor) if detailed else 1 for tensor in self._tensors]
        self._starts = [0, *itertools.accumulate(self._widths)]
        self._total, self._current = no_extremes(self._starts[-1]), no_extremes(self._starts[-1])
        self._lows, self._highs = map(self._by_tensor, self._current if detailed else self._total)
        self._floors = {op: math.inf for op in graph.operators if op.kind == "SOFTMAX" and _is_float_activation(op)}
        self._callers = [op for op in graph.operators if has_trait(op, Trait.CONTROL_FLOW) and not holds_state(op)]
        self._top_k_peaks = np.full((TOP_K, 2, self._starts[-1] if detailed else 0), -np.inf, np.float32)
        self._callees: dict[Graph, _Observer] = {}
        self.peaks: Array = np.empty((2, 0), np.float32)
        self._channel_peaks = self.peaks

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        self._session.invoke(sample, reset)
        # LiteRT does not write those results of a call that nothing reads, so they all come from the replay.
        results = {t: values for op in self._callers for t, values in zip(op.outputs, self._replay(op), strict=True)}
        views = self._session.views(self._tensors)
        if results:
            views = [results.get(tensor, view) for tensor, view in zip(self._tensors, views, strict=True)]
        if self._detailed:
            self._record_in_detail(views)
        else:
            update_extremes(views, self._lows, self._highs)
        del views
        for op in self._floors:
            self._record_floor(op)
        return [to_real(tensor, self._session.read(tensor)) for tensor in self._graph.outputs]

    def report_to(self, result: Calibration) -> None:
        stats = result.stats
        if self._detailed:
            for tensor, top_k_peaks in zip(self._tensors, self._by_tensor(self._top_k_peaks), strict=True):
                merged = np.concatenate([top_k_peaks, result.top_k_peaks.get(tensor, top_k_peaks[:0])])
                result.top_k_peaks[tensor] = np.sort(merged, axis=0)[: -TOP_K - 1 : -1]
        for tensor, lows, highs in zip(self._tensors, *map(self._by_tensor, self._total), strict=True):
            merge_extremes(stats, tensor, lows, highs)
        for op, floor in self._floors.items():
            merge_floor(stats, op.outputs[0], floor)
        for callee in self._callees.values():
            callee.report_to(result)

    def _by_tensor(self, flat: Array) -> list[Array]:
        return [flat[..., start:end] for start, end in itertools.pairwise(self._starts)]

    def _record_in_detail(self, views: list[Array]) -> None:
        for position, (view, width) in enumerate(zip(views, self._widths, strict=True)):
            if width > 1 and view.size and view.shape[-1:] != (width,):  # resized: every channel gets the extremes
                views[position] = np.repeat(np.array([[view.min()], [view.max()]]), width, axis=1)
        lows, highs = self._current
        lows.fill(np.inf)
        highs.fill(-np.inf)
        update_extremes(views, self._lows, self._highs)
        np.minimum(self._total[0], lows, out=self._total[0])
        np.maximum(self._total[1], highs, out=self._total[1])
        self._channel_peaks = np.stack([-lows, highs])
        if views:
            self.peaks = np.maximum.reduceat(self._channel_peaks, self._starts[:-1], axis=1)

    def rank_peaks(self) -> None:
        """Inserts those of the latest run into each channel's sorted list."""
        peaks = self._channel_peaks
        capped = np.minimum(self._top_k_peaks[:-1], peaks)
        np.maximum(self._top_k_peaks[1:], capped, out=self._top_k_peaks[1:])
        np.maximum(self._top_k_peaks[0], peaks, out=self._top_k_peaks[0])

    def _record_floor(self, softmax: Operator) -> None:
        (logits,) = self._session.views(softmax.operands)
        if logits.size:
            tops = row_min_max(logits.reshape(-1, logits.shape[-1]))[1] if logits.size > 4096 else logits.max(axis=-1)
            self._floors[softmax] = float(tops.min(initial=self._floors[softmax], where=tops > _MASKED_ROW))

    def _replay(self, op: Operator) -> list[Array]:
        values = [tensor.array() if tensor.is_constant else self._session.read(tensor) for tensor in op.operands]
        if op.kind == "IF":
            branch = "then_subgraph_index" if values[0].all() else "else_subgraph_index"
            return self._call(op.subgraphs[branch], values[1:])
        while self._call(op.subgraphs["cond_subgraph_index"], values)[0].all():
            values = self._call(op.subgraphs["body_subgraph_index"], values)
        return values

    def _call(self, graph: Graph, values: list[Array]) -> list[Array]:
        if graph not in self._callees:
            self._callees[graph] = _Observer(self._program, self._program.model.graphs.index(graph), self._detailed)
        results = self._callees[graph].run(values)
        if self._detailed:
            self._callees[graph].rank_peaks()
        return results


def _channel_count(tensor: Tensor) -> int:
    return tensor.shape[-1] if tensor.shape and 0 < tensor.shape[-1] <= _MAX_CHANNELS else 1


def _is_float_activation(op: Operator) -> bool:
    return op.operand(0).dtype == "float32" and not op.operand(0).is_constant


def has_recorded_ranges(model: Model) -> bool:
    """ONE's record-minmax stores a range with every activation. Old TFLite converters left a few stray ones."""
    if has_trained_ranges(model):
        return True
    activations = watched_tensors(model.graphs[0])
    recorded = sum(tensor.recorded_range is not None for tensor in activations)
    return recorded > 0 and (model.format == "circle" or recorded == len(activations))


def merge_recorded_ranges(plain: Model, stats: Statistics) -> None:
    for graph in plain.graphs:
        for tensor in watched_tensors(graph):
            if tensor.recorded_range and all(ends.size for ends in tensor.recorded_range):
                lows, highs = tensor.recorded_range
                merge_extremes(stats, tensor, lows.min(keepdims=True), highs.max(keepdims=True))
