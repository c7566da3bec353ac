"""Stores the shapes of an SSD's detections. Converters leave them out, since LiteRT works them out as it loads."""

from __future__ import annotations

import math

from qtool.formats.custom_options import custom_options
from qtool.model import Model, Tensor
from qtool.transforms.editing import Shape


def unsized_detections(model: Model) -> dict[Tensor, Shape]:
    """The outputs of post-processors that hold more than their stored shape says, with their true shapes."""
    found: dict[Tensor, Shape] = {}
    for op in model.operators():
        options = custom_options(op) if op.custom_code == "TFLite_Detection_PostProcess" else {}
        counts = [options.get("max_detections"), options.get("max_classes_per_detection")]
        if all(isinstance(count, int) and 0 < count < 1 << 15 for count in counts):
            boxes = math.prod(filter(None, counts))
            shapes = zip(op.outputs, [(1, boxes, 4), (1, boxes), (1, boxes), (1,)], strict=False)
            found |= {tensor: shape for tensor, shape in shapes if tensor.size < math.prod(shape)}
    return found


def size_detections(model: Model) -> None:
    for tensor, shape in unsized_detections(model).items():
        tensor.shape, tensor.shape_signature, tensor.has_rank = shape, None, True
