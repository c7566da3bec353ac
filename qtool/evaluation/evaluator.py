"""Measures a candidate against the float model, by running both."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.evaluation.parts import output_parts
from qtool.evaluation.sqnr import BEST_DB, decibels, energies
from qtool.model import Array, Model
from qtool.runtime.subsets import Outputs, Subset, outputs_of, sample_ids
from qtool.targets.target import Target
from qtool.transforms.cut import before_opaque_operators

_SAME_DB = 0.2
_STANDARD_ERRORS = 1.5


class Score(NamedTuple):
    parts: list[tuple[str, float]]  # the SQNR of each output, and of each part of a concatenated one
    noise: Array  # of each sample, relative to the signal

    @property
    def sqnr(self) -> float:
        return min((figure for _, figure in self.parts), default=BEST_DB)

    def is_worse_than(self, other: Score) -> bool:
        """A classifier's error comes from a few doubtful samples, so a lower total must also hold sample by sample."""
        if self.sqnr >= other.sqnr - _SAME_DB:
            return False
        floor = 1e-3 * min(self.noise.mean(), other.noise.mean()) + 1e-30
        ratios = np.log((np.minimum(self.noise, 1e30) + floor) / (np.minimum(other.noise, 1e30) + floor))
        return bool(ratios.mean() > _STANDARD_ERRORS * ratios.std() / math.sqrt(len(ratios)))


class Evaluator:
    def __init__(
        self, reference: Model, subsets: Sequence[Subset], target: Target, threads: int, expected: Outputs | None = None
    ) -> None:
        """`expected` holds the float model's outputs for these samples, if they are known already."""
        self.samples = sample_ids(subsets)
        self._reference, self._subsets, self._target, self._threads = reference, subsets, target, threads
        self._expected = expected or outputs_of(reference, subsets, threads)
        graphs = before_opaque_operators(reference).graphs
        self._parts = [
            (index, part)
            for index in dict.fromkeys(subset.samples.graph_index for subset in subsets)
            for part in output_parts(graphs[index])
            if graphs[index].outputs[part.output].dtype not in ("string", "resource", "variant")
        ]

    def on(self, subsets: Sequence[Subset]) -> Evaluator:
        """A judge of other samples. The reference must not have been edited since."""
        return Evaluator(self._reference, subsets, self._target, self._threads)

    def score(self, model: Model, path: Path | None = None) -> Score:
        """`path` names a file that already holds the model."""
        if self._target.needs_simulation(model):
            from qtool.runtime.simulate import simulated

            model, path = simulated(model), None
        actual = outputs_of(model, self._subsets, self._threads, path)
        figures, noise = [], np.zeros(len(self.samples))
        for graph_index, part in self._parts:
            rows = [row for row, sample in enumerate(self.samples) if sample[0].graph_index == graph_index]
            pairs = [(part.of(self._expected[self.samples[row]]), part.of(actual[self.samples[row]])) for row in rows]
            signals, noises = np.array([energies(*pair) for pair in pairs]).T
            if signals.any() or not part.steps:
                figures.append((part.name, decibels(signals.sum(), noises.sum())))
                with np.errstate(all="ignore"):
                    noise[rows] += np.nan_to_num(noises / signals.sum(), nan=0)
        return Score(figures, noise)
