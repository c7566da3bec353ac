"""Measures what a change to some channels of one tensor does to the outputs, while all else stays exact."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from qtool.calibration.collect import values_of
from qtool.evaluation.sensitivity import Overwriting, SensitivityProbe
from qtool.model import Array, Model, Operator, Tensor
from qtool.quantizer.techniques.gptq.walker import products
from qtool.runtime.excerpt import excerpt
from qtool.runtime.litert import Session
from qtool.runtime.subsets import Subset, sample_ids
from qtool.workers import share_out

Outcome = TypeVar("Outcome")

_RUN_COST = 2e6  # what starting one run costs, in products


class Downstream(NamedTuple):
    """What comes after the tensor, for one thread to run."""

    run: Callable[[Sequence[Array], Array], list[Array]]  # takes the inputs, and what overwrites the tensor
    starts: list[list[Array]]  # each sample's inputs
    position: int  # of the tensor among them
    exact: list[list[Array]]  # each sample's outputs
    energies: Array  # of each output

    def error(self, channels: Array, change: Callable[[Array], Array]) -> float:
        """Relative to the signal, less the mean that bias correction will remove. Unchanged samples are not run."""
        squares = np.zeros(len(self.energies))
        sums = [np.zeros(min(map(len, output))) for output in zip(*self.exact, strict=True)]
        for start, exact in zip(self.starts, self.exact, strict=True):
            before = start[self.position][..., channels]
            if np.array_equal(after := change(before), before):
                continue
            changed = start[self.position].copy()
            changed[..., channels] = after
            for output, (got, wanted, total) in enumerate(zip(self.run(start, changed), exact, sums, strict=True)):
                if len(got) >= len(total):
                    noise = got[: len(total)] - wanted[: len(total)]
                    squares[output] += noise @ noise
                    total += noise
        means = np.array([total @ total for total in sums]) / len(self.starts)
        return float(((squares - means) / self.energies).sum())


class ChannelErrors:
    def __init__(self, model: Model, subsets: Sequence[Subset], threads: int) -> None:
        self._model, self._subsets, self._threads = model, subsets, threads
        self.count, graph = len(sample_ids(subsets)), model.graphs[0]
        # A softmax hides the error on every sample that it is sure of, which leaves too few to choose by.
        self._logits = {op.outputs[0]: op.operand(0) for op in graph.operators if op.kind == "SOFTMAX"}
        self._outputs = [self._logits.get(tensor, tensor) for tensor in graph.outputs if tensor.dtype == "float32"]

    def cost(self, tensor: Tensor) -> float:
        """Of one pass over the samples, in products."""
        return self.count * (_RUN_COST + sum(products(op) + 16 * op.outputs[0].size for op in self._after(tensor)))

    def reaches_output(self, tensor: Tensor) -> bool:
        return any(result in self._outputs for op in self._after(tensor) for result in op.outputs)

    def try_each(
        self, tensor: Tensor, channel_sets: Sequence[Array], measure: Callable[[Downstream, Array], Outcome]
    ) -> list[Outcome]:
        operators = self._after(tensor)
        outputs = [result for op in operators for result in op.outputs if result in self._outputs]
        rest = excerpt(self._model, operators, outputs)
        position = rest.graphs[0].inputs.index(tensor)
        starts = values_of(self._model, rest.graphs[0].inputs, self._subsets, self._threads)
        outcomes: dict[int, Outcome] = {}

        def runner(session: Session) -> Callable[[Sequence[Array], Array], list[Array]]:
            return lambda inputs, values: list(
                map(self._as_row, outputs, Overwriting(session, [[values]], [0]).run(inputs))
            )

        def work(indices: Iterator[int]) -> None:
            downstream = Downstream(runner(probe.program.session()), starts, position, exact, energies)
            outcomes.update((index, measure(downstream, channel_sets[index])) for index in indices)

        with SensitivityProbe(rest, 0, [tensor]) as probe:
            exact = list(map(runner(probe.program.session()), starts, (start[position] for start in starts)))
            energies = np.sum([[row @ row for row in rows] for rows in exact], axis=0) + 1e-30
            share_out(work, range(len(channel_sets)), self._threads)
        return [outcomes[index] for index in range(len(channel_sets))]

    def _after(self, tensor: Tensor) -> list[Operator]:
        reached, operators = {tensor}, []
        for op in self._model.graphs[0].operators:
            if reached.intersection(op.operands):
                reached.update(op.outputs)
                operators.append(op)
        return operators

    def _as_row(self, output: Tensor, values: Array) -> Array:
        if output in self._logits.values():
            values = values - values.mean(axis=-1, keepdims=True)
        return np.where(np.isfinite(values), values, 0).astype(np.float64).reshape(-1)
