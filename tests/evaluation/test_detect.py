import base64
import io
import json
import re

import numpy as np
import pytest
from PIL import Image

import qtool
from qtool.data.boxes import TrueBoxes
from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.guessing import recognize_task
from qtool.evaluation.tasks.precision import Detections, average_precisions, match
from qtool.evaluation.tasks.task import TaskOptions
from qtool.runtime.litert import Program
from tests.support.builder import Builder
from tests.support.vision_models import answering, measured, save_photos, ssd, yolo_rows

BOXES = [(0.25, 0.25, 0.25, 0.25, 0.9, 0), (0.75, 0.75, 0.25, 0.25, 0.8, 2)]
NORMALIZED = {"mean": 0, "std": 255, "task": "detect", "tensor_samples": 0}


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize("seed", range(3))
def test_average_precision_is_that_of_pycocotools(seed):
    coco, evaluation = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval"))
    random, matches, annotations, results = np.random.default_rng(seed), [], [], []

    def corners(boxes):
        return np.hstack([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]])

    for photo in range(12):
        count = random.integers(8)
        boxes, kinds, crowds = (
            random.uniform(10, 60, (count, 4)),
            random.integers(3, size=count),
            random.random(count) < 0.15,
        )
        picks = random.integers(count, size=3 * count) if count else []
        strays = 450 if photo == 0 else 3  # more than COCO's default counts of one class
        found = np.vstack([boxes[picks] + random.normal(0, 2, (len(picks), 4)), random.uniform(10, 60, (strays, 4))])
        classes, scores = np.append(kinds[picks], random.integers(4, size=strays)), random.random(len(found))
        detections = Detections(corners(found), scores, classes).pick(np.argsort(-scores))
        matches.append(match(detections, TrueBoxes(corners(boxes), kinds, crowds)))
        for box, kind, crowd in zip(boxes.tolist(), kinds.tolist(), crowds.tolist(), strict=True):
            entry = {"id": len(annotations) + 1, "area": box[2] * box[3], "iscrowd": int(crowd)}
            annotations.append({"image_id": photo, "category_id": kind, "bbox": box, **entry})
        for box, kind, score in zip(found.tolist(), classes.tolist(), scores.tolist(), strict=True):
            results.append({"image_id": photo, "category_id": kind, "bbox": box, "score": score})
    truth = coco.COCO()
    truth.dataset = {"info": {}, "annotations": annotations}
    truth.dataset |= {"images": [{"id": n} for n in range(12)], "categories": [{"id": n} for n in range(4)]}
    truth.createIndex()
    reference = evaluation.COCOeval(truth, truth.loadRes(results), "bbox")
    reference.params.maxDets = [1000]
    reference.evaluate(), reference.accumulate()

    ours = average_precisions(matches, by_class=True)

    assert 0.02 < ours.mean() < 0.9
    curves = np.ma.masked_less(reference.eval["precision"][..., 0, 0], 0)
    assert ours == pytest.approx(curves.mean((1, 2)).data, abs=1e-9)


def laid_out(layout, boxes):
    rows = yolo_rows(boxes)
    centres, scores = rows[..., :4], rows[..., 4:5] * rows[..., 5:]
    corners = np.concatenate([centres[..., :2] - centres[..., 2:] / 2, centres[..., :2] + centres[..., 2:] / 2], -1)
    ranked = np.concatenate([corners, rows[..., 4:5], np.float32(scores.argmax(-1)[..., None])], -1)[:, ::-1]
    logits = np.log(np.concatenate([scores, 1 - scores.sum(-1, keepdims=True)], -1) + 1e-4) + 3
    return {
        "yolov5": [rows],
        "yolov5 in pixels": [rows * np.float32([64] * 4 + [1] * 4)],
        "yolov8": [np.concatenate([centres, scores], -1).swapaxes(1, 2)],
        "without suppression": [ranked],
        "finished": [ranked[..., 4], ranked[..., [1, 0, 3, 2]], np.float32([2]), ranked[..., 5]],
        "decoded anchors": [scores, centres * 64],
        "corners of anchors": [corners, 20 * scores - 10],
        "logits behind a background": [centres, np.roll(logits, 1, -1)],
        "detr": [centres, logits],
    }[layout]


