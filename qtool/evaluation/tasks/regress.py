"""Models that predict quantities, often in unlike units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.evaluation.sqnr import BEST_DB, rounded_decibels
from qtool.evaluation.tasks.task import Figure, Task
from qtool.model import Array


class Regress(Task):
    """The SQNR of the worst column, which is a position along the last axis of any output."""

    figures: ClassVar = {"sqnr": Figure("dB", poor=20)}

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Array:
        """The signal and the noise of each column."""
        columns = []
        for position in self.answers:
            wanted, got = (self.reading.read(position, outputs[position]) for outputs in (reference, actual))
            is_fixed = wanted.ndim and self.graph.outputs[position].declared_shape[-1:] == wanted.shape[-1:]
            wanted, got = (
                each.reshape(-1, wanted.shape[-1] if is_fixed else 1).astype(float) for each in (wanted, got)
            )
            with np.errstate(invalid="ignore"):
                energies = np.where(np.isfinite(wanted), np.square([wanted, wanted - got]), 0)
            columns.append(energies.sum(1))
        return np.concatenate(columns, 1)

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        signals, noises = np.nan_to_num(np.sum(records, 0), nan=np.inf, posinf=np.inf)
        if not signals.any():
            return {} if noises.any() else {"sqnr": BEST_DB}
        signals, noises = signals[signals > 0], noises[signals > 0]  # a column of zeros has no ratio
        worst = (noises / signals).argmax()
        return {"sqnr": rounded_decibels(float(signals[worst]), float(noises[worst]))}
