"""Runs a model a stretch at a time for many samples, keeping only the tensors that are still needed."""

from __future__ import annotations

import math
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from qtool.errors import FileError
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.runtime.batches import batch_size, batched
from qtool.runtime.litert import Program, Session, to_real, to_stored
from qtool.runtime.simulate import simulated
from qtool.runtime.subgraph import extract_subgraph
from qtool.targets.xnnpack import XNNPACK
from qtool.workers import share_out
from qtool.workloads.calibration.collect import holds_state

Values = Sequence[Array] | Array  # of one tensor, for each sample
# From a sample's number and a tensor's values to what is kept. The values may lie in LiteRT's memory, so it must copy.
Picker = Callable[[int, Array], Any]
_Pick = tuple[Picker, list[Any]]

# Samples are kept in arrays of this size. Small ones get no huge pages, and the C library reuses no larger one.
_BLOCK_BYTES = 1 << 24
_NANOSECONDS_WORTH_A_SESSION, _BATCHES_TO_SHARE = 2.5e6, 8


def seed_tensors(graph: Graph) -> list[Tensor]:
    """What an executor must be given: the inputs, and whatever comes out of state that outlives a run."""
    recalled = [tensor for op in graph.operators if holds_state(op) for tensor in op.outputs]
    return [*graph.inputs, *(tensor for tensor in recalled if tensor.dtype not in ("resource", "variant"))]


def live_bytes(graph: Graph) -> int:
    """The most that one sample's float tensors take at any point."""
    last_use = {tensor: position for position, op in enumerate(graph.operators) for tensor in op.operands}
    live = peak = sum(4 * tensor.size for tensor in graph.inputs)
    for position, op in enumerate(graph.operators):
        live += sum(4 * tensor.size for tensor in op.outputs if tensor in last_use)
        peak = max(peak, live)
        live -= sum(4 * t.size for t in set(op.operands) if last_use[t] == position and not t.is_constant)
    return max(peak, 1)


class Calls(NamedTuple):
    """How a sample goes through one graph: in one call, or in `steps` that hand on their caches, as a text does."""

    graph: Graph
    steps: Sequence[Mapping[Tensor, Array]] = ()  # what each call is fed beside the sample, such as its positions
    caches: Mapping[Tensor, Tensor] = {}  # each input, and the output that it is fed from


class Dataflow:
    """What follows from what. `tensor_map` names the tensors of a later graph that an earlier one computes too."""

    def __init__(self, calls: Sequence[Calls], tensor_map: Mapping[Tensor, Tensor] | None = None) -> None:
        self.calls, self._tensor_map = calls, tensor_map or {}
        self.caches = {cache: written for each in calls for cache, written in each.caches.items()}
        self.graphs = {op: each.graph for each in calls for op in each.graph.operators}
        self._producers = {tensor: op for op in self.graphs for tensor in op.outputs}

    def source(self, tensor: Tensor) -> Tensor:
        return self._tensor_map.get(tensor, tensor)

    def upstream(self, tensors: Iterable[Tensor], known: Container[Tensor]) -> tuple[list[Operator], set[Tensor]]:
        """The operators that must run to give these tensors, in their order, and the known tensors that they read."""
        operators, read, seen, todo = set(), set(), set(), list(tensors)
        while todo:
            if (tensor := self.source(todo.pop())) in seen:
                continue
            seen.add(tensor)
            if tensor in known:
                read.add(tensor)
            elif op := self._producers.get(tensor):
                operators.add(op)
                todo += op.operands
            elif tensor in self.caches:
                todo.append(self.caches[tensor])
        return [op for op in self.graphs if op in operators], read

    def downstream(self, tensors: Iterable[Tensor], operators: Iterable[Operator]) -> set[Tensor]:
        """These tensors, and the results of `operators` that follow from them."""
        reached = set(tensors)
        for op in operators:
            if not reached.isdisjoint(map(self.source, op.operands)):
                reached.update(op.outputs)
        return reached


