"""Models that give each pixel a class."""

from __future__ import annotations

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.data import SampleSet
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.parts import ends_in_linear_layer
from qtool.evaluation.postprocessing import FUNCTIONS, last_step
from qtool.evaluation.tasks.presence import PresenceTask, present
from qtool.evaluation.tasks.task import Answer, Figure, kappa
from qtool.evaluation.tasks.truth import Labels, photos_of
from qtool.model import Array, Graph, Model, Tensor
from qtool.operators import Trait

_MOST_CLASSES = 1 << 16
_CHANCE = 0.1  # of the IoU, and of Cohen's kappa
_RARE_SHARE = 0.05  # of the foreground
_LEAST_BROKEN_LOSS = 0.25  # half of what the headline must lose
_SHORTEST_SIDE, _MOST_STRETCH = 16, 0.1
_COLOURS = 3
_LARGEST_LOGIT = 100
_CLEAR_LEAD = 1.5  # times that among features, which are much like noise
_CONFIDENT, _COHERENT = 0.8, 0.9  # a typical pixel's highest probability, and the share of neighbours with one class


class Overlap(NamedTuple):
    counts: Array  # for each class: its true pixels, those that the model gives it, and those in both
    is_present: bool


class _Axes(NamedTuple):
    height: int
    width: int
    channels: int
    channels_first: bool


def _axes(shape: tuple[int, ...], image_size: tuple[int, int]) -> _Axes:
    """A mask has the input's proportions."""
    if len(shape) == 3:
        return _Axes(shape[1], shape[2], 1, False)
    last, first = _Axes(shape[1], shape[2], shape[3], False), _Axes(shape[2], shape[3], shape[1], True)
    return min(last, first, key=lambda axes: _stretch(axes, image_size))


def _stretch(axes: _Axes, image_size: tuple[int, int]) -> float:
    width, height = image_size
    return abs(math.log(max(axes.width, 1) * height / (max(axes.height, 1) * width)))


def may_hold_classes(graph: Graph, tensor: Tensor, image_size: tuple[int, int]) -> bool:
    """By the graph alone, before any sample has run."""
    if last_step(graph, tensor) == "ARG_MAX":
        return len(tensor.shape) in (3, 4)
    return len(tensor.shape) == 4 and _axes(tensor.shape, image_size).channels > 1


def looks_like_classes(graph: Graph, tensor: Tensor, samples: Sequence[Array], image_size: tuple[int, int]) -> bool:
    """Whether each pixel gets one of several classes, in patches. The SQNR says little about how many of them change.

    A single score for each pixel does not count: it may be a matte, a depth or a picture, whose values matter.
    """
    if not may_hold_classes(graph, tensor, image_size) or not all(values.size for values in samples):
        return False
    axes = _axes(samples[0].shape, image_size)
    if min(axes.height, axes.width) < _SHORTEST_SIDE or _stretch(axes, image_size) > _MOST_STRETCH:
        return False
    if axes.channels == 1:
        masks = [values[0].squeeze() for values in samples]
    else:
        maps = [np.moveaxis(values[0], 0, -1) if axes.channels_first else values[0] for values in samples]
        masks = [scores.argmax(-1) for scores in maps] if _are_class_scores(graph, tensor, maps) else []
    is_varied = any(np.ptp(mask) for mask in masks)
    return is_varied and bool(np.mean([(mask[1:] == mask[:-1]).mean() for mask in masks]) > _COHERENT)


def _are_class_scores(graph: Graph, tensor: Tensor, maps: Sequence[Array]) -> bool:
    rows = np.concatenate([scores[::4, ::4].reshape(-1, scores.shape[-1]) for scores in maps])
    if rows.dtype.kind != "f" or not np.abs(rows).max() < _LARGEST_LOGIT:
        return False
    if rows.min() >= 0:
        return np.allclose(rows.sum(1), 1, atol=0.01) and bool(np.median(rows.max(1)) > _CONFIDENT)
    is_open = ends_in_linear_layer(graph, tensor, Trait.REORDERS | Trait.PER_CHANNEL)
    # Colours and motions have so few channels too, but only logits move against each other.
    is_balanced = rows.sum(1).var() < 0.1 * rows.var(0).sum()
    says_yes = np.median(rows.max(1)) > 0  # unlike a detector's heat maps
    stands_out = _lead(rows) > _CLEAR_LEAD * _lead(np.random.default_rng(0).normal(size=(256, rows.shape[1])))
    are_logits = is_open and says_yes and (is_balanced or (stands_out and rows.shape[1] > _COLOURS))
    is_confident = np.median(FUNCTIONS["softmax"](rows).max(1)) > _CONFIDENT
    return bool(is_confident and (are_logits or last_step(graph, tensor) == "LOG_SOFTMAX"))


def _lead(rows: Array) -> float:
    """Of a typical row's highest value over the next, as a share of its span."""
    ranked = np.sort(rows)
    return float(np.median((ranked[:, -1] - ranked[:, -2]) / np.maximum(np.ptp(rows, axis=1), 1e-30)))


