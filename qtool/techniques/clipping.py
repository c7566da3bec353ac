"""Narrows activation ranges to where clipping and rounding together do the least harm."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qtool.evaluation.importance import by_position, importance
from qtool.evaluation.saliency import OutputSaliency
from qtool.model import Array, Graph, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.numerics.statistics import add_histograms
from qtool.operators import RECORDS, Range, Trait, has_trait
from qtool.plan.precision import decide
from qtool.plan.prepared import Prepared
from qtool.runtime.litert import Program, Session
from qtool.runtime.subsets import at_most, run_subsets, sample_ids
from qtool.targets.modes import STATIC
from qtool.techniques.technique import Context, Technique, has_8_bit_activations
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.last_stage import ahead_of_a_global_average
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import clamp, hull, keeps_values, passed_on, useful_ranges

# Clipping errors all have one sign, so later averages do not cancel them as they do rounding errors. A higher weight
# clips less. This one was chosen by cross-validation on the calibration sets of the models in docs/measurements.md.
_CLIPPING_WEIGHT = 3.0
_MOST_DRAWS = 8  # for each row, on average, so that one sample takes bounded memory
# Values in a histogram, for each sample of the effort's budget. At `normal` that makes a third of a million, which puts
# about a hundred in the tail that is clipped. Where a few rows decide, it takes more.
_VALUES, _FOR_SALIENCY = 4000, 8
_FEWEST_ROWS = 256  # left by thinning; of fewer, each may be a channel or a token of its own kind
_BINS = 2048
_SHRINKS = np.linspace(1, 0.2, 81)


def clip_ranges(prepared: Prepared, context: Context) -> bool:
    model, stats, subsets = before_opaque_operators(prepared.model), prepared.as_chosen(), context.calibration
    spans: dict[int, dict[Tensor, Range]] = {}
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        useful = useful_ranges(model.graphs[index], stats, lambda _: prepared.settings.mode)
        chosen = [t for t in _clippable(model.graphs[index], prepared) if np.isfinite(useful.get(t, np.nan)).all()]
        spans[index] = {t: hull(useful[t], (0.0, 0.0)) for t in chosen if any(useful[t])}
    if any(spans.values()):
        values = _VALUES * context.budget.samples * (_FOR_SALIENCY if context.saliencies else 1)
        subsets = at_most(subsets, max(values // _typical_size(spans), context.budget.samples // 3))
        share = values * len(spans) // len(sample_ids(subsets))

        def counter_for(index: int) -> _Counter:
            session = program.observing_session(index, list(spans[index]))
            return _Counter(session, spans[index], context.saliencies.get(index), share)

        with Program(model) as program:
            counters = run_subsets(
                subsets,
                counter_for,
                lambda *_: None,
                program.observing_threads(prepared.settings.threads),
                context.progress,
                "Choosing ranges",
            )
        for tensor, span in (item for tensors in spans.values() for item in tensors.items()):
            counts = np.sum([counter.counts[tensor] for counter in counters if tensor in counter.counts], axis=0)
            stats.ranges[tensor] = clamp(stats.ranges[tensor], least_error_range(counts, span))
    for graph in model.graphs:
        _carry_forward(graph, stats)
    prepared.chosen_ranges = stats.ranges
    return True


def _typical_size(spans: dict[int, dict[Tensor, Range]]) -> int:
    """It sets how many samples the histograms take. The ranges that they narrow come from all samples."""
    return max(int(np.median([tensor.size for tensors in spans.values() for tensor in tensors])), 1)


class _Counter:
    def __init__(
        self, session: Session, spans: dict[Tensor, Range], saliency: OutputSaliency | None, share: int
    ) -> None:
        """`share` is how many values of one sample are enough."""
        self._session, self._spans, self._saliency, self._share = session, spans, saliency, max(share, 1)
        self.counts = {tensor: np.zeros(_BINS, np.int64) for tensor in spans}

    def run(self, sample: Sequence[Array], reset: bool = True) -> list[Array]:
        outputs = self._session.run(sample, reset)
        maps = (
            importance(self._session.graph, self._saliency, self._saliency.weights(outputs)) if self._saliency else {}
        )
        counted = {}
        for tensor, values in zip(self._spans, self._session.views(list(self._spans)), strict=True):
            if values.shape == tensor.shape and (weights := by_position(maps, tensor)) is not None:
                self._count({tensor: _drawn(values.reshape(len(weights), -1), weights)})  # while the copy is in cache
            elif values.ndim > 1:
                counted[tensor] = _thinned(values.reshape(-1, values.shape[-1]), values.size // self._share)
            else:
                counted[tensor] = values
        self._count(counted)
        return outputs

    def _count(self, values: dict[Tensor, Array]) -> None:
        add_histograms(list(values.values()), [self._spans[t] for t in values], [self.counts[t] for t in values])


def _thinned(rows: Array, stride: int) -> Array:
    """The stride has no factor in common with the image's sides, or whole columns of it would be missed."""
    while stride > 1 and math.gcd(stride, len(rows)) > 1:
        stride -= 1
    return rows[::stride] if 1 < stride <= len(rows) // _FEWEST_ROWS else rows