@pytest.mark.parametrize(
    "layout",
    [
        "yolov5",
        "yolov5 in pixels",
        "yolov8",
        "without suppression",
        "finished",
        "decoded anchors",
        "corners of anchors",
        "logits behind a background",
        "detr",
    ],
)
def test_each_layout_of_outputs_gives_the_same_boxes(layout):
    reference = laid_out(layout, BOXES)
    moved = laid_out(layout, [BOXES[0], (0.8, *BOXES[1][1:])])  # an overlap of 2/3

    task = measured("detect", [reference], [moved])

    assert task.result() == {"ap50": 100, "ap75": 50, "map": 70, "f1": 100}
    assert recognize_task(TaskOptions(), task.graph, [reference]).name == "detect"
    (first, kind, _), _ = task.answer(reference, reference).boxes
    assert (first, kind) == (pytest.approx([0.125, 0.125, 0.375, 0.375]), 0)


def test_photos_in_which_nothing_is_found_give_no_figure():
    task = measured("detect", [[yolo_rows([])]], [[yolo_rows(BOXES)]])

    assert (task.result(), task.is_poor()) == ({}, None)
    assert "detects nothing" in task.silence()


def grid(count, score=0.9):
    return [(0.04 + at % 13 / 13, 0.04 + at // 13 / 13, 0.06, 0.06, score - at / 1000, 0) for at in range(count)]


@pytest.mark.parametrize(
    ("boxes", "ap50"),
    [
        (grid(9, score=0.2), 0),  # every box keeps its rank, and none is shown
        (grid(10), 90),  # a false box, ranked last
        (grid(9, score=0.6), 100),
    ],
)
def test_a_detector_is_judged_at_its_threshold(boxes, ap50):
    task = measured("detect", [[yolo_rows(grid(9))]], [[yolo_rows(boxes)]])

    assert (task.result()["ap50"], task.is_broken()) == (ap50, ap50 == 0)


def test_boxes_that_trade_places_at_the_threshold_are_left_to_ap():
    swapped = ([*BOXES, (0.5, 0.5, 0.1, 0.1, a, 1), (0.1, 0.9, 0.1, 0.1, b, 1)] for a, b in ((0.3, 0.1), (0.1, 0.3)))
    before, after = ([[yolo_rows(boxes)]] for boxes in swapped)

    ranked_last = (len(BOXES) + 1) / (len(BOXES) + 2)
    ap50 = 100 * (len(BOXES) + ranked_last) / (len(BOXES) + 1)
    assert measured("detect", before, after).result()["ap50"] == pytest.approx(ap50, abs=0.01)


def test_a_score_that_barely_crosses_the_threshold_costs_no_ap():
    before, after = ([[yolo_rows([*BOXES, (0.5, 0.5, 0.1, 0.1, score, 1)])]] for score in (0.26, 0.24))

    assert measured("detect", before, after).result() == {"ap50": 100, "ap75": 100, "map": 100, "f1": 80}


def test_sorted_rows_are_compared_as_sets():
    before, after = (
        laid_out("without suppression", boxes)
        for boxes in ([(*BOXES[0][:4], 0.81, 0), BOXES[1]], [BOXES[1], (*BOXES[0][:4], 0.79, 0)])
    )

    assert measured("detect", [before], [after]).loss() < 0.001


def test_key_points_behind_the_boxes_are_judged_by_their_error():
    scores, boxes = laid_out("decoded anchors", BOXES)
    before, after = ([[scores, np.concatenate([boxes, sign * boxes], -1)]] for sign in (1, -1))

    task = measured("detect", before, after)

    assert (task.result()["ap50"], task.failed_check().name) == (100, "other-outputs")


def labelled(tmp_path, truth, original, other=None, **options):
    save_photos(tmp_path, ["a.png"])
    (tmp_path / "a.txt").write_text("".join(f"{kind} {x} {y} {w} {h}\n" for x, y, w, h, _, kind in truth))
    models = answering(original), answering(original if other is None else other)
    return qtool.compare(*models, tmp_path / "a.png", labels=tmp_path, mean=0, std=255, tensor_samples=0, **options)


def test_key_points_of_sorted_rows_are_judged_by_box_and_not_by_rank():
    (rows,) = laid_out("without suppression", BOXES)
    before = np.concatenate([rows, rows[..., :2] * 64], axis=2)
    reordered, lost, moved = before[:, [1, 0, *range(2, 40)]], before.copy(), before * np.float32([1] * 6 + [1.5] * 2)
    reordered[..., 4], lost[0, 1] = before[..., 4], 0

    checks = [measured("detect", [[before]], [[after]]).failed_check() for after in (reordered, lost, moved)]

    assert [check and check.name for check in checks] == [None, None, "other-outputs"]


def test_a_crowd_that_is_found_whole_scores_100(tmp_path):
    crowd = yolo_rows(grid(150) * 6, anchors=1000)

    assert labelled(tmp_path, grid(150), crowd)["task"]["figures"]["ap50"] == 100
    assert measured("detect", [[crowd]], [[crowd]]).result()["ap50"] == 100


def test_against_labels_lost_scores_fail_although_coco_s_ap_stays(tmp_path):
    report = labelled(tmp_path, grid(9), yolo_rows(grid(9)), yolo_rows(grid(9, score=0.1)), goal={"ap50": 95})

    assert [(gate["name"], gate["ok"]) for gate in report["gates"]] == [("goal-ap50", True), ("threshold", False)]


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_a_yolo_s_ap_is_that_of_pycocotools_after_ultralytics_suppression(tmp_path):
    coco, evaluation, mask = (pytest.importorskip(f"pycocotools.{name}") for name in ("coco", "cocoeval", "mask"))
    random = np.random.default_rng(0)
    centres, kinds = np.hstack([random.uniform(0.2, 0.8, (30, 2)), np.full((30, 2), 0.2)]), random.integers(3, size=30)
    boxes = centres.repeat(30, 0) + random.normal(0, 0.008, (900, 4))
    chances = (
        (0.3 + 0.7 * np.eye(3)[kinds].repeat(30, 0)) * random.random((900, 3)) * random.random((30, 1)).repeat(30, 0)
    )
    table = np.float32(np.hstack([boxes, chances]).T[None])

    def in_pixels(box):
        return [100 * float(each) for each in (*(box[:2] - box[2:] / 2), *box[2:])]

    results = []
    for kind in range(3):
        kept = []
        for at in sorted(np.flatnonzero(chances[:, kind] > 0.001), key=lambda at: -chances[at, kind]):
            if not kept or mask.iou([in_pixels(boxes[at])], kept, [0] * len(kept)).max() <= 0.7:
                kept.append(in_pixels(boxes[at]))
                results.append({"image_id": 0, "category_id": kind, "bbox": kept[-1], "score": chances[at, kind]})
    truth = coco.COCO()
    truth.dataset = {"info": {}, "images": [{"id": 0}], "categories": [{"id": n} for n in range(3)]}
    truth.dataset["annotations"] = [
        {"id": at + 1, "image_id": 0, "category_id": int(kind), "bbox": in_pixels(box), "area": 400, "iscrowd": 0}
        for at, (box, kind) in enumerate(zip(centres, kinds, strict=True))
    ]
    truth.createIndex()
    reference = evaluation.COCOeval(truth, truth.loadRes(results), "bbox")
    reference.evaluate(), reference.accumulate(), reference.summarize()

    ours = labelled(tmp_path, [(*box, 1, kind) for box, kind in zip(centres, kinds, strict=True)], table)["task"]

    assert 20 < ours["figures"]["ap50"] < 90
    assert [ours["figures"][name] for name in ("map", "ap50", "ap75")] == pytest.approx(
        100 * reference.stats[:3], abs=0.5
    )


def test_an_ssd_is_judged_by_its_boxes_and_traced_up_to_its_post_processor():
    model, data = ssd()

    report = qtool.compare(model, qtool.quantize(model, data, effort="fast").model, data, min_sqnr=25, tensor_samples=2)

    assert report["ok"]
    assert [output["name"] for output in report["outputs"]] == ["boxes", "scores"]
    assert (report["task"]["name"], report["task"]["poor"]) == ("detect", False)
    assert 90 < report["task"]["figures"]["ap50"] <= 100
    assert {"boxes", "scores"} <= {tensor["name"] for tensor in report["tensors"]}


def test_compare_times_an_ssd_with_its_post_processor(monkeypatch):
    model, data = ssd()
    quantized, timed = qtool.quantize(model, data, effort="fast").model, []
    monkeypatch.setattr("qtool.evaluation.latency.Program", lambda *given: timed.append(given[0]) or Program(*given))

    qtool.compare(model, quantized, data, tensor_samples=0)

    assert [each.graphs[0].operators[-1].label for each in timed] == ["TFLite_Detection_PostProcess"] * 2


def write_labels(tmp_path, kind, box):
    """`box` is the left, top, width and height of class 1 in each of two photos of 200 x 100 pixels."""
    if kind.startswith("coco"):
        images = [
            {"id": 7 + n, "file_name": f"val/{name}.jpg", "width": 200, "height": 100} for n, name in enumerate("ba")
        ]
        annotations = [{"image_id": image["id"], "category_id": 20, "bbox": box} for image in images]
        if kind == "coco with strings":
            annotations = [
                each | {"image_id": str(each["image_id"]), "category_id": "20", "iscrowd": "0"} for each in annotations
            ]
        document = {"images": images, "annotations": annotations, "categories": [{"id": n} for n in (30, 10, 20)]}
        (tmp_path / "labels").write_text(json.dumps(document), "utf-8-sig")
    else:
        (tmp_path / "labels").mkdir()
        left, top, width, height = np.divide(box, [200, 100] * 2)
        (tmp_path / "labels/a.txt").write_text(f"1 {left + width / 2} {top + height / 2} {width} {height}\n")
        outline = [left, top, left + width, top, left + width, top + height]
        (tmp_path / "labels/B.TXT").write_text("\r\n1\t" + " ".join(map(str, outline)), "utf-8-sig")
    return tmp_path / "labels"


@pytest.mark.parametrize("kind", ["coco", "coco with strings", "yolo"])
@pytest.mark.parametrize(
    ("resize", "box"),
    [("stretch", (0.4, 0.3, 0.2, 0.4)), ("letterbox", (0.4, 0.4, 0.2, 0.2)), ("crop", (0.3, 0.3, 0.4, 0.4))],
)
def test_true_boxes_follow_the_photo_through_resizing(tmp_path, kind, resize, box):
    photos = save_photos(tmp_path / "photos", ["a.png", "b.png"], (200, 100))
    right, wrong = (answering(yolo_rows([(*box, 0.9, kind)])) for kind in (1, 0))

    labels = write_labels(tmp_path, kind, [60, 10, 40, 40])
    task = qtool.compare(right, wrong, photos, labels=labels, resize=resize, **NORMALIZED)["task"]

    assert task["float_figures"] == {"ap50": 100, "ap75": 100, "map": 100, "f1": 100}
    assert (task["figures"]["ap50"], task["poor"]) == (0, True)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("1 60 10 40 40", "as pixels would be"),
        ("1 0.5 0.5", "not a class and a box"),
        ("cat 0.5 0.5 0.1 0.1", "'cat' is not a number"),
        ("3 0.5 0.5 0.1 0.1", "class 3, but the model has 3"),
    ],
)
def test_faulty_yolo_labels_are_refused(tmp_path, text, cause):
    model, photos = answering(yolo_rows(BOXES)), save_photos(tmp_path, ["a.png"])
    (tmp_path / "a.txt").write_text(text)

    with pytest.raises(qtool.FileError, match=cause):
        qtool.compare(model, model, photos, labels=tmp_path, **NORMALIZED)


