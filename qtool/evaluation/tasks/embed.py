"""Models whose output is a vector to be compared with others."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.data.token_inputs import is_for_each_token
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.task import Figure, Task
from qtool.model import Array

_NEIGHBOURS = 5
# Neighbours take time by the square of the samples, and memory by the vectors' length, so both are thinned out.
_MOST_VECTORS, _MOST_VALUES = 2000, 4096
# Neighbours change with the error over the distance between samples. So it counts more where all vectors point much the
# same way, as E5's do, but at most ten times, since the samples may just be alike.
_USUAL_SPREAD, _LEAST_SHARE = 0.5, 0.1


class Vectors(NamedTuple):
    cosines: Array  # one for each row of the batch
    pairs: Array | None  # the float and the quantized rows, of length 1


class Embed(Task):
    figures: ClassVar = {"cosine": Figure(poor=0.95, whole=1), "neighbours": Figure("%", whole=100)}

    def choose_outputs(self) -> Sequence[int]:
        self._is_for_each_token = is_for_each_token(self.graph, self.graph.outputs[self.answers[0]])
        return self.answers[:1]

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Vectors:
        wanted, got = (outputs[self.answers[0]] for outputs in (reference, actual))
        batch = len(wanted) if wanted.ndim > 1 else 1
        pairs = np.stack([wanted.reshape(batch, -1), got.reshape(batch, -1)]).astype(np.float64)
        cosines = np.where((pairs[0] == pairs[1]).all(1), 1, _unit(pairs).prod(0).sum(1))
        if len(self.records) * batch >= _MOST_VECTORS:
            return Vectors(cosines, None)
        if wanted.ndim == 3 and self._is_for_each_token:  # texts differ in length, so their means are compared
            pairs = pairs.reshape(2, *wanted.shape).mean(axis=2)
        return Vectors(cosines, _unit(pairs[..., :: math.ceil(pairs.shape[2] / _MOST_VALUES)]).astype(np.float32))

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        figures = {"cosine": round(float(np.concatenate([record.cosines for record in records]).mean()), 6)}
        if (vectors := _distinct_pairs(records)) is None:
            return figures
        count = min(_NEIGHBOURS, (vectors.shape[1] - 1) // 2)
        before, after = (_nearest(side, count) for side in vectors)
        return figures | {"neighbours": percent(int((before[:, :, None] == after[:, None]).sum()), before.size)}

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """Above a cosine of 0.99 it follows the angle, as 1 - cosine falls with the square of the error."""
        lost = max(1 - float(np.concatenate([record.cosines for record in records]).mean()), 0)
        if (vectors := _distinct_pairs(self.records)) is not None:
            spread = float(vectors[0].var(axis=0, ddof=1, dtype=np.float64).sum())  # 1 - the cosine between samples
            lost /= np.clip(spread / _USUAL_SPREAD, _LEAST_SHARE, 1)
        return max(lost, 0.1 * math.sqrt(lost))


def _distinct_pairs(records: Sequence[Vectors]) -> Array | None:
    """[the two models, vectors, values], if there are a few. A sample drawn twice would be its own neighbour."""
    pairs = list({id(record): record.pairs for record in records if record.pairs is not None}.values())
    if len({each.shape[2] for each in pairs}) != 1 or (vectors := np.concatenate(pairs, 1)).shape[1] < 3:
        return None
    return vectors


def _unit(vectors: Array) -> Array:
    vectors = np.where(np.isfinite(vectors).all(-1, keepdims=True), vectors, 0)
    return np.asarray(vectors / np.maximum(np.linalg.norm(vectors, axis=-1, keepdims=True), 1e-300))


def _nearest(vectors: Array, count: int) -> Array:
    distances = -(vectors.astype(np.float64) @ vectors.T)
    np.fill_diagonal(distances, np.inf)
    return np.argpartition(distances, count - 1, axis=1)[:, :count]