class Segment(PresenceTask):
    """Scores the output with the most pixels. It holds a score for each class, one score, or the class itself."""

    figures: ClassVar = {"iou": Figure(poor=0.8, whole=1), "pixels": Figure("%", whole=100)}
    has_classes = True

    def choose_outputs(self) -> Sequence[int]:
        maps = [at for at in self.answers if len(self.graph.outputs[at].shape) in (3, 4)]
        if not maps:
            raise self.misfit("an output with a height and a width")
        declared = [at for at in maps if at in self.postprocessing.functions]
        self._position = max(declared or maps, key=lambda at: math.prod(self._axes(self.graph.outputs[at].shape)[:2]))
        return [self._position, *self.choose_presence()]

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Overlap:
        got = self._classes(actual, reference)
        if truth is None:
            wanted = self._classes(reference, reference)
        else:
            wanted = np.stack([mask(got.shape[:0:-1], self._count(reference)) for mask in truth])
            wanted, got = wanted[wanted >= 0], got[wanted >= 0]
        count = self._count(reference) or int(max(wanted.max(initial=1), got.max(initial=1))) + 1
        counts = np.stack([np.bincount(each.ravel(), minlength=count) for each in (wanted, got, got[wanted == got])])
        return Overlap(counts, truth is not None or self.is_present(reference))

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        wanted, got, both = _totals(records)
        if len(wanted) <= 2:  # the first is the background, which is nearly always right and would flatter the figure
            counted = np.flatnonzero((wanted + got) * (0, 1))
        elif self.is_against_labels:
            counted = np.flatnonzero(wanted)
        else:  # a few stray pixels would count as much as any class
            counted = np.flatnonzero(wanted >= min(len(records), wanted.max()))
        shares = both[counted] / (wanted + got - both)[counted]
        figures = {"iou": round(float(shares.mean()), 4)} if shares.size else {}
        return figures | {"pixels": percent(int(both.sum()), int(wanted.sum()))}

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """A class that the samples barely show is a few doubtful pixels, whose IoU is chance. So it counts less."""
        wanted, got, both = _totals(records)
        if len(wanted) <= 2 or not wanted[1:].any():
            return super().estimate_loss(records)
        weights = np.minimum(wanted, _RARE_SHARE * wanted[1:].sum())
        return 1 - float(np.average(both / np.maximum(wanted + got - both, 1), weights=weights))

    def is_broken(self) -> bool:
        """On a few samples, such classes alone can halve the mean IoU."""
        return super().is_broken() and self.loss() > _LEAST_BROKEN_LOSS

    def change(self, reference: Outputs, actual: Outputs) -> float:
        changed = self._classes(actual, reference) != self._classes(reference, reference)
        return float(changed.mean()) * self.is_present(reference)

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        mask = self._classes(outputs, reference)[0]
        return Answer(f"{(mask > 0).mean():.1%} of the pixels are not class 0", mask=mask)

    def silence(self) -> str | None:
        shown = _totals(self.float_records)[1] if self.float_records else _totals(self.records)[0]
        if not shown[1:].any():
            return "Every mask of the float model is empty on these samples. Check --mean and --std, and the photos."
        return super().silence()

    def doubt(self) -> str | None:
        if not self.float_records:
            return None
        wanted, got, both = _totals(self.float_records)
        iou = self.summarize(self.float_records).get("iou", 0)
        if iou >= _CHANCE and kappa(both.sum(), wanted, got) >= _CHANCE:
            return None
        return (
            f"Even the float model has an IoU of only {iou:.2f} on these labels, which chance explains. "
            "Check that the masks count the classes as the model does, and check --mean, --std and --resize."
        )

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        from qtool.data.masks import find_masks

        path, photos, frame, batch = photos_of(sets, labels, "a folder of masks")
        masks = find_masks(path, photos, frame)
        content = (Path(mask.path).read_bytes() for mask in masks)
        return Labels(sets, lambda index: [mask.read for mask in masks[index * batch : (index + 1) * batch]], content)

    def _axes(self, shape: tuple[int, ...]) -> _Axes:
        return _axes(shape, self.image_size)

    def _count(self, reference: Outputs) -> int | None:
        """Of classes; None where the model returns their numbers."""
        values = reference[self._position]
        channels = self._axes(values.shape).channels
        return channels if channels > 1 else 2 if values.dtype.kind in "fb" else None

    def _classes(self, outputs: Outputs, reference: Outputs) -> Array:
        values, exact = outputs[self._position], reference[self._position]
        height, width, channels, channels_first = self._axes(exact.shape)
        if channels > 1:
            return np.asarray(values.argmax(1 if channels_first else 3))
        if exact.dtype.kind == "f":
            values = values > (0 if self.postprocessing.holds_logits(self._position, exact) else 0.5)
        return values.reshape(-1, height, width).astype(np.int64).clip(0, _MOST_CLASSES)


def _totals(records: Sequence[Overlap]) -> Array:
    totals = np.zeros((3, max(record.counts.shape[1] for record in records)), np.int64)
    for counts, _ in present(records):
        totals[:, : counts.shape[1]] += counts
    return totals
