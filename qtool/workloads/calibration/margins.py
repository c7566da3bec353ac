"""Estimates how far each tensor will reach on data that calibration has not seen."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.model import Array, Model, Tensor
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import SampleId, Subset, sample_ids
from qtool.transforms.tails import best_margins, fit_tails
from qtool.workloads.calibration.collect import TOP_K, Calibration, watched_tensors

_EVENT_GAP = 2.0  # between a tensor's peak and what nine samples in ten stay under
_HIGHEST = 7  # peaks that show a tensor's tail; more are steadier, and lie further from it
_MAX_MARGIN = 0.5  # of the peak, which costs 3.5 dB; a few samples can suggest any tail
_SEQUENCE_GROWTH = 1.3  # at least, since steps resemble their neighbours and so show less; it costs 2.3 dB


def find_margins(model: Model, subsets: Sequence[Subset], calibration: Calibration) -> list[SampleId]:
    """Notes which tensors must not be clipped, and how far they should grow. Returns the outputs' rare events."""
    events, eventful_tensors = [], set()
    keep_channel_peaks(calibration)
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        graph = model.graphs[index]
        samples = [sample for sample in sample_ids(subsets) if sample[0].graph_index == index]
        tensors = watched_tensors(graph)
        peaks = np.maximum([calibration.peaks[sample] for sample in samples], 0).astype(np.float64)
        ordered = np.sort(peaks, axis=0)
        growth = _growth(ordered, np.array([tensor.size for tensor in tensors]))
        if any(is_ordered(owner) for owner, _ in samples):
            growth = np.where(growth > 1, np.maximum(growth, _SEQUENCE_GROWTH), growth)
        # Clipping a range that a few samples set costs little on average, and everything where it matters.
        eventful = ordered[-1].max(axis=0) > _EVENT_GAP * ordered[(len(samples) - 1) * 9 // 10].max(axis=0)
        for position, tensor in enumerate(tensors):
            low, high = growth[:, position].tolist()
            if eventful[position] or max(low, high) > 1:
                calibration.stats.margins[tensor] = low, high
            if eventful[position]:
                eventful_tensors.add(tensor)
            if eventful[position] and tensor in graph.outputs:
                events.append(samples[peaks[:, :, position].max(axis=1).argmax()])
    _hold_back_channels(calibration, eventful_tensors)
    return events


def _hold_back_channels(calibration: Calibration, eventful: set[Tensor]) -> None:
    """Equalization grows each channel to its peak, and only samples that set no such peak show how much then clips.

    So the held-back ones count only in the channels that set the whole tensor's range.
    """
    stats = calibration.stats
    for tensor in stats.top_k_peaks.keys() - eventful:
        (lows, highs), ranked = stats.channels[tensor], calibration.top_k_peaks[tensor][0]
        peaks = np.stack([-lows, highs])
        below, above = np.where((peaks < peaks.max(axis=1, keepdims=True)) & np.isfinite(ranked), ranked, peaks)
        stats.channels[tensor] = -below, above


def keep_channel_peaks(calibration: Calibration) -> None:
    stats = calibration.stats
    if stats.samples >= TOP_K:
        finite = (tensor for tensor in stats.channels if np.isfinite(stats.ranges[tensor]).all())
        stats.top_k_peaks |= {tensor: np.fmax(calibration.top_k_peaks[tensor], 0) for tensor in finite}


def _growth(peaks: Array, sizes: Array) -> Array:
    """The factor for each end of each tensor. `peaks` is [samples, 2, tensors], and rises along axis 0."""
    if len(peaks) < 2:
        return np.ones(peaks.shape[1:])
    with np.errstate(all="ignore"):
        margins = best_margins(peaks[-1], fit_tails(peaks[::-1][:_HIGHEST]), len(peaks), sizes)
        return np.asarray(1 + np.clip(np.nan_to_num(margins / peaks[-1]), 0, _MAX_MARGIN))
