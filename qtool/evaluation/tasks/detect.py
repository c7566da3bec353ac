"""Object detectors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar, NamedTuple

import numpy as np

from qtool.data import SampleSet
from qtool.data.boxes import TrueBoxes, read_boxes
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.output_error import PartError
from qtool.evaluation.tasks.detectors import find_detector, post_processor
from qtool.evaluation.tasks.precision import OVERLAPS, Detections, Matches, average_precisions, match, pair_scores
from qtool.evaluation.tasks.task import Answer, Check, Figure, Task
from qtool.evaluation.tasks.truth import Labels, photos_of
from qtool.model import Array, Model

# Against labels, the faintest boxes still add recall. Against the float model's confident boxes they add only time.
_FAINTEST_WITH_LABELS, _FAINTEST = 0.001, 0.05
_CHANCE_AP50 = 5
# A score that crosses the threshold by moving less than this was a matter of chance in the float model too.
_SCORE_JITTER = 0.1
# The share of the float model's F1 that a model must keep. Without labels the headline has judged that already.
_KEPT_F1_WITH_LABELS, _KEPT_F1 = 0.85, 0.5
# Points of AP50 for a point of soft disagreement, and the loss from which that grows as its square. Fitted to 111 forms
# of 33 detectors that lose up to 17 points. Of those that lose over 5, none is then within the margin.
_AP_PER_DISAGREEMENT, _KNEE = 0.15, 0.03
_MOVED = 0.4  # what a box that only moves counts for. AP50 hardly sees that, but AP75 does


class Record(NamedTuple):
    photos: list[Matches]
    pairs: Array | None  # see `pair_scores`; None against labels


class Detect(Task):
    """Without labels, the boxes that the float model is confident of are the true ones."""

    figures: ClassVar = {
        "ap50": Figure("%", poor=85, whole=100),
        "ap75": Figure("%", whole=100),
        "map": Figure("%", whole=100),
        "f1": Figure("%", whole=100),
    }
    has_background = True
    margin = 0.04  # every box that changes counts against the float model, and few of them would against labels

    def choose_outputs(self) -> Sequence[int]:
        detector = find_detector(self.graph, self.answers, self.postprocessing, self.image_size)
        if not detector:
            raise self.misfit("the outputs of YOLO or of TFLite_Detection_PostProcess, or boxes with scores by anchor")
        self.detector = detector
        self._extras: PartError | None = None
        return detector.positions

    @property
    def class_count(self) -> int | None:
        return self.detector.classes

    @property
    def sorts_rows(self) -> bool:
        return self.detector.is_sorted and not post_processor(self.graph)

    def score_logits(self, reference: Outputs) -> Sequence[int]:
        return self.detector.score_logits(reference)

    def update(self, reference: Outputs, actual: Outputs, truth: Any = None) -> None:
        super().update(reference, actual, truth)
        if (wanted := self.detector.extras(reference, reference)).size:
            self._extras = self._extras or self.judge_by_error(self.detector.positions[0], "key points or masks")
            self._extras.add(wanted, self.detector.extras(actual, reference))

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> Record:
        if truth is not None:
            found = self.detector.detect(actual, reference, _FAINTEST_WITH_LABELS, validating=True)
            return Record(
                list(map(match, (each._replace(corners=each.corners.clip(0, 1)) for each in found), truth)), None
            )
        before, after = (self.detector.detect(outputs, reference, _FAINTEST) for outputs in (reference, actual))
        truths = (_as_truth(each.pick(each.scores > self.detector.confident)) for each in before)
        return Record(list(map(match, after, truths)), np.vstack(list(map(pair_scores, before, after))))

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        photos, has_labels = [photo for record in records for photo in record.photos], records[0].pairs is None
        precisions = average_precisions(photos, by_class=has_labels)
        if precisions is None:
            return {}
        if not has_labels:  # AP only ranks, so it would see neither scores that all fall nor a false box ranked last
            precisions = np.minimum(precisions, self._agreement(np.vstack([record.pairs for record in records])))
        shown = np.concatenate([photo.hits[0, photo.scores > self.detector.confident] for photo in photos])
        f1 = 2 * (shown > 0).sum() / ((shown >= 0).sum() + sum(len(photo.true_classes) for photo in photos))
        values = precisions[0], precisions[OVERLAPS.searchsorted(0.75)], precisions.mean(), f1
        return {name: percent(float(value), 1) for name, value in zip(self.figures, values, strict=True)}

    def _agreement(self, pairs: Array) -> float:
        """Of the boxes that either model shows, all but the surplus of clearly lost ones over new ones, or the reverse.

        Where as many are lost as are new, they have changed ranks, which AP counts already.
        """
        before, after = pairs[pairs[:, :2].max(1) > self.detector.confident, :2].T
        crossed = (np.minimum(before, after) <= self.detector.confident) & (np.abs(after - before) > _SCORE_JITTER)
        return 1 - abs(float((crossed * np.sign(after - before)).mean()))

    def estimate_loss(self, records: Sequence[Any]) -> float:
        """Noise costs little AP, as it mostly swaps neighbours. Scores that all move one way cost far more."""
        pairs = np.vstack([record.pairs for record in records])
        changed, total = self._soft_changes(pairs)
        noise, moves = _AP_PER_DISAGREEMENT * changed / max(total, 1), np.square(pairs[:, 1] - pairs[:, 0])
        surplus = np.diff(self._shown(pairs))[:, 0] @ (moves / (moves + _SCORE_JITTER**2))  # as `_agreement`, but soft
        return math.hypot(max(noise, noise**2 / _KNEE), surplus / max(total, 1))

    def _shown(self, pairs: Array) -> Array:
        """For both scores, a soft step at the threshold. It is flat at 0, so the faintest boxes come and go unseen."""
        threshold, scores = self.detector.confident, pairs[:, :2].clip(0, 1)
        shown = (scores * (1 - threshold)) ** 2
        return np.asarray(shown / (shown + (threshold * (1 - scores)) ** 2))

    def _soft_changes(self, pairs: Array) -> tuple[float, float]:
        """How many boxes changed, and how many either model shows. One that is near the threshold counts in part."""
        low, high = np.sort(self._shown(pairs)).T
        return float((high - low + _MOVED * low * (1 - pairs[:, 2])).sum()), float(high.sum())

    def checks(self) -> list[Check]:
        if (f1 := self.result().get("f1")) is None:
            return super().checks()
        labelled = self.float_result()
        limit = round(_KEPT_F1_WITH_LABELS * labelled["f1"] if labelled else _KEPT_F1 * 100, 1)
        shown = f"The boxes with a score above {self.detector.confident:g} have an F1 of {f1:.1f}"
        return [*super().checks(), Check("threshold", f1, limit, f"{shown}; the minimum is {limit:g}.")]

    def change(self, reference: Outputs, actual: Outputs) -> float:
        before, after = (self.detector.detect(outputs, reference, _FAINTEST) for outputs in (reference, actual))
        return self._soft_changes(np.vstack(list(map(pair_scores, before, after))))[0]

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        found = self.detector.detect(outputs, reference, self.detector.confident)[0]
        boxes = [(corners.tolist(), int(kind), float(score)) for corners, score, kind in zip(*found, strict=True)]
        return Answer(f"{len(boxes)} box{'es' * (len(boxes) != 1)}", boxes=boxes)

    def silence(self) -> str | None:
        if any(len(photo.true_classes) for record in self._float_truth_records for photo in record.photos):
            return None
        return (
            "The float model detects nothing in these samples. Check --mean and --std, and use photos of its objects. "
            "If it is no detector, name its --task."
        )

    def doubt(self) -> str | None:
        labelled = self.float_result()
        if labelled is not None and self.detector.estimates_sizes:
            return (
                "The model does not hold the sizes of its anchors, so its boxes cannot be held against labels. "
                "Leave out --labels, or export it with its decoding."
            )
        if labelled is None or labelled.get("ap50", 0) >= _CHANCE_AP50:
            return None
        if not labelled:
            return "The labels have no box in these samples, so there is no AP."
        return (
            f"Even the float model has an AP50 of only {labelled['ap50']:.1f} on these labels. "
            "Check that they count the classes as the model does, and check --mean, --std and --resize."
        )

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        path, photos, frame, batch = photos_of(sets, labels, "a COCO JSON file or a folder of YOLO text files")
        boxes, warnings = read_boxes(path, photos, frame, model, self.detector.classes)
        content = (field for photo in boxes for field in photo)
        return Labels(sets, lambda index: boxes[index * batch : (index + 1) * batch], content, warnings)


def _as_truth(found: Detections) -> TrueBoxes:
    return TrueBoxes(found.corners, found.classes, np.zeros(len(found.classes), bool))