def _drawn(rows: Array, weights: Array) -> Array:
    """Each row as often as its weight asks, so that a histogram of them is a weighted one."""
    totals = np.cumsum(weights, dtype=np.float64)
    return rows.take(np.searchsorted(totals, np.arange(0.5, min(totals[-1], _MOST_DRAWS * len(rows)))), axis=0)


def _clippable(graph: Graph, prepared: Prepared) -> list[Tensor]:
    protected = {*graph.outputs, *prepared.stats.margins}
    for op in reversed(graph.operators):
        # Ahead of an operator that is not linear, such as a softmax, the extremes matter most.
        decides_output = has_trait(op, Trait.ACTIVATION) or keeps_values(op)
        if protected.intersection(op.outputs) if decides_output else not has_trait(op, Trait.LINEAR):
            protected.update(op.operands)
    protected |= ahead_of_a_global_average(graph)
    wide = {
        tensor for op, decision in decide(prepared).items() if decision.precision not in STATIC for tensor in op.outputs
    }
    readers = graph.consumers()
    return [
        op.outputs[0]
        for op in graph.operators
        if op.kind in RECORDS and RECORDS[op.kind].scale_rule == "free" and op.outputs[0] not in protected
        if not wide.issuperset(t for user in (op, *readers[op.outputs[0]]) for t in user.outputs)
    ]


def least_error_range(counts: Array, span: Range, weight: float = _CLIPPING_WEIGHT) -> Range:
    """Shrinks each end in turn. `counts` leaves out exact zeros, which every range represents without error."""
    centres = np.linspace(*span, 2 * len(counts) + 1)[1::2]
    sums = [np.concatenate([[0], np.cumsum(counts * centres**power)]) for power in range(3)]

    def error(lows: Array, highs: Array) -> Array:
        below, above = np.searchsorted(centres, lows), np.searchsorted(centres, highs)
        under = sums[2][below] - 2 * lows * sums[1][below] + lows**2 * sums[0][below]
        tail = [moment[-1] - moment[above] for moment in sums]
        over = tail[2] - 2 * highs * tail[1] + highs**2 * tail[0]
        return np.asarray(
            weight * (under + over) + (sums[0][above] - sums[0][below]) * ((highs - lows) / STEPS_OF_8_BITS) ** 2 / 12
        )

    lows, highs = span[0] * _SHRINKS, span[1] * _SHRINKS
    low, high = lows[0], highs[0]
    for _ in range(2):
        high = highs[np.argmin(error(np.full_like(highs, low), highs))]
        low = lows[np.argmin(error(lows, np.full_like(lows, high)))]
    return float(low), float(high)


def _carry_forward(graph: Graph, stats: Statistics) -> None:
    for op in filter(keeps_values, graph.operators):
        for tensor in filter(stats.ranges.__contains__, op.outputs):
            stats.ranges[tensor] = clamp(stats.ranges[tensor], passed_on(op, stats))


CLIPPING = Technique("ranges", has_8_bit_activations, edit=clip_ranges)