def test_a_faulty_coco_box_is_named(tmp_path):
    model, photos = answering(yolo_rows(BOXES)), save_photos(tmp_path / "photos", ["a.png"])
    with pytest.raises(qtool.FileError, match=r"an annotation of image 8 has the bbox \[\]"):
        qtool.compare(model, model, photos, labels=write_labels(tmp_path, "coco", []), **NORMALIZED)


def test_the_page_draws_both_answers_and_a_goal_survives_as_a_baseline(tmp_path, cli):
    for name, boxes in (("float", BOXES), ("other", BOXES[:1])):
        qtool.save(answering(yolo_rows(boxes)), tmp_path / f"{name}.tflite")
    Image.new("RGB", (32, 32)).save(tmp_path / "night.png")
    command = ("compare", tmp_path / "float.tflite", tmp_path / "other.tflite", "--data", tmp_path / "night.png")
    command += ("--mean", 0, "--std", 255, "--task", "detect", "--json")

    outcome = cli(*command, "--goal", "ap50=90", "--html", tmp_path / "page.html")

    assert (outcome.code, outcome.report["gates"][0]["value"]) == (1, 50)
    assert outcome.report["changed"] == [{"index": 0, "name": "sample 0", "float": "2 boxes", "quantized": "1 box"}]
    encoded = re.findall(r'base64,([^"]+)', (tmp_path / "page.html").read_text("utf-8"))
    before, after = (np.asarray(Image.open(io.BytesIO(base64.b64decode(each)))) for each in encoded)
    assert before[260:, 260:].max() > 150 > 30 > after[260:, 260:].max()
    (tmp_path / "baseline.json").write_text(outcome.out)
    assert cli(*command, "--baseline", tmp_path / "baseline.json").code == 0


