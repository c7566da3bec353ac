"""Detectors that return raw maps for each stride."""

import numpy as np
import pytest

import qtool
from qtool.data.boxes import TrueBoxes
from qtool.errors import UsageError
from qtool.evaluation.tasks.guessing import may_detect, recognize_task
from qtool.evaluation.tasks.task import TaskOptions
from tests.support.builder import Builder
from tests.support.vision_models import measured, yolo_rows

GRIDS, NO, YES = (8, 4, 2), -8.0, 3.0  # for 64 pixels


def guessed(outputs):
    graph = measured("regress", [outputs], [outputs]).graph
    return recognize_task(TaskOptions(), graph, [outputs]).name


def with_anchors(*firing, classes=2):
    """Each of `firing` is a level, a row, a column, an anchor and its objectness."""
    maps = [np.zeros((1, side, side, 3, 5 + classes), np.float32) for side in GRIDS]
    for each in maps:
        each[..., 4:] = NO
    for level, row, column, anchor, objectness in firing:
        maps[level][0, row, column, anchor, [4, 6]] = objectness, 9
    return maps


ANCHOR_LAYOUTS = {
    "channels last": lambda x: x.reshape(*x.shape[:3], -1),
    "channels first": lambda x: x.reshape(*x.shape[:3], -1).transpose(0, 3, 1, 2),
    "anchors first": lambda x: x.transpose(0, 3, 1, 2, 4),
    "anchors ahead of rows": lambda x: x.reshape(1, -1, *x.shape[3:]).swapaxes(1, 2),
}


@pytest.mark.parametrize("layout", ANCHOR_LAYOUTS.values(), ids=ANCHOR_LAYOUTS)
def test_an_anchor_s_box_lies_in_its_cell(layout):
    outputs = list(map(layout, with_anchors((1, 0, 2, 1, YES))))[::-1]

    ((corners, kind, score),) = measured("detect", [outputs], [outputs]).answer(outputs, outputs).boxes

    assert guessed(outputs) == "detect"
    assert np.reshape(corners, (2, 2)).mean(0) == pytest.approx([2.5 / 4, 0.5 / 4])
    assert (kind, score) == (1, pytest.approx(0.95, abs=0.01))


def test_anchors_that_trade_places_show_the_same_object():
    before, after = (with_anchors((1, 1, 1, 0, a), (1, 1, 1, 2, b)) for a, b in ((YES, 2), (2, YES)))

    task = measured("detect", [before], [after])

    assert len(task.answer(after, before).boxes) == 1
    assert task.result()["map"] == 100


def test_a_lost_anchor_is_a_lost_object():
    before = with_anchors((0, 1, 1, 0, YES), (2, 1, 1, 0, YES))

    assert measured("detect", [before], [with_anchors((0, 1, 1, 0, YES))]).result()["ap50"] == 50


def test_estimated_anchors_are_no_evidence_against_labels():
    outputs = with_anchors((1, 1, 1, 0, YES))
    task = measured("detect", [outputs], [outputs])
    assert task.doubt() is None

    task.update(outputs, outputs, [TrueBoxes(np.array([[0.3, 0.3, 0.45, 0.45]]), np.array([1]), np.array([False]))])

    assert "sizes of its anchors" in task.doubt()


def with_distances(bins, distances=(1, 0, 2, 1), points=None):
    """For each level, scores and sides. One cell of the middle level fires."""
    outputs = []
    for side in GRIDS:
        scores, sides = np.full((1, side, side, 3), NO, np.float32), np.ones((1, side, side, 4, bins), np.float32)
        if side == GRIDS[1]:
            scores[0, 2, 1, 2] = YES
            sides[0, 2, 1] = 30 * np.eye(bins)[list(distances)] if bins > 1 else np.c_[list(distances)]
        outputs += [sides.reshape(1, side, side, -1), scores]
        outputs += [] if points is None else [np.full((1, side, side, 10), points, np.float32)]
    return outputs


DISTANCE_LAYOUTS = {
    "channels last": lambda x: x,
    "channels first": lambda x: x.transpose(0, 3, 1, 2),
    "rows": lambda x: x.reshape(1, -1, x.shape[3]),
    "columns": lambda x: x.reshape(1, -1, x.shape[3]).swapaxes(1, 2),
    "rows without a batch": lambda x: x.reshape(-1, x.shape[3]),
}


