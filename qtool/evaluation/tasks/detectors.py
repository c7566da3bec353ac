"""The ways in which detectors lay out their outputs, each with its way to boxes."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qtool.errors import UsageError
from qtool.evaluation.metric import Outputs
from qtool.evaluation.postprocessing import OutputPostprocessing, last_step, softmax, tail
from qtool.evaluation.tasks.detector import (
    Detector,
    best_first,
    from_distances,
    grid_cells,
    is_mostly_background,
    size_corrections,
    suppressed,
)
from qtool.evaluation.tasks.levels import find_levels
from qtool.evaluation.tasks.precision import OVERLAPS, Detections, iou
from qtool.model import Array, Graph, Operator, Tensor
from qtool.operators import POST_PROCESSOR, Trait, has_trait

_FEWEST_ANCHORS = 16
_DISTANCES = 8  # that NanoDet scores for each side of a box
_COCO_WITH_BACKGROUND = 91
_SSD_SCALES = (10, 10, 5, 5)


def post_processor(graph: Graph) -> Operator | None:
    """The operator that ends an SSD: it decodes the boxes, suppresses them, and sorts them by score."""
    found = (op for op in graph.operators if op.custom_code == POST_PROCESSOR)
    return next((op for op in found if len(op.outputs) == 4 and set(op.outputs[:3]) <= set(graph.outputs)), None)


def find_detector(
    graph: Graph, answers: Sequence[int], postprocessing: OutputPostprocessing, size: tuple[int, int]
) -> Detector | None:
    if op := post_processor(graph):
        return Finished([graph.outputs.index(tensor) for tensor in op.outputs if tensor in graph.outputs], op)
    if levels := find_levels(graph, answers, postprocessing, size):
        return levels
    shapes = {position: graph.outputs[position].shape for position in sorted(answers)}
    lists = {position: shape for position, shape in shapes.items() if len(shape) == 3}
    for boxes, shape in lists.items():
        columns = [position for position, other in shapes.items() if other == shape[:2]]
        if shape[2] == 4 and len(columns) == 2:
            return Finished([boxes, *columns, *(at for at, other in shapes.items() if other == shape[:1])])
    pairs = [
        (boxes, scores)
        for boxes, shape in lists.items()
        for scores, other in shapes.items()
        if scores != boxes and other[:2] == shape[:2] and len(other) <= 3 and shape[2] >= 4
    ]
    if pairs := [
        pair for pair in pairs if shapes[pair[0]][1] >= _FEWEST_ANCHORS and pair[0] not in postprocessing.functions
    ]:
        boxes, scores = min(pairs, key=lambda pair: (shapes[pair[0]][2] != 4, math.prod(shapes[pair[1]])))
        return Anchored(graph, boxes, scores, postprocessing, size)
    tables = [
        position for position, shape in lists.items() if shape[2] == 6 or (min(shape[1:]) >= 5 and max(shape[1:]) > 6)
    ]
    for position in sorted(postprocessing.ranked.keys() & shapes.keys()):
        sides = graph.outputs[position].declared_shape
        if len(sides) in (2, 3) and -1 in sides[-2:] and (sides[-1] == -1 or sides[-1] >= 6):
            return Listed(position, size)
    if not tables:
        return None
    return NanoDet.of(graph, tables[0], size) or Yolo(graph, tables[0], postprocessing, size)


class Finished(Detector):
    """Boxes (top, left, bottom, right), classes, scores and perhaps a count, as TensorFlow's detectors return them."""

    is_sorted = True

    def __init__(self, positions: Sequence[int], op: Operator | None = None) -> None:
        self.positions, self._is_known = positions, op is not None
        if op:
            from flatbuffers import flexbuffers

            self.classes = flexbuffers.Loads(op.custom_options).get("num_classes")

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        boxes, classes, scores = self.positions[:3]
        if not self._is_known and not _is_whole(reference[classes]):
            classes, scores = scores, classes
        chances = outputs[scores]
        for count in self.positions[3:]:  # an application reads no further
            chances = np.where(np.arange(chances.shape[1]) < outputs[count].reshape(-1, 1), chances, 0)
        photos = zip(outputs[boxes], chances, outputs[classes], strict=True)
        return [best_first(corners[:, [1, 0, 3, 2]], score, kind.round(), least) for corners, score, kind in photos]