def test_an_ssd_gets_the_shapes_of_its_detections_for_a_microcontroller(cli, tmp_path):
    pytest.importorskip("tflite_micro")
    (model, data), options = ssd(), {"runtime": "tflite-micro", "tensor_samples": 0}
    for target in ("litert", "tflite-micro"):
        qtool.quantize(model, data, effort="fast", target=target, output=tmp_path / f"{target}.tflite")

    assert qtool.compare(model, tmp_path / "tflite-micro.tflite", data, **options)["task"]["figures"]["ap50"] > 90
    assert cli("check", tmp_path / "tflite-micro.tflite", "--target", "tflite-micro").code == 0
    unsized = cli("check", tmp_path / "litert.tflite", "--target", "tflite-micro", "--json")
    assert [finding["rule"] for finding in unsized.report["findings"]].count("output-shape") == 3
    with pytest.raises(qtool.FileError, match=r"returns output 0 as \[\], where the float model has \[1, 10, 4\]"):
        qtool.compare(model, tmp_path / "litert.tflite", data, **options)


def test_yolo_labels_are_counted_by_their_own_list_of_classes(tmp_path):
    model, photos = answering(yolo_rows([(0.5, 0.5, 0.2, 0.2, 0.9, 2)])), save_photos(tmp_path / "photos", ["a.png"])
    model.attachments["labels.txt"] = b"cat\ndog\nfox\n"
    (tmp_path / "a.txt").write_text("0 0.5 0.5 0.2 0.2\n")
    (tmp_path / "classes.txt").write_text("fox\ncat\n")

    task = qtool.compare(model, model, photos, labels=tmp_path, resize="stretch", **NORMALIZED)["task"]

    assert task["float_figures"]["ap50"] == 100