@pytest.mark.parametrize("layout", DISTANCE_LAYOUTS.values(), ids=DISTANCE_LAYOUTS)
@pytest.mark.parametrize("bins", [1, 8, 16])
def test_distances_count_in_strides_from_the_centre_of_a_cell(layout, bins):
    outputs = list(map(layout, with_distances(bins)))

    ((corners, kind, _),) = measured("detect", [outputs], [outputs]).answer(outputs, outputs).boxes

    assert guessed(outputs) == "detect"
    assert (corners, kind) == (pytest.approx(np.array([0.5, 2.5, 3.5, 3.5]) / 4), 2)


def test_a_box_that_applications_show_at_a_low_score_counts():
    outputs, lost = with_distances(8), with_distances(8)
    outputs[3][0, 0, 3, 1] = -0.6  # a chance of 0.35

    assert measured("detect", [outputs], [lost]).result()["ap50"] < 60


def test_key_points_are_judged_where_there_is_an_object():
    before, spoilt = with_distances(1, points=2), with_distances(1, points=3)
    elsewhere = [*spoilt[:3], *before[3:]]

    assert not measured("detect", [before], [elsewhere]).is_poor()
    assert measured("detect", [before], [spoilt]).failed_check().name == "other-outputs"


def test_scores_and_sides_may_be_joined():
    b = Builder()
    y, outputs = b.input((1, 64, 64, 3)), []
    for side in GRIDS:
        step = {"stride_w": 64 // side, "stride_h": 64 // side, "filter_width": 1, "filter_height": 1}
        features = b.op("MAX_POOL_2D", [y], (1, side, side, 3), padding="VALID", **step)
        parts = b.conv(features, 64, 1), b.conv(features, 3, 1, bias=np.full(3, -3.0))
        outputs.append(b.op("CONCATENATION", parts, (1, side, side, 67), axis=3))

    task = qtool.quantize(b.model(*outputs), b.samples(24)).report["task"]

    assert task["name"] == "detect"
    assert task["figures"]["ap50"] > 90


def test_a_decoded_table_or_a_row_of_classes_comes_before_any_maps():
    maps = list(map(ANCHOR_LAYOUTS["channels last"], with_anchors((1, 1, 1, 0, YES))))
    decoded, classified = [yolo_rows([(0.5, 0.5, 0.2, 0.2, 0.9, 0)]), *maps], [np.float32([[0.2, 0.8]]), maps[1]]

    assert measured("detect", [decoded], [decoded]).read == [0]
    assert not may_detect(TaskOptions(), measured("regress", [classified], [classified]).graph)


def test_maps_of_an_open_size_show_no_stride():
    maps = list(map(ANCHOR_LAYOUTS["channels last"], with_anchors()))
    graph = measured("detect", [maps], [maps]).graph
    for output in graph.outputs:
        output.shape_signature = (1, -1, -1, output.shape[3])

    assert not may_detect(TaskOptions(), graph)


def test_a_mask_beside_the_maps_is_no_level():
    outputs = [*map(ANCHOR_LAYOUTS["channels last"], with_anchors((0, 2, 3, 1, YES))), np.zeros((1, 64, 64, 2), "f")]
    assert guessed(outputs) == "detect"


def test_a_mask_with_as_many_rows_as_a_grid_has_cells_is_no_detector():
    b = Builder()
    assert not may_detect(TaskOptions(), b.model(b.conv(b.input((1, 256, 256, 3)), 1)).graphs[0])


def test_other_maps_are_no_detector_s():
    random = np.random.default_rng(0)

    def noise(side, width, mean=0):
        return np.float32(random.normal(mean, 1, (1, side, side, width)))

    segmentation, pose = [noise(8, 21)], [noise(8, 17, NO), noise(8, 34), noise(8, 32), noise(8, 32)]
    offsets = [each for side in GRIDS for each in (noise(side, 4), noise(side, 1, NO))]

    four_classes = [np.full((1, 16, 16, 4), 0.25, np.float32), noise(16, 1, NO)]

    assert list(map(guessed, (segmentation, pose, offsets, four_classes))) == [None] * 4
    with pytest.raises(UsageError, match="finds no objectness"):
        measured("detect", [segmentation], [segmentation])
