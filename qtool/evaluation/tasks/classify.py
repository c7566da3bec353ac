"""Classifiers: how often the two models agree, how often each is right, and whether the difference is noise."""

from __future__ import annotations

import math
import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np

from qtool.errors import FileError, UsageError
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.task import Answer, Figure, Task
from qtool.model import Array, Model, Tensor

if TYPE_CHECKING:
    from qtool.data import SampleSet
    from qtool.evaluation.tasks.truth import Labels

_Z_95 = 1.959964


def paired_interval(lost: int, gained: int, count: int) -> tuple[float, float]:
    """The 95% interval of (lost - gained) / count, for samples that only one of the two models gets right.

    This is Agresti and Min's interval (2005). Half a sample in each of the four cells keeps it from
    collapsing to a point when few or no samples differ.
    """
    total, difference = count + 2, lost - gained
    margin = _Z_95 * math.sqrt(lost + gained + 1 - difference**2 / total)
    return max((difference - margin) / total, -1.0), min((difference + margin) / total, 1.0)


class Counts(NamedTuple):
    rows: int
    agreeing: int
    labelled: int = 0
    top1: int = 0
    top5: int = 0
    lost: int = 0  # right in the float model only
    gained: int = 0


class Classify(Task):
    """Scores the first output that holds a score for each class; failing that, one score or the class itself."""

    figures: ClassVar = {
        "agreement": Figure("%", poor=90, ignores_labels=True),
        "top1": Figure("%", needs_labels=True),
        "top5": Figure("%", needs_labels=True),
    }

    def choose_outputs(self) -> None:
        super().choose_outputs()
        graph, self._labels_name = self.graph, "the labels"
        shape = graph.inputs[0].shape if graph.inputs else ()
        has_batch = len(shape) > 1 and any(tensor.shape[:1] == shape[:1] for tensor in graph.outputs)
        # They differ where --input-shape has set a dynamic batch.
        self._stored_batch, self._batch = (shape[0], self.input_shapes[0][0]) if has_batch else (1, 1)
        outputs = {position: graph.outputs[position] for position in self.answers}
        whole = [position for position, tensor in outputs.items() if self._width(tensor) in (1, *tensor.shape)]
        self._is_one_row = bool(whole)  # otherwise there are scores for each step or token
        self._position = min(whole, key=lambda position: self._width(outputs[position]) == 1, default=self.answers[0])
        self._output = outputs[self._position]
        producer = graph.producers().get(self._output)
        self._threshold = 0.5 if producer and producer.kind == "LOGISTIC" else 0.0

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Counts:
        wanted, got = self._rows(reference), self._rows(actual)
        before, after = self._classes(wanted), self._classes(got)
        agreeing = int((before == after).sum()) if before.shape == after.shape else 0
        if truth is None:
            return Counts(len(before), agreeing)
        was_right, is_right = before == truth, after == truth
        among_five = (np.argsort(-got.astype(float), axis=1, kind="stable")[:, :5] == truth[:, None]).any(1)
        hits = (is_right, among_five if got.shape[1] > 1 else is_right, was_right & ~is_right, is_right & ~was_right)
        return Counts(len(before), agreeing, len(before), *(int(each.sum()) for each in hits))

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        total = _total(records)
        figures = {"agreement": percent(total.agreeing, total.rows)}
        if total.labelled:
            figures |= {"top1": percent(total.top1, total.labelled), "top5": percent(total.top5, total.labelled)}
        return figures

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        row = self._rows(outputs)[:1]
        return Answer(f"class {int(self._classes(row)[0])}, score {float(row.max()):.3g}")

    def accuracy(self) -> dict[str, Any]:
        """Against the labels. Figures are in percent, and drops in percentage points."""
        total = _total(self.records)
        low, high = paired_interval(total.lost, total.gained, total.labelled)
        return {
            "output": self._output.name,
            "float_top1": percent(total.top1 + total.lost - total.gained, total.labelled),
            "top1": percent(total.top1, total.labelled),
            "drop": percent(total.lost - total.gained, total.labelled),
            "drop_interval": [percent(low, 1), percent(high, 1)],
            "significant": low > 0 or high < 0,
            "lost": total.lost,
            "gained": total.gained,
        }

    def warnings(self) -> list[str]:
        classes, right = self._width(self._output), (self.float_result() or {}).get("top1", 100) / 100
        if classes <= 2 or right > min(max(2 / classes, 0.02), 0.4):
            return []
        return [
            f"Even the float model gets only {right:.1%} of {self._labels_name} right. Check that the labels count "
            "from 0, are in the order of the samples, and allow for any background class."
        ]

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        from qtool.data.labels import read_labels
        from qtool.evaluation.tasks.truth import Labels

        if not self._is_one_row:
            raise UsageError(
                "--labels needs a model with an output that holds one score for each class. "
                "For boxes or masks, add --task detect or --task segment."
            )
        is_path, classes = isinstance(labels, str | os.PathLike), max(self._width(self._output), 2)
        self._labels_name = os.fspath(labels) if is_path else "<labels>"
        truth = read_labels(labels, sets, model, classes, self._batch)
        holds_scores = self._output.dtype.startswith("float") or self._width(self._output) > 1
        if holds_scores and truth.max() >= classes:
            cause = f"holds the label {truth.max()}, but the output {self._output.name!r} has {classes} classes"
            raise FileError(self._labels_name, cause, "Give this model's labels, counted from 0.")
        rows = truth.reshape(-1, self._batch)
        return Labels(sets, rows.__getitem__, [rows.astype("<i8")])

    def _width(self, tensor: Tensor) -> int:
        return tensor.size // max(self._stored_batch, 1)

    def _rows(self, outputs: Outputs) -> Array:
        values = np.atleast_1d(outputs[self._position])
        width = self._width(self._output) if self._is_one_row else values.shape[-1]
        return values.reshape(-1, width if width and values.size % width == 0 else values.shape[-1])

    def _classes(self, rows: Array) -> Array:
        if rows.shape[1] > 1:
            return np.asarray(rows.argmax(axis=1))
        return rows[:, 0] > self._threshold if rows.dtype.kind == "f" else rows[:, 0]


def _total(records: Sequence[Counts]) -> Counts:
    return Counts(*map(sum, zip(*records, strict=True)))