class Listed(Detector):
    """As many rows of corners, score and class as the graph's own suppression leaves."""

    confident = 0.25
    is_sorted = True

    def __init__(self, position: int, size: tuple[int, int]) -> None:
        self.positions, self._size = [position], np.array(size * 2)

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        tables, exact = (np.array(each[self.positions[0]], ndmin=3) for each in (outputs, reference))
        if tables.size and tables.shape[2] < 6:
            raise UsageError(f"--task detect needs rows of corners, score and class, not of {tables.shape[2]} values.")
        if not tables.size:
            tables = np.zeros((len(tables), 0, 6))
        unit = self._size if (exact if exact.any() else tables)[..., :4].max(initial=0) > 4 else 1
        return [best_first(rows[:, :4] / unit, rows[:, 4], rows[:, 5].round(), least) for rows in tables]

    def extras(self, outputs: Outputs, reference: Outputs) -> Array:
        tables, exact = (np.array(each[self.positions[0]], ndmin=3) for each in (outputs, reference))
        return _extras_of_ranked(tables, exact, self.confident)

    def is_plausible(self, reference: Outputs) -> bool:
        rows = reference[self.positions[0]]
        return not rows.size or (rows.shape[-1] >= 6 and _is_whole(rows[..., 5]) and _is_falling(rows[..., 4]))


