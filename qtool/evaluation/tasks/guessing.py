"""What a model's graph and outputs say about its job. Where they leave a doubt, there is no task."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence

import numpy as np

from qtool.data.token_inputs import is_for_each_token
from qtool.evaluation.corrections import rescaled_outputs
from qtool.evaluation.metric import Outputs
from qtool.evaluation.parts import MOST_QUANTITIES, ends_in_linear_layer
from qtool.evaluation.postprocessing import is_mostly_no, last_step, resolve_outputs, tail
from qtool.evaluation.tasks import TASKS
from qtool.evaluation.tasks.detector import Detector
from qtool.evaluation.tasks.detectors import find_detector, post_processor
from qtool.evaluation.tasks.regress import has_channels_first
from qtool.evaluation.tasks.segment import looks_like_classes, may_hold_classes
from qtool.evaluation.tasks.task import TaskOptions
from qtool.evaluation.tasks.transcribe import looks_like_ctc
from qtool.model import Array, Graph, Model, Tensor
from qtool.operators import Trait, record_of
from qtool.transforms.masked_outputs import has_masks

RECOGNIZING_SAMPLES = 16
_FEWEST_SAMPLES = 4
_FEWEST_LOGITS, _FEWEST_FEATURES = 256, 64
# A value this many times its own variation is no logit, and a step of 8 bits would hide much of that variation.
_OFFSET = 10
_UNLIKE = 10  # between the variations of two quantities, which leaves the smaller about 25 dB on one 8-bit scale
_BRIGHTEST = 255
_SMOOTH = 0.6  # a correlation of 0.7 between neighbours


def resolve_task(
    given: TaskOptions, model: Model, goals: Iterable[str] = (), *, has_labels: bool = False
) -> TaskOptions:
    """Checks the options, and fills in the task that the graph, the goals' figures or the labels call for."""
    options = TaskOptions(given.name, *resolve_outputs(model, given.logits, given.ignore_output))
    if options.name:
        return options
    wanted = {name.lower() for name in goals}
    by_goal = next((name for name in TASKS if wanted & TASKS[name].figures.keys()), None) if wanted else None
    name = by_goal or _by_graph(model, options)
    if not name and has_labels:
        name = "detect" if _detector(model.graphs[0], options) else "classify"
    return options._replace(name=name)


def recognize_task(options: TaskOptions, graph: Graph, samples: Sequence[Outputs]) -> TaskOptions:
    """Fills in the task that the float model's outputs show. `samples` should be spread over the data."""
    if options.name or options.is_settled:
        return options
    answers = options.answers(graph)
    if (detector := _detector(graph, options)) and all(map(detector.is_plausible, samples)):
        return options._replace(name="detect")
    from_inputs = {*options.corrections, *rescaled_outputs(graph)}.intersection(answers)
    others = [at for at in answers if at not in from_inputs]
    names = {_kind_of(graph, at, options, [outputs[at] for outputs in samples]) for at in others}
    if from_inputs:
        return options._replace(name="regress" if names <= {"regress", None} else None)
    has_more_masks = "segment" in names and len(others) > 1  # that task reads only one
    return options._replace(name=names.pop() if len(names) == 1 and not has_more_masks else None)


def may_detect(options: TaskOptions, graph: Graph) -> bool:
    """By the shapes alone, before any sample has run."""
    return _detector(graph, options) is not None


def needs_many_samples(options: TaskOptions, graph: Graph) -> bool:
    """A few show any other task, but logits and quantities are told apart by how they vary, and a mask may be rare."""
    outputs = [] if options.name or options.is_settled else [graph.outputs[at] for at in options.answers(graph)]
    if len(outputs) == 1 and (size := _image_size(graph, options)) and may_hold_classes(graph, outputs[0], size):
        return True
    return any(sum(side > 1 for side in t.shape[1:]) <= 1 and ends_in_linear_layer(graph, t) for t in outputs)