class LayerwiseExecutor:
    """Runs an operator only once its result is asked for, so it may be edited until then.

    `seeds` holds each sample's values. `wanted` lists each tensor as often as it will be asked for. The operators that
    write the tensors in `given` never run: the caller works out their results, and puts them in `values`, where
    they may be overwritten after their last use.
    """

    def __init__(
        self,
        model: Model,
        flow: Dataflow,
        seeds: Mapping[Tensor, Values],
        wanted: Iterable[Tensor],
        threads: int,
        *,
        given: Iterable[Tensor] = (),
        simulate: bool = False,
    ) -> None:
        self._model, self._flow, self._threads, self._simulate = model, flow, threads, simulate
        self._wanted, self._given = list(wanted), set(given)
        self._count = len(next(iter(seeds.values())))
        self.values = dict(seeds)

    def take(self, tensor: Tensor) -> Values:
        """Each sample's stored values."""
        return self._advance([tensor], {})[self._flow.source(tensor)]

    def pick(self, pickers: Mapping[Tensor, Picker]) -> list[list[Any]]:
        """For each of these tensors, none of which is known yet, what its picker keeps of each sample."""
        picks: dict[Tensor, list[Any]] = {tensor: [None] * self._count for tensor in pickers}
        self._advance([], {tensor: (picker, picks[tensor]) for tensor, picker in pickers.items()})
        return list(picks.values())

    def _advance(self, whole: list[Tensor], picks: Mapping[Tensor, _Pick]) -> dict[Tensor, Values]:
        flow, known = self._flow, self.values.keys() | self._given
        for tensor in (*whole, *picks):
            self._wanted.remove(tensor)
        operators, read = flow.upstream([*whole, *picks], known)
        if late := read - self.values.keys():
            cause = f"qtool cannot take this model a layer at a time: a cache holds {late.pop().name} before it is due"
            raise FileError(self._model.path, cause, "Its weights can be quantized without data.")
        # What follows from a cache is large, and what follows from no sample is cheap, so both are computed again.
        # XNNPACK would not even write the weights that a DEQUANTIZE unpacks.
        lasting = flow.downstream(self.values, operators) - flow.downstream(flow.caches, operators)
        taken = set(map(flow.source, whole))
        needed = flow.upstream(self._wanted, known | lasting | taken)[1]
        handed_on = {flow.source(t) for op in operators for t in op.operands if flow.source(t) is not t}
        for calls in flow.calls:
            if own := [op for op in operators if flow.graphs[op] is calls.graph]:
                results = (t for op in own for t in op.outputs if t in needed or t in taken or t in handed_on)
                later = {flow.source(t) for op in operators if flow.graphs[op] is not calls.graph for t in op.operands}
                spent = [self.values[tensor] for tensor in (read & self._given) - needed - taken - later]
                kept = {tensor: self._room_for(tensor, calls, spent) for tensor in results}
                self._run(
                    calls, own, [*picks.items(), *((t, (self._copier(t, calls), arrays)) for t, arrays in kept.items())]
                )
                self.values |= kept
        found = {tensor: self.values[tensor] for tensor in taken}
        self.values = {tensor: values for tensor, values in self.values.items() if tensor in needed}
        return found

    def _room_for(self, tensor: Tensor, calls: Calls, spent: list[Values]) -> Any:
        """A text's values may take a gigabyte, so they are one array, and if possible one of those that are `spent`.

        Each sample is read from there for the last time before its results are written.
        """
        if not calls.steps:
            return [None] * self._count
        shape = self._count, len(calls.steps), *tensor.shape
        for at, values in enumerate(spent):
            if isinstance(values, np.ndarray) and values.size == math.prod(shape) and values.dtype == tensor.dtype:
                return np.reshape(spent.pop(at), shape)
        return np.empty(shape, tensor.dtype)

    def _copier(self, tensor: Tensor, calls: Calls) -> Picker:
        if calls.steps:
            return lambda _, values: values
        each = max(_BLOCK_BYTES // (np.dtype(tensor.dtype).itemsize * tensor.size or 1), 1)
        counts = (min(each, self._count - start) for start in range(0, self._count, each))
        blocks = [np.empty((count, *tensor.shape), tensor.dtype) for count in counts]

        def copy(index: int, values: Array) -> Array:
            if values.shape != tensor.shape:
                return values.copy()
            kept = blocks[index // each][index % each, ...]
            kept[...] = values
            return kept

        return copy

    def _run(self, calls: Calls, operators: list[Operator], picks: list[tuple[Tensor, _Pick]]) -> None:
        caches = {t: calls.caches[t] for op in operators for t in op.operands if t in calls.caches}
        results = list(dict.fromkeys(tensor for tensor, _ in picks))
        stretch = extract_subgraph(self._model, operators, list(dict.fromkeys([*results, *caches.values()])))
        inputs = stretch.graphs[0].inputs
        known = {t: self.values[source] for t in inputs if (source := self._flow.source(t)) in self.values}
        is_plain = not (calls.steps or self._simulate) and all(x.shape == t.shape for t in known for x in known[t])
        # Each thread needs a session of its own, which a short stretch does not pay for.
        is_short = is_plain and self._count * XNNPACK.total(stretch.graphs[0]) < _NANOSECONDS_WORTH_A_SESSION
        size = batch_size(stretch, self._count, 1 if is_short else _BATCHES_TO_SHARE) if is_plain else 1
        if size > 1:
            stretch = batched(stretch, size)
        own_inputs = dict(zip(inputs, stretch.graphs[0].inputs, strict=True))

        def keep(index: int, arrays: Sequence[Array]) -> None:
            by_tensor = dict(zip(results, arrays, strict=True))
            for tensor, (picker, kept) in picks:
                kept[index] = picker(index, by_tensor[tensor])

        def run_one(session: Session, index: int) -> None:
            sample = {tensor: values[index] for tensor, values in known.items()}
            if calls.steps:
                keep(index, _run_steps(session, sample, calls.steps, caches, results))
            elif self._simulate:
                keep(index, list(map(to_stored, results, session.run(list(map(to_real, inputs, sample.values()))))))
            else:
                session.invoke(list(sample.values()))
                keep(index, session.views(results))

        def run_batch(session: Session, start: int) -> None:
            indices = [min(index, self._count - 1) for index in range(start, start + size)]  # the last is filled up
            for tensor in inputs:
                np.concatenate([known[tensor][at] for at in indices], out=session.views([own_inputs[tensor]])[0])
            session.repeat()
            arrays = session.views(session.graph.outputs)
            for row, index in enumerate(dict.fromkeys(indices)):
                keep(index, [array[row : row + 1] for array in arrays])

        def work(starts: Iterator[int]) -> None:
            session = program.session()
            for start in starts:
                (run_batch if size > 1 else run_one)(session, start)

        with Program(simulated(stretch) if self._simulate else stretch) as program:
            share_out(work, range(0, self._count, size), 1 if is_short else self._threads)


def _run_steps(
    session: Session,
    sample: Mapping[Tensor, Array],
    steps: Sequence[Mapping[Tensor, Array]],
    caches: Mapping[Tensor, Tensor],
    results: list[Tensor],
) -> list[Array]:
    """Each result, with the steps along a first axis."""
    feeds = {cache: np.zeros(cache.shape, cache.dtype) for cache in caches}
    found = [np.empty((len(steps), *tensor.shape), tensor.dtype) for tensor in results]
    for step, own in enumerate(steps):
        feeds |= {**own, **{t: values.reshape(len(steps), *t.shape)[step] for t, values in sample.items()}}
        session.invoke([feeds[tensor] for tensor in session.graph.inputs])
        for cache, written in caches.items():
            np.copyto(feeds[cache], session.views([written])[0])
        for tensor, values in zip(results, found, strict=True):
            values[step] = session.views([tensor])[0]
    return found