class Yolo(Detector):
    """One table. YOLOv5's rows are centre, size, objectness and classes; YOLOv8's columns are centre, size, classes.

    Versions that need no suppression return rows of corners, score and class. YOLOX's rows are YOLOv5's, but its
    exports leave each box as a shift from its cell and the logarithms of its sides.
    """

    confident = 0.25

    def __init__(
        self, graph: Graph, position: int, postprocessing: OutputPostprocessing, size: tuple[int, int]
    ) -> None:
        self._position, self._postprocessing, self._size = position, postprocessing, np.array(size * 2)
        tensor, self.positions = graph.outputs[position], [position]
        self._is_transposed = tensor.shape[1] < tensor.shape[2] != 6  # a few finished boxes are rows too
        width, anchors = tensor.shape[1:] if self._is_transposed else tensor.shape[:0:-1]
        cells = grid_cells(size)
        self._cells = cells if anchors == len(cells) and _has_raw_boxes(graph, tensor) else None
        # One anchor for each cell marks YOLOv8 and later, unless the width is that of objectness and COCO's classes.
        is_like_v5 = anchors != len(cells) or width == 85 or self._cells is not None
        self._has_objectness = not self._is_transposed and width > 5 and is_like_v5
        self._first = 4 + self._has_objectness
        self.classes = self._width_of_scores(graph, tensor) or width - self._first

    def _width_of_scores(self, graph: Graph, tensor: Tensor) -> int | None:
        """Models that also segment or find poses join more columns on behind the scores."""
        op, axis = graph.producers().get(tensor), 1 if self._is_transposed else 2
        if not op or op.kind != "CONCATENATION" or op.options.get("axis", 0) % 3 != axis:
            return None
        widths = [part.shape[axis] for part in op.operands]
        return next((width for at, width in enumerate(widths) if sum(widths[:at]) == self._first), None)

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        tables, exact = self._rows(outputs), self._rows(reference)
        is_in_pixels = self._cells is not None or exact[..., :2].max(initial=0) > 4  # or in shares of the input
        unit = self._size if is_in_pixels else 1
        if self._is_ranked(exact):
            self.is_sorted = True
            return [best_first(rows[:, :4] / unit, rows[:, 4], rows[:, 5].round(), least) for rows in tables]
        found = []
        for table in tables:
            # No score exceeds the objectness, which rules out nearly all rows.
            kept = self._probabilities(table[:, 4], exact) > least if self._has_objectness else slice(None)
            rows = table[kept]
            boxes = rows[:, :4] if self._cells is None else _from_cells(rows[:, :4], self._cells[kept])
            found.append(suppressed(boxes / unit, self._chances(rows, exact), least, validating=validating))
        return found

    def extras(self, outputs: Outputs, reference: Outputs) -> Array:
        exact, end = self._rows(reference), self._first + (self.classes or 0)
        if self._is_ranked(exact):
            return _extras_of_ranked(self._rows(outputs), exact, self.confident)
        if end == exact.shape[2]:
            return super().extras(outputs, reference)
        return np.asarray(self._rows(outputs)[self._chances(exact, exact).max(-1) > self.confident][:, end:])

    def is_plausible(self, reference: Outputs) -> bool:
        exact = self._rows(reference)
        if self._postprocessing.holds_logits(self._position, exact[..., 4:5]):
            return False
        if self._is_ranked(exact):
            return True
        if exact[..., self._first : self._first + (self.classes or 0)].min(initial=0) < -0.5:
            return False  # what would be its class scores is something else
        if np.allclose(reference[self._position].sum(axis=-1), 1, atol=0.01):
            return False  # the probabilities of each step, as a text recognizer has them
        # A box has a size, whereas features and the logits of tokens are of either sign.
        has_sizes = self._cells is not None or bool((exact[..., 2:4] >= 0).mean() > 0.9)
        return has_sizes and is_mostly_background(exact[..., 4])

    def _rows(self, outputs: Outputs) -> Array:
        return outputs[self._position].swapaxes(1, 2) if self._is_transposed else outputs[self._position]

    def _is_ranked(self, exact: Array) -> bool:
        if self._is_transposed or exact.shape[2] < 6:
            return False
        return _is_whole(exact[..., 5]) and _is_falling(exact[..., 4])

    def _probabilities(self, scores: Array, exact: Array) -> Array:
        return self._postprocessing.probabilities(self._position, scores, exact[..., 4:5])

    def _chances(self, rows: Array, exact: Array) -> Array:
        chances = self._probabilities(rows[..., 4 : self._first + (self.classes or 0)], exact)
        return chances[..., :1] * chances[..., 1:] if self._has_objectness else chances


class NanoDet(Detector):
    """One table. Each cell's row has its class scores, and then logits for its distance to each side, in strides."""

    confident = 0.35

    def __init__(self, position: int, classes: int, cells: Array, size: tuple[int, int]) -> None:
        self.positions, self.classes, self._cells, self._size = [position], classes, cells, np.array(size * 2)

    @classmethod
    def of(cls, graph: Graph, position: int, size: tuple[int, int]) -> NanoDet | None:
        table = graph.outputs[position]
        anchors, classes = table.shape[1], table.shape[2] - 4 * _DISTANCES
        joins = (op.operands for op in tail(graph, table) if op.kind == "CONCATENATION" and len(op.operands) == 2)
        scores = (first for first, second in joins if first.size * 4 * _DISTANCES == second.size * classes)
        if not any(last_step(graph, each) == "LOGISTIC" for each in scores):
            return None
        # NanoDet-Plus has a fourth grid, and measures from a cell's corner instead of its centre.
        grids = grid_cells(size) + np.array([0.5, 0.5, 0]), grid_cells(size, (8, 16, 32, 64))
        return next((cls(position, classes, cells, size) for cells in grids if len(cells) == anchors), None)

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        found = []
        for table in outputs[self.positions[0]]:
            chances, logits = np.split(table, [-4 * _DISTANCES], axis=1)
            kept = chances.max(1) > least
            boxes = from_distances(logits[kept], self._cells[kept, :2])
            found.append(suppressed(boxes * self._cells[kept, 2:] / self._size, chances[kept], least))
        return found

    def is_plausible(self, reference: Outputs) -> bool:
        return is_mostly_background(reference[self.positions[0]][..., : self.classes])