def suggest_flags(graph: Graph, options: TaskOptions, samples: Sequence[Outputs]) -> list[str]:
    """A warning for maps that say "no" nearly everywhere, where no task judges them."""
    postprocessing = options.postprocessing(graph)
    unread = [] if options.name else [at for at in options.answers(graph) if at not in postprocessing.functions]
    maps = {at: [outputs[at] for outputs in samples] for at in unread if samples[0][at].ndim > 2}
    logits = [at for at, values in maps.items() if values[0].size >= _FEWEST_LOGITS and is_mostly_no(values)]
    if not logits:
        return []
    are_rivals = (is_for_each_token(graph, graph.outputs[at]) or _are_log_probabilities(maps[at][0]) for at in logits)
    function = "softmax" if all(are_rivals) else "sigmoid"
    flags = " ".join(f"--logits {at}{'=softmax' * (function == 'softmax')}" for at in logits)
    subject = f"Output {logits[0]} looks" if len(logits) == 1 else f"Outputs {', '.join(map(str, logits))} look"
    return [f"{subject} like logits, mostly far below 0. If you read them through a {function}, add {flags}."]


def _are_log_probabilities(values: Array) -> bool:
    return values.shape[-1] > 1 and np.allclose(np.exp(values.clip(max=1)).sum(-1), 1, atol=0.01)


def _by_graph(model: Model, options: TaskOptions) -> str | None:
    """An SSD's last operator, or one row of probabilities, or of as many scores as the model has class names."""
    graph = model.graphs[0]
    if len(model.entry_graphs()) == 1 and post_processor(graph):
        return "detect"
    if len(model.entry_graphs()) > 1 or len(graph.outputs) != 1:
        return None
    output = graph.outputs[0]
    if len(output.shape) != 2 or output.shape[1] < 2:
        return None
    named = any(len(text.splitlines()) == output.shape[1] for text in model.attachments.values())
    is_softmax = options.postprocessing(graph).functions.get(0) == "softmax" or last_step(graph, output) == "SOFTMAX"
    return "classify" if named or is_softmax else None


def _detector(graph: Graph, options: TaskOptions) -> Detector | None:
    size = _image_size(graph, options)
    return find_detector(graph, options.answers(graph), options.postprocessing(graph), size) if size else None


def _image_size(graph: Graph, options: TaskOptions) -> tuple[int, int] | None:
    return options.image_size(graph) if any(len(tensor.shape) == 4 for tensor in graph.inputs) else None


def _kind_of(graph: Graph, position: int, options: TaskOptions, samples: Sequence[Array]) -> str | None:
    """The task of one output that is a row of numbers, or has one for each token or pixel."""
    tensor, first, size = graph.outputs[position], samples[0], _image_size(graph, options)
    postprocessing = options.postprocessing(graph)
    has_rival_scores = postprocessing.functions.get(position) != "sigmoid"
    if size and has_rival_scores and looks_like_classes(graph, tensor, samples, size):
        return "segment"
    if first.dtype.kind != "f" or not first.size:
        return None
    if is_for_each_token(graph, tensor):  # a last normalization marks an encoder's features
        is_normalized = any(op.kind in ("RSQRT", "SQRT") for op in tail(graph, tensor))
        return "embed" if is_normalized and tensor.shape[2] >= _FEWEST_FEATURES else None
    if last_step(graph, tensor) != "LOGISTIC" and looks_like_ctc(graph, tensor, samples):
        return "transcribe"
    if any(each.shape != first.shape for each in samples):
        return None
    width = first.size // len(first) if first.ndim > 1 else first.size
    step = last_step(graph, tensor)
    is_masked = any(map(has_masks, samples))  # that would pass for an offset, or for another unit
    if width not in (1, *first.shape):
        is_open = position not in postprocessing.functions and ends_in_linear_layer(graph, tensor, Trait.REORDERS)
        return "regress" if is_open and not is_masked and _is_map_of_quantities(tensor, samples) else None
    if not np.isfinite(rows := np.reshape(samples, (-1, width)).astype(float)).all():
        return None
    if width > 1 and (step in ("SOFTMAX", "LOG_SOFTMAX") or postprocessing.functions.get(position) == "softmax"):
        return "classify"
    if ends_in_linear_layer(graph, tensor):
        is_open = (
            position not in postprocessing.functions and len(rows) >= _FEWEST_SAMPLES and np.ptp(rows, axis=0).any()
        )
        return _kind_of_linear_head(rows) if is_open and not is_masked else None
    if (
        width >= _FEWEST_FEATURES
        and _is_pooled(graph, tensor)
        and not np.allclose(rows.sum(1), 1)
        and step != "LOGISTIC"
    ):
        return "embed"
    is_unit = np.allclose(np.linalg.norm(rows, axis=1), 1, atol=1e-3) and np.abs(rows).max() < 0.99
    return "embed" if width > MOST_QUANTITIES and is_unit else None


