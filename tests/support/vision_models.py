"""Models that return chosen outputs, and photos to feed them."""

import numpy as np
from flatbuffers import flexbuffers
from PIL import Image

from qtool.evaluation.tasks import start_task
from qtool.evaluation.tasks.task import TaskOptions
from qtool.model import Graph, Operator, Tensor
from tests.support.builder import Builder


def measured(name, reference, actual, side=64, **options):
    """The task, after it has seen two lists of samples, each a list of outputs."""
    outputs = [Tensor(f"y{at}", values.shape, str(values.dtype)) for at, values in enumerate(reference[0])]
    graph = Graph("main", [Tensor("image", (1, side, side, 3), "float32")], outputs, [])
    task = start_task(TaskOptions(name, **options), graph)
    for wanted, got in zip(reference, actual, strict=True):
        task.update(wanted, got)
    return task


def answering(*answers, side=32):
    """A model that returns these arrays for every photo."""
    b = Builder()
    nothing = b.op("MUL", [b.op("MEAN", [b.input((1, side, side, 3)), [1, 2, 3]], (1,)), [0.0]])
    return b.model(*(b.op("ADD", [nothing, np.float32(answer)]) for answer in answers))


def yolo_rows(boxes, classes=3, anchors=40):
    """YOLOv5's table for (centre x, centre y, width, height, score, class), with the other anchors empty."""
    rows = np.zeros((1, anchors, 5 + classes), np.float32)
    rows[..., :4] = 0.5, 0.5, 0.1, 0.1
    for row, (*box, score, kind) in zip(rows[0, ::-1], boxes, strict=False):
        row[:5], row[5 + kind] = (*box, score), 1
    return rows


def ssd(side=8):
    """A convolution's boxes and scores for each pixel, and TensorFlow's post-processor."""
    b = Builder()
    features = b.conv(b.input((1, side, side, 3)), 8, activation="RELU")
    boxes = b.op("RESHAPE", [b.conv(features, 4), [1, -1, 4]], (1, side**2, 4), name="boxes")
    logits = b.op("RESHAPE", [b.conv(features, 4, bias=np.full(4, -0.5)), [1, -1, 4]], (1, side**2, 4))
    centres = (np.indices((side, side)).reshape(2, -1).T + 0.5) / side
    operands = [boxes, b.op("LOGISTIC", [logits], name="scores"), b.constant(np.hstack([centres, 0 * centres + 0.2]))]
    options = {"max_detections": 10, "max_classes_per_detection": 1, "num_classes": 3, "nms_iou_threshold": 0.6}
    options |= {"nms_score_threshold": 0.01, "y_scale": 10.0, "x_scale": 10.0, "h_scale": 5.0, "w_scale": 5.0}
    outputs = [Tensor(f"detection:{at}", (), "float32") for at in range(4)]
    custom = {"custom_code": "TFLite_Detection_PostProcess", "custom_options": bytes(flexbuffers.Dumps(options))}
    b.graph.operators.append(Operator("CUSTOM", operands, outputs, **custom))
    return b.model(*outputs), b.samples(24)


def save_photos(folder, names, size=(32, 32)):
    random = np.random.default_rng(0)
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(random.integers(256, size=(*size[::-1], 3), dtype=np.uint8)).save(folder / name)
    return folder
