"""Measures candidates against the float model, on samples whose float outputs it keeps."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from qtool.evaluation.goals import SQNR
from qtool.evaluation.metric import Metric
from qtool.evaluation.output_error import OutputError, PartError
from qtool.evaluation.sqnr import BEST_DB
from qtool.evaluation.tasks.task import Task, TaskOptions
from qtool.model import Array, Model
from qtool.runtime.subsets import OutputsBySample, Subset, outputs_of, sample_ids
from qtool.targets.target import Target
from qtool.transforms.cut import before_opaque_operators

# Any change to the scales moves a score by about this much, so a smaller loss is no evidence.
_SAME_DB = 0.2
# A sound technique is dropped by chance about once in 15 times that it seems to lose.
_STANDARD_ERRORS = 1.5


class Score(NamedTuple):
    errors: list[PartError]  # of each output, and of each part of one
    noise: Array  # of each sample, relative to the signal
    task: Task | None

    @property
    def sqnr(self) -> float:
        return min((error.sqnr for error in self.errors), default=BEST_DB)

    @property
    def figures(self) -> dict[str, float]:
        return {**(self.task.result() if self.task else {}), SQNR: self.sqnr}

    def is_worse_than(self, other: Score) -> bool:
        """A classifier's error comes from a few doubtful samples, so a lower total must also hold sample by sample."""
        if self.sqnr >= other.sqnr - _SAME_DB:
            return False
        floor = 1e-3 * min(self.noise.mean(), other.noise.mean()) + 1e-30
        ratios = np.log((np.minimum(self.noise, 1e30) + floor) / (np.minimum(other.noise, 1e30) + floor))
        return bool(ratios.mean() > _STANDARD_ERRORS * ratios.std() / math.sqrt(len(ratios)))


class Evaluator:
    def __init__(
        self,
        reference: Model,
        subsets: Sequence[Subset],
        target: Target,
        task: TaskOptions,
        threads: int,
        known: OutputsBySample | None = None,
        file: Path | None = None,
    ) -> None:
        """`known` holds float outputs that need not be computed again. `file` holds `reference`, if given."""
        self.samples = sample_ids(subsets)
        self.reference, self._subsets, self._target, self._task, self._threads = (
            reference,
            subsets,
            target,
            task,
            threads,
        )
        if known is None or not all(sample in known for sample in self.samples):
            known = outputs_of(reference, subsets, threads, file)
        self._expected = known
        self._graphs = before_opaque_operators(reference).graphs

    def on(self, subsets: Sequence[Subset]) -> Evaluator:
        """An evaluator for other samples."""
        return Evaluator(self.reference, subsets, self._target, self._task, self._threads, self._expected)

    def score(self, model: Model, path: Path | None = None) -> Score:
        """`path` names a file that already holds the model."""
        if self._target.needs_simulation(model):
            from qtool.runtime.simulate import simulated

            model, path = simulated(model), None
        return self.score_outputs(outputs_of(model, self._subsets, self._threads, path))

    def score_outputs(self, actual: OutputsBySample) -> Score:
        """The task is measured on the first signature that has samples."""
        indices = list(dict.fromkeys(samples.graph_index for samples, _ in self.samples))
        task, errors, noise = self._task.start(self._graphs[indices[0]]), [], np.zeros(len(self.samples))
        for index in indices:
            rows = [row for row, (samples, _) in enumerate(self.samples) if samples.graph_index == index]
            output_error = OutputError(self._graphs[index])
            metrics: list[Metric] = [output_error, task] if task and index == indices[0] else [output_error]
            for row in rows:
                for metric in metrics:
                    metric.update(self._expected[self.samples[row]], actual[self.samples[row]])
            for error in output_error.errors:
                if any(error.signals) or not error.part.steps:
                    errors.append(error)
                    with np.errstate(all="ignore"):
                        noise[rows] += np.nan_to_num(np.divide(error.noises, sum(error.signals)), nan=0)
        return Score(errors, noise, task)
