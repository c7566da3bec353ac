"""Text and speech recognizers that are trained with CTC: each step has a score for each character, and for a blank."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.postprocessing import tail
from qtool.evaluation.tasks.classify import Decisions, decide, expected_changes, joined
from qtool.evaluation.tasks.task import Answer, Figure, Task
from qtool.model import Array, Graph, Tensor
from qtool.operators import record_of

_FEWEST_STEPS, _FEWEST_CLASSES = 12, 10
_BLANK_SHARES = 0.25, 0.97
_LONGEST_BURST = 4  # between blanks, on average. A character is a spike, whereas a sound, a pitch or a mask lasts.
_COORDINATES = range(2, 10)  # of a point, with its normal and colour
_CLOSE_SHARE = 0.04  # narrower than a classifier's, as there are many more steps than samples
_STEPS_FOR_AN_EDIT = 2  # neighbouring steps change together: 1.4 to 4 did in PP-OCRv4 and wav2vec2


class Line(NamedTuple):
    characters: int  # of the float model's
    edits: int
    steps: Decisions
    matters: Array  # for each step, whether its second-best class would change the text


class _Layout(NamedTuple):
    classes_first: bool  # ahead of the steps, as in LPRNet
    batch: int

    @classmethod
    def of(cls, graph: Graph, output: Tensor) -> _Layout:
        """The last layer has a channel for each class."""
        widths = {op.outputs[0].shape[-1:] for op in tail(graph, output) if record_of(op).is_layer}
        batch = next((tensor.shape[0] for tensor in graph.inputs if tensor.shape), 1)
        return cls(output.shape[-2:-1] in widths and output.shape[-1:] not in widths, batch)

    def by_line(self, values: Array) -> Array:
        """[lines, steps, classes]. PyTorch's CTC puts the steps first."""
        values = np.array(values.swapaxes(-1, -2) if self.classes_first else values, ndmin=3, copy=None)
        return values.swapaxes(0, 1) if values.shape[1] in (1, self.batch) else values


def looks_like_ctc(graph: Graph, output: Tensor, samples: Sequence[Array]) -> bool:
    """`samples` are the float model's."""
    if any(values.ndim != 3 for values in samples):
        return False
    lines = [line for each in map(_Layout.of(graph, output).by_line, samples) for line in each]
    if not lines or any(steps < _FEWEST_STEPS or classes < _FEWEST_CLASSES for steps, classes in map(np.shape, lines)):
        return False
    if any(len(t.shape) == 3 and len(lines[0]) in t.shape and min(t.shape[1:]) in _COORDINATES for t in graph.inputs):
        return False  # a class for each point of a cloud
    paths = [line.argmax(1) for line in lines]
    blank = _blank(steps := np.concatenate(paths), lines[0].shape[1])
    spoken = steps[steps != blank]
    bursts = sum(np.diff(path == blank, prepend=True)[path != blank].sum() for path in paths)
    has_blanks = _BLANK_SHARES[0] <= 1 - spoken.size / steps.size <= _BLANK_SHARES[1]
    return has_blanks and len(set(spoken.tolist())) > 2 and bool(spoken.size <= _LONGEST_BURST * bursts)


