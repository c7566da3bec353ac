"""Classifiers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.task import Figure, Task


class Classify(Task):
    """The first output holds a score for each class, along its last axis."""

    figures: ClassVar = {"agreement": Figure("%", poor=90)}

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> tuple[int, int]:
        same = reference[0].argmax(-1) == actual[0].argmax(-1)
        return int(same.sum()), same.size

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        return {"agreement": percent(*np.sum(records, 0).tolist())}