def _is_pooled(graph: Graph, tensor: Tensor) -> bool:
    """Whether the last layers' features, of many pixels or tokens, are averaged or one token is picked."""
    operators = tail(graph, tensor)
    others = [op for op in operators if not record_of(op).is_layer]
    # A cut of a mask, of a waveform or of an answer's scores for each token comes from a layer of a few channels.
    channels = sum(math.prod(op.outputs[0].shape[-1:]) for op in operators if record_of(op).is_layer)
    shrunk = ((source, op.outputs[0]) for op in others for source in op.operands[:1] if len(source.shape) > 2)
    pools = (source.size > result.size and sum(side > 1 for side in result.shape[1:]) <= 1 for source, result in shrunk)
    return channels >= _FEWEST_FEATURES and any(pools)


def _is_map_of_quantities(tensor: Tensor, samples: Sequence[Array]) -> bool:
    """Where an offset, or one large channel ahead of the last axis, would hide errors from the SQNR."""
    with np.errstate(all="ignore"):
        # The logits of a rare event have a negative offset, and a dull picture has one under 255.
        least = _BRIGHTEST if len(tensor.shape) == 4 else 0
        if all(values.mean() > max(_OFFSET * max(values.std(), 1), least) for values in samples):
            return True
        if not (has_channels_first(tensor) and samples[0].shape[1:2] == tensor.shape[1:2]):
            return False
        spreads = np.moveaxis(np.concatenate(samples), 1, 0).reshape(tensor.shape[1], -1).std(1)
    return _are_in_unlike_units(spreads)


def _kind_of_linear_head(rows: Array) -> str | None:
    """Logits, quantities and projected embeddings all come from such a layer. Training leaves its marks on logits."""
    count, width = rows.shape
    means, spreads = rows.mean(0), rows.std(0)
    has_offset = (spreads > 0) & (np.abs(means) > _OFFSET * np.maximum(spreads, width > 1))
    if has_offset.any() if width <= MOST_QUANTITIES else has_offset.all() or _are_in_unlike_units(spreads):
        return "regress"
    if width == 1 or len(set(rows.argmax(1))) < 2:
        return None
    # A softmax's gradients sum to 0, so logits move against each other: their sum varies far less than by chance.
    is_balanced = rows.sum(1).var() < 0.1 * np.square(spreads).sum() and count >= 2 * _FEWEST_SAMPLES
    # Among many classes, the chosen one stands further out than the largest of as many normal values would.
    moves = rows - means
    peaks = (moves.max(1) - moves.mean(1)) / np.maximum(moves.std(1), 1e-30)
    troughs = (moves.mean(1) - moves.min(1)) / np.maximum(moves.std(1), 1e-30)
    is_peaked = width > MOST_QUANTITIES and np.median(peaks) > 1.25 * max(
        np.sqrt(2 * np.log(width)), np.median(troughs)
    )
    # A waveform has peaks and a steady sum too, but each of its values is much like the next.
    if width >= _FEWEST_LOGITS and np.square(np.diff(moves)).mean() < _SMOOTH * moves.var(axis=1).mean():
        return None
    return "classify" if is_peaked or (is_balanced and spreads.max() < _OFFSET * spreads.min()) else None


def _are_in_unlike_units(spreads: Array) -> bool:
    """Units leave a gap, unlike a slow decay. A few small ones may be classes that were never trained."""
    rising = np.sort(spreads[spreads > 0])[len(spreads) // 4 :]
    return bool((rising[1:] > _UNLIKE * rising[:-1]).any())
