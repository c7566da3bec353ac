import numpy as np
import pytest

import qtool
from tests.support.builder import Builder
from tests.support.vision_models import answering, measured, yolo_rows

RANDOM = np.random.default_rng(0)


def linear(weights, inputs):
    b = Builder()
    return b.model(b.dense(b.input((1, weights.shape[1])), len(weights), weights=weights)), np.float32(inputs)


def pooled():
    b = Builder()
    features = b.conv(b.input((1, 4, 4, 3)), 64, activation="RELU")
    return b.model(b.op("MEAN", [features, [1, 2]], (1, 64))), b.samples(16)


def flat_mask():
    b = Builder()
    scores = b.op("SOFTMAX", [b.conv(b.input((1, 12, 12, 3)), 2)], beta=1.0)
    foreground = b.op("SLICE", [scores, [0, 0, 0, 1], [1, 12, 12, 1]], (1, 12, 12, 1))
    return b.model(b.op("RESHAPE", [foreground, [1, 144]], (1, 144))), b.samples(16)


def answer_span():
    b = Builder()
    scores = b.dense(b.input((1, 64, 8)), 2)
    start = b.op("SLICE", [scores, [0, 0, 0], [1, 64, 1]], (1, 64, 1))
    return b.model(b.op("RESHAPE", [start, [1, 64]], (1, 64))), b.samples(16)


def per_pixel(weights, finish=lambda b, x: x, side=4, colours=None):
    """A 1x1 layer on a coarse picture, enlarged. Each coarse pixel has one bright colour."""
    b, channels = Builder(), len(weights)
    layer = b.conv(b.input((1, side, side, 3)), channels, 1, weights=np.float32(weights)[:, None, None])
    enlarged = b.op("RESIZE_BILINEAR", [layer, [64, 64]], (1, 64, 64, channels))
    pictures = (
        colours(size=(16, side, side, 3)) / 4 if colours else np.eye(3)[RANDOM.integers(3, size=(16, side, side))]
    )
    return b.model(*np.ravel(finish(b, enlarged))), np.float32(pictures)


def rare_masks():
    """Of the samples that are spread over all, only the first shows anything but background."""
    model, pictures = per_pixel(CLASSES)
    data = np.tile(np.float32([1, 0, 0]), (200, 4, 4, 1))
    data[6] = pictures[0]
    return model, data


CLASSES = 12 * np.eye(5, 3) - 2
TWO_CLASSES = [[9, -9, 9], [-9, 9, -9]]


def constant(values):
    return answering(values), np.float32(RANDOM.random((4, 32, 32, 3)))


MODELS = {
    "many classes": ("classify", lambda: linear(np.eye(50), 8 * np.eye(50) + RANDOM.normal(size=(50, 50)))),
    "two classes": ("classify", lambda: linear(np.outer([1, -0.9], np.ones(4)), RANDOM.normal(size=(32, 4)))),
    "features": ("embed", pooled),
    "logits of each pixel": ("segment", lambda: per_pixel(CLASSES)),
    "two logits of each pixel": ("segment", lambda: per_pixel(TWO_CLASSES)),
    "probabilities of each pixel": ("segment", lambda: per_pixel(CLASSES, lambda b, x: b.op("SOFTMAX", [x], beta=1.0))),
    "classes first": (
        "segment",
        lambda: per_pixel(CLASSES, lambda b, x: b.op("TRANSPOSE", [x, [0, 3, 1, 2]], (1, 5, 64, 64))),
    ),
    "the class of each pixel": (
        "segment",
        lambda: per_pixel(CLASSES, lambda b, x: b.op("ARG_MAX", [x, 3], (1, 64, 64), "int32", output_type="int32")),
    ),
    "rare masks": ("segment", rare_masks),
    "a picture": (None, lambda: per_pixel(20 * np.eye(3) - 2 + [[20], [0], [0]] * np.eye(1, 3))),
    "motions": (None, lambda: per_pixel([[9, -9, 0], [0, 9, -9]])),
    "heat maps": (None, lambda: per_pixel(np.eye(5, 3))),
    "a detector's heat maps": (None, lambda: per_pixel(CLASSES - 15)),
    "a map of features": (None, lambda: per_pixel(CLASSES, side=64)),
    "smooth features": (None, lambda: per_pixel(20 * RANDOM.normal(size=(32, 3)), colours=RANDOM.normal)),
    "two heads": (None, lambda: per_pixel(CLASSES, lambda b, x: [x, b.op("SOFTMAX", [x], beta=1.0)])),
    "a matte": (None, lambda: per_pixel(TWO_CLASSES[:1], lambda b, x: b.op("LOGISTIC", [x]))),
    "a flattened mask": (None, flat_mask),
    "the start of an answer": (None, answer_span),
    "boxes": ("detect", lambda: constant(yolo_rows([(0.5, 0.5, 0.2, 0.2, 0.9, 0)]))),
    "a few quantities": (None, lambda: linear(np.eye(3), RANDOM.normal(size=(32, 3)))),
    "many quantities": (None, lambda: linear(np.eye(50), RANDOM.normal(size=(32, 50)))),
    "characters": (None, lambda: constant(RANDOM.dirichlet(np.full(20, 0.05), (1, 50)))),
    "tokens": (None, lambda: constant(RANDOM.normal(size=(1, 197, 64)))),
}


@pytest.mark.parametrize("kind", MODELS)
def test_both_commands_recognize_the_same_task_or_none(kind):
    expected, make = MODELS[kind]
    model, data = make()

    result = qtool.quantize(model, data, mode="float16")
    compared = qtool.compare(model, result.model, data, tensor_samples=0)

    assert [report["task"] and report["task"]["name"] for report in (result.report, compared)] == [expected] * 2


@pytest.mark.parametrize(("kind", "said"), [("boxes", "detect, against"), ("a few quantities", "none that qtool")])
def test_only_classes_get_a_top_1(kind, said, cli, tmp_path):
    model, data = MODELS[kind][1]()
    qtool.save(model, path := tmp_path / "model.tflite")
    np.save(tmp_path / "data.npy", data)

    text = cli("compare", path, path, "--data", tmp_path / "data.npy", "--tensor-samples", 0).out

    assert said in text
    assert "Same top-1" not in text


def test_a_class_that_is_only_a_speck_hardly_counts_in_the_estimated_loss():
    wanted = np.repeat([0, 1, 2, 3], [500, 300, 222, 2])

    def loss(changed):
        got = np.where(np.isin(np.arange(1024), changed), 0, wanted)
        return measured("segment", *([[np.int32(each).reshape(1, 32, 32)]] for each in (wanted, got))).loss()

    assert loss([1022, 1023]) < 0.03
    assert loss(range(800, 1022)) > 0.3


@pytest.mark.parametrize(("kept", "is_broken"), [([0, 1], False), ([0], True)])
def test_lost_specks_alone_do_not_break_a_segmenter(kept, is_broken):
    wanted = np.repeat(np.arange(6), [600, 416, 2, 2, 2, 2])
    got = np.where(np.isin(wanted, kept), wanted, 0)
    task = measured("segment", *([[np.int32(each).reshape(1, 32, 32)]] for each in (wanted, got)))

    assert task.result()["iou"] < 0.5
    assert task.is_broken() == is_broken
