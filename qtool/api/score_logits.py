"""Applies --logits to a detector's scores, where 8 bits over their whole range would cost it boxes.

BlazeFace's background reaches -2,000, which makes each step of its scores eight logits wide.
"""

from __future__ import annotations

from collections.abc import Mapping, Set

import numpy as np

from qtool.api.request import Request
from qtool.evaluation.evaluator import Evaluator
from qtool.evaluation.goals import SQNR
from qtool.evaluation.postprocessing import resolve_outputs, tail
from qtool.model import Array, Model, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import Range
from qtool.search.constraints import CLEARLY, margin_loss
from qtool.transforms.useful_ranges import clamp, depth_at
from qtool.workloads.samples import Observed

_HARMLESS = 0.25  # of the margin, as a mean square


def with_score_logits(
    request: Request, model: Model, observed: Observed, ruled: Set[Tensor]
) -> tuple[Request, Observed]:
    """Not where a last layer may get float activations instead, or where the user has a say on the raw values.

    `ruled` are the tensors that the user's rules name.
    """
    settings, evaluator = request.settings, observed.evaluator
    has_say = settings.task.logits or any(goal.name == SQNR for goal in settings.goals)
    is_bound = settings.mode in ("int8", "uint8") and not settings.may_widen_layers and len(model.entry_graphs()) == 1
    if has_say or not (is_bound and evaluator):
        return request, observed
    graph, depth = model.graphs[0], depth_at(settings.mode)
    scores = {at: graph.outputs[at] for at in evaluator.score_logits()}
    if any(not ruled.isdisjoint(op.outputs) for output in scores.values() for op in tail(graph, output)):
        return request, observed
    whole = {at: extremes for at, output in scores.items() if (extremes := observed.stats.range_of(output))}
    cut = {at: clamp(extremes, (-depth, depth)) for at, extremes in whole.items()}
    if not whole or _loss_in_8_bits(evaluator, whole) <= max(_HARMLESS, CLEARLY * _loss_in_8_bits(evaluator, cut)):
        return request, observed
    names = {output.name for output in graph.outputs}  # the flag takes a number for a name first
    words = [scores[at].name if str(at) in names else str(at) for at in whole]
    logits, flags = resolve_outputs(model, words, ())[0], " ".join(f"--logits {word}" for word in words)
    warning = (
        f"The scores are logits too wide for 8 bits, so they stop at ±{depth:g}, as with {flags}. "
        f"A sigmoid hardly sees that. Add {flags} to `qtool compare` too."
    )
    return (
        request._replace(settings=settings._replace(task=settings.task._replace(logits=logits))),
        observed._replace(evaluator=evaluator.with_logits(logits), assumptions=[warning]),
    )


def _loss_in_8_bits(evaluator: Evaluator, ranges: Mapping[int, Range]) -> float:
    """Of the float model, with only these outputs rounded."""

    def rounded(position: int, values: Array) -> Array:
        low, high = ranges.get(position, (0, 0))
        step = np.float32((max(high, 0) - min(low, 0)) / STEPS_OF_8_BITS)
        return np.rint(values.clip(low, high) / step) * step if 0 < step < np.inf else values

    outputs = {sample: list(map(rounded, range(len(own)), own)) for sample, own in evaluator.float_outputs().items()}
    return margin_loss(evaluator.score_outputs(outputs))