def _extras_of_ranked(tables: Array, exact: Array, confident: float) -> Array:
    """What follows the corners, score and class, from the row with the same box. A lost box counts in AP alone."""
    found = [np.zeros(0)]
    for rows, wanted in zip(tables, exact, strict=True) if exact.shape[2] > 6 else ():
        shown = wanted[wanted[:, 4] > confident]
        for row in shown:
            rivals = rows[rows[:, 5].round() == row[5]] if rows.size else shown[:0]
            overlaps = iou(row[None, :4], rivals[:, :4])[0]
            found.append((rivals[overlaps.argmax()] if overlaps.max(initial=0) >= OVERLAPS[0] else row)[6:])
    return np.concatenate(found)


def _has_raw_boxes(graph: Graph, table: Tensor) -> bool:
    """Whether a layer's four channels reach it with no arithmetic on the way."""
    producers, waiting = graph.producers(), [table]
    while waiting:
        op = producers.get(waiting.pop())
        if op and op.kind == "CONV_2D" and op.activation == "NONE" and op.outputs[0].shape[-1:] == (4,):
            return True
        if op and has_trait(op, Trait.JOINS | Trait.REORDERS | Trait.CONVERTS):
            waiting += op.operands
    return False


def _from_cells(boxes: Array, cells: Array) -> Array:
    """Centres and sizes in pixels."""
    return np.asarray(np.hstack([boxes[:, :2] + cells[:, :2], np.exp(boxes[:, 2:].clip(max=9))]) * cells[:, 2:])


class Anchored(Detector):
    """One output with a box for each anchor, and one with its scores."""

    def __init__(
        self, graph: Graph, boxes: int, scores: int, postprocessing: OutputPostprocessing, size: tuple[int, int]
    ) -> None:
        self._graph, self._boxes, self._scores, self._postprocessing = graph, boxes, scores, postprocessing
        self._size, self._stored = np.array(size * 2), _stored_anchors(graph, graph.outputs[boxes])
        self._anchors = _estimated_anchors(graph, graph.outputs[boxes]) if self._stored is None else self._stored
        width, producer = math.prod(graph.outputs[scores].shape[2:]), graph.producers().get(graph.outputs[scores])
        is_softmax = postprocessing.functions.get(scores) == "softmax" or (producer and producer.kind == "SOFTMAX")
        self._is_sigmoid = postprocessing.functions.get(scores) == "sigmoid" or (
            last_step(graph, graph.outputs[scores]) == "LOGISTIC"
        )
        self._first = int(bool(is_softmax) or width == _COCO_WITH_BACKGROUND)  # the background is no detection
        self.classes, self.positions = width - self._first, [boxes, scores]

    def detect(
        self, outputs: Outputs, reference: Outputs, least: float, *, validating: bool = False
    ) -> list[Detections]:
        exact = reference[self._boxes][..., :4]
        boxes, chances = self._decoded(outputs[self._boxes][..., :4], exact), self._chances(outputs, reference)
        if self.estimates_sizes:
            exact_boxes, exact_chances = self._decoded(exact, exact), self._chances(reference, reference)
            for photo, kept in enumerate(chances.max(2) > least):
                boxes[photo, kept, 2:] *= size_corrections(exact_boxes[photo, kept], exact_chances[photo, kept])
        return [suppressed(*photo, least) for photo in zip(boxes, chances, strict=True)]

    def extras(self, outputs: Outputs, reference: Outputs) -> Array:
        return np.asarray(outputs[self._boxes][self._chances(reference, reference).max(-1) > self.confident][:, 4:])

    def is_plausible(self, reference: Outputs) -> bool:
        return is_mostly_background(self._chances(reference, reference))

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        exact = np.atleast_3d(reference[self._scores])
        are_logits = self._postprocessing.holds_logits(self._scores, exact) and not self._beside_background(exact)
        return [self._scores] if are_logits else []

    def _chances(self, outputs: Outputs, reference: Outputs) -> Array:
        scores, exact = (np.atleast_3d(each[self._scores]) for each in (outputs, reference))
        if classes := self._beside_background(exact):
            return (softmax(scores) if self._postprocessing.holds_logits(self._scores, exact) else scores)[..., classes]
        return self._postprocessing.probabilities(self._scores, scores, exact)[..., self._first :]

    def _beside_background(self, exact: Array) -> slice | None:
        """A class that most rows have is the background of a softmax: the first, or DETR's last."""
        if exact.shape[2] == 1 or self._is_sigmoid:
            return None
        even = 0 if self._postprocessing.holds_logits(self._scores, exact) else 0.5
        first, last = np.median(exact[..., [0, -1]], axis=(0, 1)) > even
        return None if first == last else slice(1, None) if first else slice(-1)

    def _decoded(self, boxes: Array, exact: Array) -> Array:
        """Centres and sizes, as shares of the input."""
        positions, sizes = exact[..., :2], exact[..., 2:]
        if (positions > 0).mean() > 0.9 and (sizes > 0).mean() > 0.99:  # the graph has decoded them
            if (sizes > positions).mean() > 0.99:
                boxes = np.concatenate([boxes[..., :2] + boxes[..., 2:], 2 * (boxes[..., 2:] - boxes[..., :2])], -1) / 2
            return boxes / self._size if positions.mean() > 2 else boxes
        centres, extents = self._anchors[:, :2], self._anchors[:, 2:]
        if np.median(sizes) > 3:  # MediaPipe's: pixels from the anchor's centre
            return np.asarray(boxes / self._size + np.pad(centres, ((0, 0), (0, 2))))
        self.estimates_sizes = self._stored is None
        shifts = (boxes / _SSD_SCALES)[..., [1, 0, 3, 2]]
        return np.concatenate([centres + shifts[..., :2] * extents, np.exp(shifts[..., 2:].clip(max=9)) * extents], -1)


