"""Object detectors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from qtool.data.boxes import TrueBoxes, read_boxes
from qtool.evaluation.metric import Outputs, percent
from qtool.evaluation.tasks.detectors import find_detector, post_processor
from qtool.evaluation.tasks.precision import OVERLAPS, Detections, Matches, average_precisions, match
from qtool.evaluation.tasks.task import Answer, Figure, Task
from qtool.evaluation.tasks.truth import Labels, photos_of
from qtool.model import Model

if TYPE_CHECKING:
    from qtool.data import SampleSet

# Against labels, the faintest boxes still add recall. Against the float model's confident boxes they add only time.
_FAINTEST_WITH_LABELS, _FAINTEST = 0.001, 0.05
_HOPELESS_AP50 = 5


class Detect(Task):
    """Without labels, the boxes that the float model is confident of are the true ones."""

    figures: ClassVar = {"ap50": Figure("%", poor=85), "ap75": Figure("%"), "map": Figure("%")}

    def choose_outputs(self) -> None:
        detector = find_detector(self.graph, self.answers, self.reading, self.image_size)
        if not detector:
            raise self.misfit("the outputs of YOLO or of TFLite_Detection_PostProcess, or boxes with scores by anchor")
        self.detector = detector

    def measure(self, reference: Outputs, actual: Outputs, truth: Any) -> tuple[list[Matches], bool]:
        if truth is None:
            found = self.detector.detect(actual, reference, _FAINTEST)
            return list(map(match, found, map(_as_truth, self._confident(reference, reference)))), False
        found = self.detector.detect(actual, reference, _FAINTEST_WITH_LABELS)
        return list(map(match, (each._replace(corners=each.corners.clip(0, 1)) for each in found), truth)), True

    def summarize(self, records: Sequence[Any]) -> dict[str, float]:
        precisions = average_precisions([photo for photos, _ in records for photo in photos], by_class=records[0][1])
        if precisions is None:
            return {}
        values = precisions[0], precisions[OVERLAPS.searchsorted(0.75)], precisions.mean()
        return {name: percent(float(value), 1) for name, value in zip(self.figures, values, strict=True)}

    def change(self, reference: Outputs, actual: Outputs) -> float:
        """The confident boxes that were lost or are new. One that moved counts in part."""
        before, after = (self._confident(outputs, reference) for outputs in (reference, actual))
        photos = map(match, after, map(_as_truth, before))
        return sum(len(photo.scores) + len(photo.true_classes) - 2 * photo.hits.mean(0).sum() for photo in photos)

    def answer(self, outputs: Outputs, reference: Outputs) -> Answer:
        found = self._confident(outputs, reference)[0]
        boxes = [(corners.tolist(), int(kind), float(score)) for corners, score, kind in zip(*found, strict=True)]
        return Answer(f"{len(boxes)} box{'es' * (len(boxes) != 1)}", boxes=boxes)

    def warnings(self) -> list[str]:
        labelled = self.float_result()
        if self.records and not self.result():
            cause = "The float model detects nothing in" if labelled is None else "The labels have no box in"
            return [f"{cause} these samples, so there is no AP. Check --mean and --std, and use photos of its objects."]
        if labelled and labelled["ap50"] < _HOPELESS_AP50:
            return [
                f"Even the float model has an AP50 of only {labelled['ap50']:.1f} on these labels. "
                "Check that they count the classes as the model does, and check --mean, --std and --resize."
            ]
        if self.detector.is_sorted and not post_processor(self.graph):
            return ["The model sorts its boxes by score, so SQNR says little. Go by AP, and gate with --goal ap50=N."]
        return []

    def read_labels(self, labels: Any, model: Model, sets: Sequence[SampleSet]) -> Labels:
        path, photos, frame, batch = photos_of(sets, labels, "a COCO JSON file or a folder of YOLO text files")
        boxes, warnings = read_boxes(path, photos, frame, model, self.detector.classes)
        content = (field for photo in boxes for field in photo)
        return Labels(sets, lambda index: boxes[index * batch : (index + 1) * batch], content, warnings)

    def _confident(self, outputs: Outputs, reference: Outputs) -> list[Detections]:
        return self.detector.detect(outputs, reference, self.detector.confident)


def _as_truth(found: Detections) -> TrueBoxes:
    return TrueBoxes(found.corners, found.classes, np.zeros(len(found.classes), bool))
