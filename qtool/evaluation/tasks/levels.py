"""Detectors that end ahead of their decoding, as exports for NPUs do: they return raw maps for each stride."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.evaluation.parts import Part, output_parts
from qtool.evaluation.postprocessing import OutputPostprocessing
from qtool.evaluation.tasks.detector import (
    Detector,
    from_distances,
    grid_cells,
    is_mostly_background,
    size_corrections,
    suppressed,
)
from qtool.evaluation.tasks.precision import Detections
from qtool.model import Array, Graph

_STRIDES = (4, 8, 16, 32, 64)
_SIDES = 4
_DISTANCE_WIDTHS = (64, 68, 32, _SIDES)  # logits for 16, 17 or 8 distances to each side, or the distances themselves
_ANCHOR_COUNTS, _NARROWEST_ANCHOR = range(6, 1, -1), 6  # a box, its objectness and one class
# The anchors of Darknet and YOLOv5 grow about evenly between these shares of the input, from level to level.
_ANCHOR_SHARES = 0.025, 0.65
_LEVELS_OF_V5 = 3


class Map(NamedTuple):
    """An output, or a part of one, with some channels for each cell of a grid."""

    part: Part
    stride: int
    width: int
    axes: tuple[int, ...]  # of the grid, or one if it is flattened; none where each cell is a row already, or two rows

    def of(self, outputs: Outputs) -> Array:
        """[photos, rows, channels]"""
        values = self.part.of(outputs)
        if not self.axes:
            return values.reshape(-1, *values.shape[-2:])
        return np.moveaxis(values, self.axes, (1, 2)[: len(self.axes)]).reshape(len(values), -1, self.width)


def find_levels(
    graph: Graph, answers: Sequence[int], postprocessing: OutputPostprocessing, size: tuple[int, int]
) -> Detector | None:
    """None if the model also returns a table or a row, which is then its answer. Other maps may be masks."""
    outputs = {position: graph.outputs[position] for position in answers}
    if any(-1 in tensor.declared_shape[1:] for tensor in outputs.values()):  # their stored shapes show no stride
        return None
    # Flattened grids come second, since a mask may have as many rows as some grid has cells.
    readings = (_detector(graph, answers, postprocessing, size, flattened) for flattened in (False, True))
    found = next(filter(None, readings), None)
    is_whole = found and all(at in found.positions or len(tensor.shape) > 3 for at, tensor in outputs.items())
    return found if is_whole else None


def _detector(
    graph: Graph, answers: Sequence[int], postprocessing: OutputPostprocessing, size: tuple[int, int], flattened: bool
) -> Detector | None:
    parts = [part for part in output_parts(graph) if part.output in answers and len(part.steps) < 3]
    wholes = _maps(graph, [part for part in parts if part.is_whole], size, flattened)
    pieces = _maps(graph, [part for part in parts if not part.is_whole], size, flattened)
    levels: dict[int, list[Map]] = defaultdict(list)
    for whole in wholes:
        own = [each for each in pieces if (each.part.output, each.stride) == (whole.part.output, whole.stride)]
        levels[whole.stride] += own if sum(each.width for each in own) == whole.width else [whole]
    heads = [maps for maps in levels.values() if len(maps) > 1 and any(m.width in _DISTANCE_WIDTHS for m in maps)]
    is_alike = len({tuple(sorted(each.width for each in maps)) for maps in heads}) == 1
    # On one level, PoseNet's maps have the widths of logits too.
    if is_alike and (len(heads) > 1 or any(each.width == _SIDES and len(each.axes) == 2 for each in heads[0])):
        return DistanceLevels(heads, postprocessing, size)
    maps = sorted((each for each in wholes if each.axes and each.stride > _STRIDES[0]), key=lambda each: each.stride)
    is_one_head = len({each.width for each in maps}) == 1 and len({each.stride for each in maps}) == len(maps)
    is_grid = is_one_head and (len(maps) > 1 or not flattened)
    return AnchorLevels(maps, postprocessing, size) if is_grid and _anchor_counts(maps[0]) else None


def _maps(graph: Graph, parts: Sequence[Part], size: tuple[int, int], flattened: bool) -> list[Map]:
    blanks = [np.broadcast_to(np.int8(0), tensor.shape) for tensor in graph.outputs]
    readings = []
    for part in parts:
        shape, found = part.of(blanks).shape, []
        for stride in _STRIDES:
            grid = math.ceil(size[1] / stride), math.ceil(size[0] / stride)
            if min(grid) < 2:
                break
            if len(shape) in (2, 3) and shape[-2] in (math.prod(grid), 2 * math.prod(grid)):
                found.append(Map(part, stride, shape[-1], ()))
            is_flat = flattened and len(shape) in (3, 4) and shape[2] == math.prod(grid)
            places: list[tuple[int, ...]] = [(2,)] if is_flat else []
            places += [(at, at + 1) for at in range(1, len(shape) - 1) if len(shape) > 3 and shape[at : at + 2] == grid]
            found += [Map(part, stride, math.prod(shape[1:]) // math.prod(grid), axes) for axes in places]
        readings += [found] if found and math.prod(shape) else []
    # 80 classes on a grid of 80 by 80 may come first or last, so the other maps decide.
    usual = next((found[0].axes for found in readings if len(found) == 1), (1, 2))
    return [min(found, key=lambda each: each.axes != usual) for found in readings]


def _anchor_counts(level: Map) -> list[int]:
    return [n for n in _ANCHOR_COUNTS if level.width % n == 0 and level.width >= n * _NARROWEST_ANCHOR]


class AnchorLevels(Detector):
    """YOLOv2 to v7. A cell has several anchors, each with a shift, a growth, its objectness and its class scores.

    The file does not hold the anchors' sizes, so they are estimated.
    """

    confident = 0.25
    estimates_sizes = True

    def __init__(self, maps: Sequence[Map], postprocessing: OutputPostprocessing, size: tuple[int, int]) -> None:
        self._maps, self._postprocessing, self._size = maps, postprocessing, size
        self.positions, self._count = [each.part.output for each in maps], 0

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        if not self.is_plausible(reference):
            raise UsageError("--task detect finds no objectness in these maps. Leave it out to judge by SQNR.")
        sides = max(self._size) * np.geomspace(*_ANCHOR_SHARES, len(self._maps) * self._count)
        photos = defaultdict(list)
        for level, anchors in zip(self._maps, sides.reshape(-1, self._count), strict=True):
            cells, exact = grid_cells(self._size, [level.stride]), reference[level.part.output]
            both = (self._by_anchor(level, each, self._count) for each in (outputs, reference))
            for photo, tables in enumerate(zip(*both, strict=True)):
                cell, anchor = np.nonzero(self._chances(level, tables[0][..., 4], exact) > least)
                rows = self._chances(level, np.stack([table[cell, anchor] for table in tables]), exact)
                shifts, growths = self._decoded(rows[..., :2], rows[..., 2:4])
                boxes = np.dstack([(cells[cell, :2] + shifts) * level.stride, growths * anchors[anchor, None]])
                photos[photo].append((*(boxes / (self._size * 2)), *(rows[..., 4:5] * rows[..., 5:])))
        found = []
        for levels in photos.values():
            boxes, exact_boxes, chances, exact_chances = map(np.vstack, zip(*levels, strict=True))
            boxes[:, 2:] *= size_corrections(exact_boxes, exact_chances)
            found.append(suppressed(boxes, chances, least, validating=validating))
        return found

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        """Darknet takes the exponential of a growth, which stays far within what a sigmoid tells apart."""
        return [at for at in self.positions if self._postprocessing.holds_logits(at, reference[at])]

    def is_plausible(self, reference: Outputs) -> bool:
        """The first sample settles the count of anchors: each must have centred shifts, and objectness near 0."""
        level = self._maps[0]

        def fits(count: int) -> bool:
            rows = self._by_anchor(level, reference, count)[..., :5]
            means = self._chances(level, rows, reference[level.part.output]).mean((0, 1))
            return bool((np.abs(means[:, :2] - 0.5) < 0.25).all() and (means[:, 4] < 0.2).all())

        self._count = self._count or next(filter(fits, _anchor_counts(level)), 0)
        return bool(self._count)

    def _decoded(self, shifts: Array, growths: Array) -> tuple[Array, Array]:
        """From their sigmoids. The small Darknet models have fewer levels than YOLOv5, whose formulas are similar."""
        if len(self._maps) < _LEVELS_OF_V5:
            return shifts, growths / (1 - growths).clip(1e-4)
        return 2 * shifts - 0.5, np.square(2 * growths)

    def _by_anchor(self, level: Map, outputs: Outputs, count: int) -> Array:
        values = level.of(outputs)
        return values.reshape(*values.shape[:2], count, -1)

    def _chances(self, level: Map, values: Array, exact: Array) -> Array:
        return self._postprocessing.probabilities(level.part.output, values, exact)


class _Head(NamedTuple):
    scores: Map
    distances: Map
    others: list[Map]  # key points or mask coefficients


class DistanceLevels(Detector):
    """YOLOv8 and later, SCRFD and PicoDet. A cell has class scores, and its distance to each side in strides."""

    def __init__(
        self, levels: Sequence[Sequence[Map]], postprocessing: OutputPostprocessing, size: tuple[int, int]
    ) -> None:
        self._levels, self._postprocessing, self._size = levels, postprocessing, size
        self.positions = sorted({each.part.output for maps in levels for each in maps})
        widths = {each.width for each in levels[0]}
        is_for_faces = 1 in widths and _DISTANCE_WIDTHS[0] not in widths  # as SCRFD and YuNet are
        self.confident = 0.5 if is_for_faces else 0.25
        self._heads: list[_Head] = []

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        photos = defaultdict(list)
        for scores, distances, _ in self._read(reference):
            cells = grid_cells(self._size, [scores.stride])[:, :2] + 0.5
            for photo, (logits, sides) in enumerate(zip(scores.of(outputs), distances.of(outputs), strict=True)):
                kept = np.flatnonzero(self._chances(scores, logits.max(1), reference) > least)
                boxes = from_distances(sides[kept], cells[kept * len(cells) // len(sides)])
                chances = self._chances(scores, logits[kept], reference)
                photos[photo].append((boxes * scores.stride / (self._size * 2), chances))
        joined = (map(np.vstack, zip(*levels, strict=True)) for levels in photos.values())
        return [suppressed(boxes, chances, least, validating=validating) for boxes, chances in joined]

    def extras(self, outputs: Outputs, reference: Outputs) -> Array:
        found = [np.zeros(0)]
        for scores, _, others in self._read(reference):
            shown = self._chances(scores, scores.of(reference).max(-1), reference) > self.confident
            found += [each.of(outputs)[shown].ravel() for each in others]
        return np.concatenate(found)

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        wholes = (head.scores.part.output for head in self._read(reference) if head.scores.part.is_whole)
        return [at for at in wholes if self._postprocessing.holds_logits(at, reference[at])]

    def is_plausible(self, reference: Outputs) -> bool:
        """An anchor's offsets have the same shape as distances, but either sign. Four classes' chances end at 1."""
        heads = self._read(reference)
        distances = np.hstack([each.distances.of(reference) for each in heads])
        chances = (self._chances(each.scores, each.scores.of(reference), reference) for each in heads)
        has_distances = distances.shape[2] > _SIDES or ((distances >= 0).mean() > 0.9 and distances.max() > 1)
        return bool(has_distances) and all(map(is_mostly_background, chances))

    def _read(self, reference: Outputs) -> list[_Head]:
        """The first sample settles which map is which. The scores are the one that is nearest to 0."""
        for maps in self._levels[len(self._heads) :]:
            by_score = sorted(maps, key=lambda each: self._chances(each, each.of(reference), reference).mean())
            distances = next(each for width in _DISTANCE_WIDTHS for each in by_score[::-1] if each.width == width)
            by_score.remove(distances)
            classes = (self._heads[0].scores if self._heads else by_score[0]).width
            by_score.remove(scores := next(each for each in by_score if each.width == classes))
            self._heads.append(_Head(scores, distances, by_score))
        return self._heads

    def _chances(self, scores: Map, values: Array, reference: Outputs) -> Array:
        return self._postprocessing.probabilities(scores.part.output, values, scores.part.of(reference))
