"""What reads a detector's outputs as boxes, and the steps that all layouts share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence

import numpy as np

from qtool.evaluation.metric import Outputs
from qtool.evaluation.postprocessing import softmax
from qtool.evaluation.tasks.precision import Detections, leaders_of, nms
from qtool.model import Array

# YOLOv5's defaults for suppression, which most applications copy.
_MOST_OVERLAP = 0.45
_VALIDATION_OVERLAP = 0.7  # Ultralytics' against labels, where a box may also have several classes
# Boxes show one object if their centres are within this share of its size, and their sizes within this factor.
_SAME_CENTRE, _SAME_SIZE = 0.25, 4.0


class Detector(ABC):
    confident = 0.5  # the score from which this family's own examples show a box
    classes: int | None = None  # how many, if the graph says
    is_sorted = False  # whether a row is a rank and not an anchor, so that the two models' rows do not correspond
    estimates_sizes = False  # of its anchors, so that its boxes compare only with each other
    positions: Sequence[int]  # of the outputs that it reads

    @abstractmethod
    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        """For each photo of the batch. What the shapes leave open is decided by `reference`, the float outputs.

        `validating` suppresses as the family does for its published AP, and not as for showing boxes.
        """

    def extras(self, outputs: Outputs, reference: Outputs) -> Array:
        """The key points or mask coefficients in the first of `positions`, where the float model finds an object."""
        return np.zeros(0)

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        """The outputs that it reads only through a sigmoid."""
        return ()

    def is_plausible(self, reference: Outputs) -> bool:
        """Whether the values are a detector's too, as a table of features for each token has the same shape."""
        return True


def grid_cells(size: tuple[int, int], strides: Sequence[int] = (8, 16, 32)) -> Array:
    """The column, row and stride of each cell of these grids."""
    grids = []
    for stride in strides:
        rows, columns = np.indices((math.ceil(size[1] / stride), math.ceil(size[0] / stride))).reshape(2, -1)
        grids.append(np.stack([columns, rows, np.full_like(rows, stride)], 1))
    return np.concatenate(grids)


def from_distances(rows: Array, centres: Array) -> Array:
    """Centres and sizes, in strides. A row has the distances to the left, top, right and bottom, or logits for each."""
    bins = rows.reshape(-1, 2, 2, rows.shape[1] // 4).swapaxes(0, 1)
    near, far = bins[..., 0] if bins.shape[-1] == 1 else softmax(bins) @ np.arange(bins.shape[-1])
    return np.hstack([centres + (far - near) / 2, far + near])


def suppressed(boxes: Array, chances: Array, least: float, *, validating: bool = False) -> Detections:
    """From each anchor's centre and size, and its chance for each class."""
    anchors = np.flatnonzero(chances.max(1) > least)
    classes = chances[anchors].argmax(1)
    if validating:
        anchors, classes = np.nonzero(chances > least)
    centres, sizes = boxes[anchors, :2], boxes[anchors, 2:]
    found = best_first(np.hstack([centres - sizes / 2, centres + sizes / 2]), chances[anchors, classes], classes, least)
    return nms(found, _VALIDATION_OVERLAP if validating else _MOST_OVERLAP)


def size_corrections(boxes: Array, chances: Array) -> Array:
    """Factors that give the float model's boxes around one object one size, where their anchors' sizes are estimated.

    Otherwise they would not suppress each other, and a change of the best anchor would look like another object.
    """
    sizes, classes = boxes[:, 2:].clip(1e-9), chances.argmax(1)
    logarithms = np.log(sizes)

    def shows_the_same(best: Array, left: Array) -> Array:
        is_same = classes[best, None] == classes[left]
        for axis in (0, 1):
            is_same &= np.abs(boxes[left, axis] - boxes[best, axis, None]) < _SAME_CENTRE * sizes[best, axis, None]
            is_same &= np.abs(logarithms[left, axis] - logarithms[best, axis, None]) < math.log(_SAME_SIZE)
        return np.asarray(is_same)

    return np.asarray(sizes[leaders_of(np.argsort(-chances.max(1), kind="stable"), shows_the_same)] / sizes)


def best_first(corners: Array, scores: Array, classes: Array, least: float) -> Detections:
    usable = np.flatnonzero((scores > least) & np.isfinite(corners).all(1) & np.isfinite(classes))
    order = usable[np.argsort(-scores[usable], kind="stable")]
    return Detections(corners[order].astype(np.float64), scores[order], classes[order].astype(np.int64))


def is_mostly_background(chances: Array) -> bool:
    return bool((chances < 0.2).mean() > 0.8)
