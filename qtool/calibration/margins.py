"""Estimates how far each tensor will reach on data that calibration has not seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import LEADERS, Calibration, watched_tensors
from qtool.model import Array, Model
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import SampleId, Subset, sample_ids
from qtool.transforms.tails import fit_tails

_EVENT_GAP = 2.0  # between a tensor's peak and what nine samples in ten stay under
_TAIL = 6  # how many of the largest peaks show how they thin out
_MAX_MARGIN = 0.5
_SEQUENCE_GROWTH = 1.3


def find_margins(model: Model, subsets: Sequence[Subset], calibration: Calibration) -> list[SampleId]:
    """Notes which tensors must not be clipped, and how far they should grow. Returns the outputs' rare events."""
    events = []
    find_tails(calibration)
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        graph, samples = (
            model.graphs[index],
            [sample for sample in sample_ids(subsets) if sample[0].graph_index == index],
        )
        tensors = watched_tensors(graph)
        peaks = np.maximum([calibration.peaks[sample] for sample in samples], 0).astype(np.float64)
        ordered = np.sort(peaks, axis=0)
        with np.errstate(all="ignore"):
            growth = _growth(ordered, np.array([tensor.size for tensor in tensors]))
        if any(is_ordered(owner) for owner, _ in samples):  # steps resemble their neighbours, and so show less
            growth = np.where(growth > 1, np.maximum(growth, _SEQUENCE_GROWTH), growth)
        # Clipping a range that a few samples set costs little on average, and everything where it matters.
        eventful = ordered[-1].max(axis=0) > _EVENT_GAP * ordered[(len(samples) - 1) * 9 // 10].max(axis=0)
        for position, tensor in enumerate(tensors):
            low, high = growth[:, position].tolist()
            if eventful[position] or max(low, high) > 1:
                calibration.stats.margins[tensor] = low, high
            if eventful[position] and tensor in graph.outputs:
                events.append(samples[peaks[:, :, position].max(axis=1).argmax()])
    return events


def find_tails(calibration: Calibration) -> None:
    stats = calibration.stats
    if stats.samples >= LEADERS:
        finite = (tensor for tensor in stats.channels if np.isfinite(stats.ranges[tensor]).all())
        stats.tails |= {tensor: fit_tails(calibration.leaders[tensor]) for tensor in finite}


def _growth(peaks: Array, sizes: Array) -> Array:
    """New data passes the largest of n peaks once in n samples, which matters in a tensor of few values.

    If the largest peaks thin out exponentially with scale b, a margin m leaves a squared clipping error of
    2 b^2 exp(-m / b) / n for each sample. Rounding costs size * (span / 255)^2 / 12. This m makes their sum least.
    """
    count = len(peaks)
    top = min(_TAIL, count - 1)
    tail = (peaks[count - top :] - peaks[count - top - 1]).sum(axis=0) / top
    margin = tail * np.log(tail * 12 * STEPS_OF_8_BITS**2 / (count * sizes * peaks[-1].sum(axis=0)))
    return np.asarray(1 + np.clip(np.nan_to_num(margin / peaks[-1]), 0, _MAX_MARGIN))
