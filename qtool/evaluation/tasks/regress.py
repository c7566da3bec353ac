"""Models that predict quantities, often in unlike units."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from qtool.evaluation.corrections import rescaled_outputs
from qtool.evaluation.metric import Outputs
from qtool.evaluation.parts import MOST_QUANTITIES
from qtool.evaluation.sqnr import rounded_decibels
from qtool.evaluation.tasks.task import Figure, Task
from qtool.model import Array, Tensor

# Values that vary by less than a millionth of their size differ only by float32's rounding.
_CONSTANT = 1e-12


class Regress(Task):
    """The error of the worst column against its variation.

    A column is a position along an output's last axis, or along a short first one, where PyTorch has its channels.
    Against the values themselves, a model that always predicts 1013 hPa would score 50 dB.
    """

    figures: ClassVar = {"sqnr": Figure("dB", poor=20)}

    @cached_property
    def _rescaled(self) -> set[int]:
        return rescaled_outputs(self.graph)

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Array:
        """For each column: the count, the sum and the sum of squares of the float values, and the noise."""
        columns = []
        reference, actual = self.postprocessing.comparable(reference, actual)
        for position in self.answers:
            wanted, got = reference[position], actual[position]
            tensor, share = self.graph.outputs[position], self.options.corrections.get(position, 1)
            width = wanted.shape[-1] if wanted.ndim and tensor.declared_shape[-1:] == wanted.shape[-1:] else 1
            columns.append(_sums(wanted.reshape(-1, width), got.reshape(-1, width), share))
            if position in self._rescaled:
                columns.append(_sums_at_unit_size(wanted, got))
            if has_channels_first(tensor) and wanted.shape == got.shape and wanted.shape[1:2] == tensor.shape[1:2]:
                wanted, got = (np.moveaxis(each, 1, -1).reshape(-1, each.shape[1]) for each in (wanted, got))
                columns.append(_sums(wanted, got))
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


def has_channels_first(tensor: Tensor) -> bool:
    """Whether it may have."""
    return len(tensor.shape) > 2 and 1 < tensor.declared_shape[1] <= MOST_QUANTITIES


def _sums_at_unit_size(wanted: Array, got: Array) -> Array:
    """One column, in which a small sample counts as much as a large one. A sample of zeros counts for nothing."""
    wanted, got = (each.reshape(len(wanted) if wanted.ndim > 1 else 1, -1).astype(float) for each in (wanted, got))
    with np.errstate(all="ignore"):
        sizes = np.sqrt(np.square(wanted).mean(axis=1, keepdims=True))
        return _sums((wanted / sizes).reshape(-1, 1), (got / sizes).reshape(-1, 1))


def _sums(wanted: Array, got: Array, share: Array | float = 1) -> Array:
    """Only that `share` of each column's variation is the model's own work."""
    wanted = wanted.astype(float)
    with np.errstate(invalid="ignore"):
        terms = [np.ones_like(wanted), wanted, wanted**2, ((wanted - got) / share) ** 2]
    return np.asarray(np.where(np.isfinite(wanted), terms, 0).sum(1))