def test_raw_yolox_boxes_are_placed_in_their_cells():
    b = Builder()
    x, tables = b.input((1, 32, 32, 3)), []
    for stride in (8, 16, 32):
        side, window = 32 // stride, dict.fromkeys(("stride_w", "stride_h", "filter_width", "filter_height"), stride)
        cells = b.op("MAX_POOL_2D", [x], (1, side, side, 3), padding="VALID", **window)
        parts = [b.conv(cells, 4), b.op("LOGISTIC", [b.conv(cells, 3)])]
        joined = b.op("CONCATENATION", parts, (1, side, side, 7), axis=3)
        tables.append(b.op("RESHAPE", [joined, [1, -1, 7]], (1, side**2, 7)))
    graph = b.finish(b.op("CONCATENATION", tables, (1, 21, 7), axis=1))
    rows = np.full((1, 21, 7), -0.5, np.float32).clip([-1] * 4 + [0] * 3)
    rows[0, 17] = 0.5, 0.25, np.log(0.5), np.log(0.25), 0.9, 0.1, 1  # the second cell of stride 16

    options = recognize_task(TaskOptions(), graph, [[rows]])

    ((corners, kind, score),) = start_task(options, graph).answer([rows], [rows]).boxes
    assert (32 * np.array(corners), kind, score) == (pytest.approx([20, 2, 28, 6]), 1, pytest.approx(0.9))


@pytest.mark.parametrize(("distances", "name"), [(8, "detect"), (5, None)])
def test_a_table_that_begins_with_its_scores_is_nanodet_s_or_no_detector_s(distances, name):
    b = Builder()
    cells = b.op("RESHAPE", [b.input((1, 32, 32, 21)), [1, 21, 1024]], (1, 21, 1024))
    parts = [b.op("LOGISTIC", [b.dense(cells, 6)]), b.dense(cells, 4 * distances)]
    graph = b.finish(b.op("CONCATENATION", parts, (1, 21, 6 + 4 * distances), axis=2))
    rows = np.hstack([np.full((21, 6), 0.01), np.tile([20] + [-20] * (distances - 1), (21, 4))])[None]
    rows[0, 5, 2] = 0.9  # in the second row and column of stride 8
    rows[0, 5, 6:] = 20 * np.eye(distances)[[1, 0, 2, 1]].ravel()
    options = TaskOptions(input_shapes=((1, 32, 32, 3),))

    found = recognize_task(options, graph, [[rows]])

    assert found.name == name
    if name:
        ((corners, kind, _),) = start_task(found, graph).answer([rows], [rows]).boxes
        assert (32 * np.array(corners), kind) == (pytest.approx([4, 12, 28, 20], abs=1e-4), 2)


def test_scores_that_all_rise_cost_more_than_scores_that_move_both_ways():
    def photos(scores):
        return [[yolo_rows([(0.1 + 0.2 * at, 0.5, 0.15, 0.15, s, 0) for at, s in enumerate(row)])] for row in scores]

    random = np.random.default_rng(0)
    scores = random.uniform(0.15, 0.8, (64, 5))
    moves = 0.12, 0.12 * random.choice([-1, 1], scores.shape)

    risen, mixed = (measured("detect", photos(scores), photos(scores + each)) for each in moves)

    assert risen.loss() > risen.margin > mixed.loss()
    assert risen.result()["ap50"] < 90
