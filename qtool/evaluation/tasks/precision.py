"""Average precision of boxes, as COCO defines it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from qtool.model import Array

if TYPE_CHECKING:
    from qtool.data.boxes import TrueBoxes

OVERLAPS = np.linspace(0.5, 0.95, 10)
_RECALLS = np.linspace(0, 1, 101)
_BOXES_AT_ONCE = 64  # that are held against all the others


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


def iou(first: Array, second: Array, crowds: Array | bool = False) -> Array:
    """Intersection over union of each pair. With a crowd it is over the first box alone, as any part of one will do."""
    across, down = (
        (np.minimum(first[:, None, at + 2], second[:, at + 2]) - np.maximum(first[:, None, at], second[:, at])).clip(0)
        for at in (0, 1)
    )
    shared = across * down
    own, other = ((boxes[:, 2:] - boxes[:, :2]).prod(-1) for boxes in (first, second))
    return np.asarray(shared / np.maximum(np.where(crowds, own[:, None], own[:, None] + other - shared), 1e-20))


def nms(found: Detections, most_overlap: float) -> Detections:
    """Keeps the best of the boxes of one class that overlap."""

    def suppresses(best: Array, left: Array) -> Array:
        overlaps = iou(found.corners[best], found.corners[left]) > most_overlap
        return np.asarray(overlaps & (found.classes[best, None] == found.classes[left]))

    leaders = leaders_of(order := np.arange(len(found.scores)), suppresses)
    return found.pick(order[leaders == order])


def leaders_of(order: Array, absorbs: Callable[[Array, Array], Array]) -> Array:
    """For each box, the first in this order that absorbs it and is not absorbed itself; or else the box itself.

    `absorbs` tells that for each pair of some boxes and some others. The memory grows only as the boxes do.
    """
    leaders, left = np.arange(len(order)), order
    while left.size:
        best = left[:_BOXES_AT_ONCE]
        absorbed, is_free = absorbs(best, left), np.ones(len(left), bool)
        for at, index in enumerate(best.tolist()):
            if is_free[at]:
                is_free[at] = False
                leaders[left[taken := absorbed[at] & is_free]] = index
                is_free ^= taken
        left = left[is_free]
    return leaders


def pair_scores(first: Detections, second: Detections) -> Array:
    """Two models' detections as sets. Each row is an object's score in each, 0 where it is missing, and the overlap."""
    rows, free = np.zeros((len(first.scores), 3)), np.ones(len(second.scores), bool)
    rows[:, 0] = first.scores
    for start in range(0, len(rows), _BOXES_AT_ONCE):
        some = first.pick(list(range(len(rows))[start : start + _BOXES_AT_ONCE]))
        shares = iou(some.corners, second.corners)
        shares[(some.corners[:, None] == second.corners).all(-1)] = 1  # even without an area
        ours, theirs = np.nonzero((shares >= OVERLAPS[0]) & (some.classes[:, None] == second.classes))
        overlaps = shares[ours, theirs]
        # The same box if it is there; else the best, which is the one that an application would show.
        for pair in np.lexsort((overlaps, second.scores[theirs], overlaps == 1, -ours))[::-1].tolist():
            row, rival = rows[start + ours[pair]], theirs[pair]
            if free[rival] and not row[2]:
                row[1:], free[rival] = (second.scores[rival], overlaps[pair]), False
    return np.vstack([rows, second.scores[free, None] * (0, 1, 0)])


def match(found: Detections, truth: TrueBoxes) -> Matches:
    """Each detection in turn takes the free true box of its class that it overlaps most."""
    shares = iou(found.corners, truth.corners, truth.crowds) * (found.classes[:, None] == truth.classes)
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