def _stored_anchors(graph: Graph, boxes: Tensor) -> Array | None:
    """Centre and size of each. Nothing reads them once the post-processor is cut off."""
    unread = set(graph.tensors) - set(graph.used_tensors())
    stored = (t for t in graph.tensors if t in unread and t.is_constant and t.shape == (boxes.shape[1], 4))
    return next((tensor.real()[:, [1, 0, 3, 2]] for tensor in stored), None)


def _estimated_anchors(graph: Graph, boxes: Tensor) -> Array:
    """From the cells of the maps that the boxes come from."""
    count, producers = boxes.shape[1], graph.producers()

    def maps(tensor: Tensor) -> list[Tensor]:
        op = producers.get(tensor)
        if op and has_trait(op, Trait.JOINS):
            return [found for part in op.operands for found in maps(part)]
        return maps(op.operand(0)) if op and has_trait(op, Trait.RESHAPES | Trait.CONVERTS) else [tensor]

    levels = []
    for tensor in maps(boxes):
        height, width = tensor.shape[1:3] if len(tensor.shape) == 4 else (1, 1)
        rows, columns = np.indices((height, width)).reshape(2, -1) + 0.5
        cells = np.stack(np.broadcast_arrays(columns / width, rows / height, 3 / width, 3 / height), 1).clip(max=1)
        levels.append(cells.repeat(math.prod(tensor.shape[1:]) // boxes.shape[2] // len(cells), 0))
    anchors = np.concatenate(levels)
    return anchors if len(anchors) == count else np.tile([0.5, 0.5, 1, 1], (count, 1))


def _is_whole(values: Array) -> bool:
    return bool((values == values.round()).all())


def _is_falling(scores: Array) -> bool:
    return bool((np.diff(scores) <= 0).all())
