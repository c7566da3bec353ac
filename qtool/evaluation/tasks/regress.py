"""Models that predict quantities, often in unlike units."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.evaluation.sqnr import rounded_decibels
from qtool.evaluation.tasks.task import Figure, Task
from qtool.model import Array

# Values that vary by less than a millionth of their size differ only by float32's rounding.
_CONSTANT = 1e-12


class Regress(Task):
    """The error of the worst column against its variation. A column is a position along an output's last axis.

    Against the values themselves, a model that always predicts 1013 hPa would score 50 dB.
    """

    figures: ClassVar = {"sqnr": Figure("dB", poor=20)}

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Array:
        """For each column: the count, the sum and the sum of squares of the float values, and the noise."""
        columns = []
        for position in self.answers:
            wanted, got = (self.postprocessing.read(position, outputs[position]) for outputs in (reference, actual))
            is_fixed = wanted.ndim and self.graph.outputs[position].declared_shape[-1:] == wanted.shape[-1:]
            wanted, got = (
                each.reshape(-1, wanted.shape[-1] if is_fixed else 1).astype(float) for each in (wanted, got)
            )
            with np.errstate(invalid="ignore"):
                terms = [np.ones_like(wanted), wanted, wanted**2, (wanted - got) ** 2]
            columns.append(np.where(np.isfinite(wanted), terms, 0).sum(1))
        return np.concatenate(columns, 1)

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        counts, sums, squares, noises = np.nan_to_num(np.sum(records, 0), nan=np.inf, posinf=np.inf)
        if not squares.any():
            return {}
        variations = squares - sums**2 / np.maximum(counts, 1)
        # A constant column is set against its size, and one of zeros against the least of the others.
        signals = np.where(variations > _CONSTANT * squares, variations, squares)
        signals[signals == 0] = signals[signals > 0].min()
        worst = (noises / signals).argmax()
        return {"sqnr": rounded_decibels(float(signals[worst]), float(noises[worst]))}
