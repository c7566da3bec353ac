"""What a model's graph and outputs say about its job."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.data.frames import image_layout
from qtool.evaluation.metric import Outputs
from qtool.evaluation.tasks.detectors import find_detector, post_processor
from qtool.evaluation.tasks.task import TaskOptions
from qtool.model import Array, Graph, Model

# Below this a sigmoid gives under 2%, so the values are all the same "no" to whoever reads them.
_BACKGROUND = -4.0
_FEWEST_LOGITS = 256


def infer_task(model: Model, options: TaskOptions) -> str | None:
    """Only where there is no doubt.

    That is an SSD's last operator, or one row of probabilities, or of as many scores as the model has class names.
    """
    graph = model.graphs[0]
    if len(model.entry_graphs()) == 1 and post_processor(graph):
        return "detect"
    if len(model.entry_graphs()) > 1 or len(graph.outputs) != 1:
        return None
    output = graph.outputs[0]
    if len(output.shape) != 2 or output.shape[1] < 2:
        return None
    producer = graph.producers().get(output)
    named = any(len(text.splitlines()) == output.shape[1] for text in model.attachments.values())
    is_softmax = options.reading(graph).functions.get(0) == "softmax" or (producer and producer.kind == "SOFTMAX")
    return "classify" if named or is_softmax else None


def suggest_flags(graph: Graph, options: TaskOptions, samples: Sequence[Outputs]) -> list[str]:
    """Warnings that name the task flags which the float model's outputs on a few samples call for."""
    reading = options.reading(graph)
    unread = [at for at in range(len(graph.outputs)) if at not in reading.ignored and at not in reading.functions]
    logits = [at for at in unread if samples and _looks_like_logits([outputs[at] for outputs in samples])]
    flags = " ".join(f"--logits {at}" for at in logits)
    if not options.name and samples and _looks_like_detector(graph, options, samples):
        return [f"The outputs look like a detector's, which SQNR judges badly. Add {f'--task detect {flags}'.strip()}."]
    if not logits:
        return []
    subject = f"Output {logits[0]} looks" if len(logits) == 1 else f"Outputs {', '.join(map(str, logits))} look"
    return [f"{subject} like logits, mostly far below 0. If you read them through a sigmoid, add {flags}."]


def _looks_like_detector(graph: Graph, options: TaskOptions, samples: Sequence[Outputs]) -> bool:
    """It takes a photo, has the shapes of one, and nearly all of its anchors find nothing."""
    reading = options.reading(graph)
    layouts = [layout for t in graph.inputs if len(t.shape) == 4 and (layout := image_layout(t.shape))]
    answers = [at for at in range(len(graph.outputs)) if at not in reading.ignored]
    detector = find_detector(graph, answers, reading, (layouts[0].width, layouts[0].height)) if layouts else None
    return detector is not None and all(map(detector.is_plausible, samples))


def _looks_like_logits(samples: list[Array]) -> bool:
    """A map or a list of anchors that says "no" nearly everywhere."""
    if samples[0].dtype.kind != "f" or samples[0].ndim < 3 or samples[0].size < _FEWEST_LOGITS:
        return False
    background = np.mean([(values < _BACKGROUND).mean() for values in samples])
    return bool(background > 0.5 and max(values.max() for values in samples) > _BACKGROUND)