class Transcribe(Task):
    """Reads the best class of each step, drops repeats and blanks, and compares the texts."""

    figures: ClassVar = {"characters": Figure("%", poor=95, whole=100), "texts": Figure("%", whole=100)}
    margin = 0.005  # which already changes one in ten texts of twenty characters
    has_classes = True

    def choose_outputs(self) -> Sequence[int]:
        outputs = self.graph.outputs
        shapes = {at: outputs[at].shape for at in self.answers if outputs[at].dtype not in ("int32", "int64")}
        if not (found := [at for at, shape in shapes.items() if len(shape) in (2, 3) and shape[-1] > 1]):
            raise self.misfit("an output with a score for each step and character")
        self._position = found[0]
        self._layout = _Layout.of(self.graph, outputs[found[0]])
        return found[:1]

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> list[Line]:
        wanted, got = (self._layout.by_line(each[self._position]) for each in (reference, actual))
        if wanted.shape != got.shape:
            got = np.full(wanted.shape, np.nan)
        are_logits = self.postprocessing.holds_logits(self._position, wanted[0])
        return [_line(*pair, are_logits) for pair in zip(wanted, got, strict=True)]

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        lines = _all_lines(records)
        count, edits = sum(line.characters for line in lines), sum(line.edits for line in lines)
        figures = {"characters": percent(max(count - edits, 0), count)} if count else {}
        return figures | {"texts": percent(sum(not line.edits for line in lines), len(lines))}

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """As a classifier's, for the steps that matter. Most close calls only move a character by a step."""
        lines, known = _all_lines(records), _all_lines(self.options.float_records or self.records)
        margins = np.concatenate([line.steps.margins[line.matters, 0] for line in known])
        if not margins.size:
            return 0.0
        changes = expected_changes(margins, joined([line.steps for line in lines]), _CLOSE_SHARE)
        expected = changes * margins.size / _STEPS_FOR_AN_EDIT / max(sum(line.characters for line in known), 1)
        # Errors that strike only a few lines are not noise. What they did change counts, at half for its luck.
        return max(expected, super().estimate_loss(records) / 2)

    def records_for_loss(self, float_outputs: Iterable[Outputs]) -> list[Any]:
        return [self.measure(outputs, outputs, None) for outputs in float_outputs]

    def change(self, reference: Outputs, actual: Outputs) -> float:
        return sum(line.edits for line in self.measure(reference, actual, None))

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        scores, exact = (self._layout.by_line(each[self._position])[0] for each in (outputs, reference))
        text = _collapsed(scores.argmax(1), _blank(exact.argmax(1), exact.shape[1]))
        return Answer(f"classes {' '.join(map(str, text))}" if text else "no text")

    def silence(self) -> str | None:
        if any(line.characters for line in _all_lines(self.records)):
            return None
        return "The float model reads no character in these samples. Check how they are prepared."


def _all_lines(records: Sequence[list[Line]]) -> list[Line]:
    return [line for record in records for line in record]


def _line(wanted: Array, got: Array, are_logits: bool) -> Line:
    steps = decide(wanted, got, are_logits)
    path, blank = steps.before, _blank(steps.before, wanted.shape[1])
    text, other = _collapsed(path, blank), _collapsed(steps.after, blank)
    rivals = np.where(np.arange(wanted.shape[1]) == path[:, None], -math.inf, wanted).argmax(1)
    earlier, later = np.r_[blank, path[:-1]], np.r_[path[1:], blank]
    # The border between two neighbours moves, or a character grows or shrinks by a step beside a blank.
    is_border = ((earlier == path) & (later == rivals)) | ((earlier == rivals) & (later == path))
    character = np.where(path == blank, rivals, path)
    is_edge = ((path == blank) | (rivals == blank)) & ((earlier == character) != (later == character))
    return Line(len(text), _edits(text, other), steps, ~(is_border | is_edge))


def _edits(text: list[int], other: list[int]) -> int:
    """The Levenshtein distance, a row at a time."""
    if text == other:
        return 0
    row = places = np.arange(len(other) + 1)
    for character in text:
        row = np.r_[row[0] + 1, np.minimum(row[1:] + 1, row[:-1] + np.not_equal(other, character))]
        row = np.minimum.accumulate(row - places) + places
    return int(row[-1])


def _blank(path: Array, classes: int) -> int:
    """PyTorch has it first, and TensorFlow last."""
    return 0 if (path == 0).sum() >= (path == classes - 1).sum() else classes - 1


def _collapsed(path: Array, blank: int) -> list[int]:
    return list(path[(path != blank) & (np.diff(path, prepend=blank) != 0)].tolist())
