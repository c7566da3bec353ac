"""Average precision of boxes, as COCO defines it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.data.boxes import TrueBoxes
from qtool.model import Array

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_MOST_OF_A_CLASS = 100


class Detections(NamedTuple):
    """Those of one photo, the best first."""

    corners: Array  # left, top, right and bottom, as shares of the input's width and height
    scores: Array
    classes: Array

    def pick(self, which: Array | list[int]) -> Detections:
        return Detections(self.corners[which], self.scores[which], self.classes[which])


class Matches(NamedTuple):
    """One photo's detections, held against its true boxes."""

    scores: Array
    classes: Array
    hits: Array  # for each of the OVERLAPS and each detection: 1 right, 0 wrong, -1 within a crowd
    true_classes: Array


def overlaps(first: Array, second: Array, crowds: Array | bool = False) -> Array:
    """Intersection over union of each pair. With a crowd it is over the first box alone, as any part of one will do."""
    sides = np.minimum(first[:, None, 2:], second[:, 2:]) - np.maximum(first[:, None, :2], second[:, :2])
    shared = sides.clip(0).prod(-1)
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second))
    return np.asarray(shared / np.maximum(np.where(crowds, own[:, None], own[:, None] + other - shared), 1e-20))


def suppress(found: Detections, most_overlap: float) -> Detections:
    """Keeps the best of the boxes of one class that overlap."""
    rivals = (overlaps(found.corners, found.corners) > most_overlap) & (found.classes[:, None] == found.classes)
    beaten, kept = np.zeros(len(rivals), bool), []
    for index in range(len(rivals)):
        if not beaten[index]:
            kept.append(index)
            beaten |= rivals[index]
    return found.pick(kept)


def match(found: Detections, truth: TrueBoxes) -> Matches:
    """Each detection in turn takes the free true box of its class that it overlaps most."""
    ranks = np.tril(found.classes[:, None] == found.classes, -1).sum(1)
    found = found.pick(ranks < _MOST_OF_A_CLASS)
    shares = overlaps(found.corners, truth.corners, truth.crowds) * (found.classes[:, None] == truth.classes)
    hits = np.zeros((len(OVERLAPS), len(shares)), np.int8)
    free = np.tile(~truth.crowds, (len(OVERLAPS), 1))
    for index in np.flatnonzero(shares.max(1, initial=0) >= OVERLAPS[0]):
        offers = shares[index] * free
        best, is_hit = offers.argmax(1), offers.max(1) >= OVERLAPS
        free[is_hit, best[is_hit]] = False
        hits[:, index] = np.where(is_hit, 1, -1 * ((shares[index] * truth.crowds).max() >= OVERLAPS))
    return Matches(found.scores, found.classes, hits, truth.classes[~truth.crowds])


def average_precisions(photos: Sequence[Matches], by_class: bool) -> Array | None:
    """One for each of the OVERLAPS; None if there is no true box.

    `by_class` is COCO's mean over classes, at 101 recalls. Otherwise all boxes share one curve, whose whole area is
    taken: on a few photos most classes have one or two boxes, and their mean would be mostly chance.
    """
    scores, classes, hits, true_classes = (np.concatenate(field, axis=-1) for field in zip(*photos, strict=True))
    if not true_classes.size:
        return None
    order = np.argsort(-scores, kind="stable")
    hits, classes = hits[:, order], classes[order]
    if not by_class:
        return np.asarray((_precisions(hits) * (hits > 0)).sum(1) / true_classes.size)
    kinds, counts = np.unique(true_classes, return_counts=True)
    return np.asarray(np.mean([_sampled(hits[:, classes == k], n) for k, n in zip(kinds, counts, strict=True)], 0))


def _precisions(hits: Array) -> Array:
    """At each detection, the best precision that any lower threshold reaches."""
    precisions = (hits > 0).cumsum(1) / np.maximum((hits >= 0).cumsum(1), 1)
    return np.asarray(np.maximum.accumulate(precisions[:, ::-1], axis=1)[:, ::-1])


def _sampled(hits: Array, true_boxes: int) -> list[float]:
    curves = zip(np.pad(_precisions(hits), ((0, 0), (0, 1))), (hits > 0).cumsum(1) / true_boxes, strict=True)
    return [float(precisions[np.searchsorted(recalls, _RECALLS)].mean()) for precisions, recalls in curves]
