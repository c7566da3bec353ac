"""Top-1 accuracy of two models on the same samples, and whether their difference is more than noise."""

from __future__ import annotations

import hashlib
import math
import os
from typing import Any

import numpy as np

from qtool.data import SampleSet, read_labels
from qtool.errors import FileError, UsageError
from qtool.evaluation.metric import Outputs, percent
from qtool.model import Array, Graph, Tensor

_Z_95 = 1.959964


def paired_interval(lost: int, gained: int, count: int) -> tuple[float, float]:
    """The 95% interval of (lost - gained) / count, for samples that only one of the two models gets right.

    This is Agresti and Min's interval (2005). Half a sample in each of the four cells keeps it from
    collapsing to a point when few or no samples differ.
    """
    total, difference = count + 2, lost - gained
    margin = _Z_95 * math.sqrt(lost + gained + 1 - difference**2 / total)
    return max((difference - margin) / total, -1.0), min((difference + margin) / total, 1.0)


class Accuracy:
    """Scores the first output that holds a score for each class; failing that, one score or the class itself."""

    def __init__(self, graph: Graph, sets: list[SampleSet], labels: Any) -> None:
        shape = graph.inputs[0].shape if graph.inputs else ()
        has_batch = len(shape) > 1 and any(tensor.shape[:1] == shape[:1] for tensor in graph.outputs)
        # They differ where --input-shape has set a dynamic batch.
        self._stored_batch, self._batch = (shape[0], len(sets[0][0][0])) if has_batch else (1, 1)
        fed_back = {output for output, _ in sets[0].feedback}
        candidates = [
            (self._width(tensor) == 1, position)
            for position, tensor in enumerate(graph.outputs)
            if position not in fed_back and self._width(tensor) in (1, *tensor.shape)
        ]
        if not candidates:
            raise UsageError("--labels needs a model with an output that holds one score for each class.")
        self._position = min(candidates)[1]
        self._output = graph.outputs[self._position]
        producer = graph.producers().get(self._output)
        self._threshold = 0.5 if producer and producer.kind == "LOGISTIC" else 0.0
        self._name = os.fspath(labels) if isinstance(labels, str | os.PathLike) else "<labels>"
        self.truth = self._read(labels, sets)
        self._require_known_classes()
        self._cells = np.zeros((2, 2), np.int64)  # by whether the float model is right, then the quantized one

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        hits = tuple((self._classes(outputs[self._position]) == truth).astype(int) for outputs in (reference, actual))
        np.add.at(self._cells, hits, 1)

    def digest(self) -> str:
        return hashlib.sha256(self.truth.astype("<i8").tobytes()).hexdigest()

    def result(self) -> dict[str, Any]:
        """Figures are in percent, and drops in percentage points."""
        (_, gained), (lost, both) = self._cells.tolist()
        count = int(self._cells.sum())
        low, high = paired_interval(lost, gained, count)
        return {
            "output": self._output.name,
            "float_top1": percent(both + lost, count),
            "top1": percent(both + gained, count),
            "drop": percent(lost - gained, count),
            "drop_interval": [percent(low, 1), percent(high, 1)],
            "significant": low > 0 or high < 0,
            "lost": lost,
            "gained": gained,
        }

    def warnings(self) -> list[str]:
        classes, right = self._width(self._output), self._cells[1].sum() / self._cells.sum()
        if classes <= 2 or right > min(max(2 / classes, 0.02), 0.4):
            return []
        return [
            f"Even the float model gets only {right:.1%} of {self._name} right. Check that the labels count from 0, "
            "are in the order of the samples, and allow for any background class."
        ]

    def _width(self, tensor: Tensor) -> int:
        return tensor.size // max(self._stored_batch, 1)

    def _classes(self, values: Array) -> Array:
        rows = values.reshape(self._batch, -1)
        if rows.shape[1] > 1:
            return np.asarray(rows.argmax(axis=1))
        return rows[:, 0] > self._threshold if rows.dtype.kind == "f" else rows[:, 0]

    def _read(self, labels: Any, sets: list[SampleSet]) -> Array:
        """A row for each sample in use. Labels cover all the data, even where --samples shortens a set."""
        used, available = ([self._batch * n for n in ns] for ns in (map(len, sets), (s.available for s in sets)))
        needed, is_shortened = sum(available[:-1]) + used[-1], used != available or self._batch > 1
        if isinstance(labels, str | os.PathLike):
            truth = read_labels(labels, needed, more_allowed=is_shortened)
        else:
            truth = np.asarray(labels).reshape(-1)
            fits = truth.size >= needed if is_shortened else truth.size == needed
            if not fits or truth.dtype.kind not in "iub" or truth.min() < 0:
                raise UsageError(f"labels must be {needed} class indices from 0, not {truth.size} of {truth.dtype}.")
        starts = np.cumsum([0, *available[:-1]])
        return np.concatenate([truth[i : i + n] for i, n in zip(starts, used, strict=True)]).reshape(-1, self._batch)

    def _require_known_classes(self) -> None:
        classes = max(self._width(self._output), 2)
        holds_scores = self._output.dtype.startswith("float") or self._width(self._output) > 1
        if holds_scores and self.truth.max() >= classes:
            cause = f"holds the label {self.truth.max()}, but the output {self._output.name!r} has {classes} classes"
            raise FileError(self._name, cause, "Give this model's labels, counted from 0.")
