"""Runs a graph a stretch at a time for many samples, keeping only the tensors that are still needed."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np

from qtool.calibration.collect import holds_state
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.quantizer.plan.precision import weight_positions
from qtool.runtime.batches import batch_size, batched
from qtool.runtime.excerpt import excerpt
from qtool.runtime.litert import Program, Session, to_real, to_stored
from qtool.runtime.simulate import simulated
from qtool.workers import share_out

Kept = TypeVar("Kept")
# From a sample's number and a tensor's values to what is kept. The values may lie in LiteRT's memory, so it must copy.
Picker = Callable[[int, Array], Kept]


def seed_tensors(graph: Graph) -> list[Tensor]:
    """What a walker must be given: the inputs, and whatever comes out of state that outlives a run."""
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


def products(op: Operator) -> int:
    """About how many multiplications by weights one run takes."""
    weights, result = sum(op.operand(position).size for position in weight_positions(op)), op.outputs[0]
    return weights * result.size // max(result.shape[-1:] or (1,)) if result.size else 0


class Walker:
    """Ask about operators in their order; each may be edited until it has run."""

    def __init__(
        self, model: Model, graph: Graph, seeds: dict[Tensor, list[Array]], threads: int, simulate: bool = False
    ) -> None:
        self._model, self._values, self._threads, self._simulate = model, dict(seeds), threads, simulate
        self._count = len(next(iter(seeds.values())))
        # XNNPACK folds these away and never writes their outputs, so they join each stretch that needs them.
        self._unpacking = {
            op.outputs[0]: op for op in graph.operators if op.kind == "DEQUANTIZE" and op.operand(0).is_constant
        }
        unpackers = set(self._unpacking.values())
        self._operators = [op for op in graph.operators if not holds_state(op) and op not in unpackers]
        self._positions = {op: position for position, op in enumerate(self._operators)}
        self._last_use = {tensor: position for op, position in self._positions.items() for tensor in op.operands}
        self._done = 0

    def input_of(self, op: Operator, position: int) -> list[Array]:
        """Each sample's stored values."""
        tensor = op.operand(position)
        if tensor not in self._values:
            self._advance(self._positions[op], {})
        return self._values[tensor]

    def results_of(self, pickers: Mapping[Operator, Picker[Kept]]) -> dict[Operator, list[Kept]]:
        """Runs these operators too, and returns what each one's picker keeps of its first output."""
        end = 1 + max(map(self._positions.__getitem__, pickers))
        found = self._advance(end, {op.outputs[0]: picker for op, picker in pickers.items()})
        return dict(zip(pickers, found, strict=True))

    def _advance(self, end: int, pickers: Mapping[Tensor, Picker[Kept]]) -> list[list[Kept]]:
        stretch, self._done = self._operators[self._done : end], end
        needed = [result for op in stretch for result in op.outputs if self._is_needed(result)]
        found = self._run(stretch, [*pickers.items(), *((tensor, _whole) for tensor in needed)])
        self._values = {tensor: values for tensor, values in self._values.items() if self._is_needed(tensor)}
        self._values |= zip(needed, found[len(pickers) :], strict=True)
        return found[: len(pickers)]

    def _is_needed(self, tensor: Tensor) -> bool:
        return self._last_use.get(tensor, -1) >= self._done

    def _run(self, operators: list[Operator], wanted: list[tuple[Tensor, Picker[Any]]]) -> list[list[Any]]:
        unpackers = dict.fromkeys(self._unpacking[t] for op in operators for t in op.operands if t in self._unpacking)
        results = list(dict.fromkeys(tensor for tensor, _ in wanted))
        stretch = excerpt(self._model, [*unpackers, *operators], results)
        inputs = stretch.graphs[0].inputs
        found: list[list[Any]] = [[None] * self._count for _ in wanted]
        is_as_declared = all(values.shape == tensor.shape for tensor in inputs for values in self._values[tensor])
        size = batch_size(stretch, self._count) if is_as_declared and not self._simulate else 1
        if size > 1:
            stretch = batched(stretch, size)

        def keep(index: int, arrays: Sequence[Array]) -> None:
            by_tensor = dict(zip(results, arrays, strict=True))
            for kept, (tensor, picker) in zip(found, wanted, strict=True):
                kept[index] = picker(index, by_tensor[tensor])

        def run_one(session: Session, index: int) -> None:
            sample = [self._values[tensor][index] for tensor in inputs]
            if self._simulate:
                keep(index, list(map(to_stored, results, session.run(list(map(to_real, inputs, sample))))))
            else:
                session.invoke(sample)
                keep(index, session.views(results))

        def run_batch(session: Session, start: int) -> None:
            indices = [min(index, self._count - 1) for index in range(start, start + size)]  # the last is filled up
            session.invoke([np.concatenate([self._values[tensor][index] for index in indices]) for tensor in inputs])
            arrays = session.views(session.graph.outputs)
            for row, index in enumerate(dict.fromkeys(indices)):
                keep(index, [array[row : row + 1] for array in arrays])

        def work(starts: Iterator[int]) -> None:
            session = program.session()
            for start in starts:
                (run_batch if size > 1 else run_one)(session, start)

        with Program(simulated(stretch) if self._simulate else stretch) as program:
            share_out(work, range(0, self._count, size), self._threads)
        return found


def _whole(_: int, values: Array) -> Array:
    return values.copy()
