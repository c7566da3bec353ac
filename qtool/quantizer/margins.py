"""Leaves room for what calibration saw seldom or never. Held-back samples cannot judge this: they set ranges too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import LEADERS, Calibration, calibrate, watched_tensors
from qtool.model import Array, Model, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import EVERYTHING, Range
from qtool.quantizer.plan.encodings import Encoding
from qtool.quantizer.prepared import Prepared
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import SampleId, Subset, at_most, sample_ids
from qtool.transforms.tails import fit_tails
from qtool.transforms.useful_ranges import clamp, hull, possible_outputs

_EVENT_GAP = 2.0  # between a tensor's peak and what nine samples in ten stay under
_TAIL = 6  # how many of the largest peaks show how they thin out
_MAX_MARGIN = 0.5
_SEQUENCE_GROWTH = 1.3


def find_margins(model: Model, subsets: Sequence[Subset], calibration: Calibration) -> list[SampleId]:
    """Notes which tensors must not be clipped, and how far they should grow. Returns the outputs' rare events."""
    events = []
    _find_tails(calibration)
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


def measure_again(prepared: Prepared, tensors: Sequence[Tensor], subsets: Sequence[Subset]) -> None:
    """For tensors whose statistics a transform could not work out. Their margins stay."""
    if not tensors:
        return
    calibration = calibrate(prepared.model, subsets, prepared.settings.threads, detailed=True)
    _find_tails(calibration)
    for tensor in filter(calibration.stats.ranges.__contains__, tensors):
        prepared.stats.adopt(tensor, calibration.stats)


def _find_tails(calibration: Calibration) -> None:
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


def add_margins(prepared: Prepared) -> None:
    producers, stats = {tensor: op for op in prepared.model.operators() for tensor in op.outputs}, prepared.stats
    for tensor in prepared.model.tensors():
        if tensor in stats.margins and tensor in stats.ranges:
            (low, high), (below, above) = stats.ranges[tensor], stats.margins[tensor]
            limits = possible_outputs(producers[tensor]) if tensor in producers else EVERYTHING
            stats.ranges[tensor] = clamp((min(low, low * below), max(high, high * above)), limits)


def snap_to_input_grids(prepared: Prepared, subsets: Sequence[Subset]) -> None:
    """Inputs that were 8-bit once, such as pixels, lose nothing if they get their old step back."""
    samples = sample_ids(at_most(subsets, 16))
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        arrays = [owner[number] for owner, number in samples if owner.graph_index == index]
        for tensor, *values in zip(prepared.model.graphs[index].inputs, *arrays, strict=True):
            if tensor in prepared.stats.ranges and (grid := _grid_range(values, prepared.stats.ranges[tensor])):
                prepared.stats.ranges[tensor] = grid
                prepared.stats.margins.pop(tensor, None)


def _grid_range(arrays: list[Array], extremes: Range) -> Range | None:
    levels = np.unique(np.concatenate([array.reshape(-1)[:: array.size // 4096 | 1] for array in arrays]))
    if not 16 <= len(levels) <= STEPS_OF_8_BITS + 1:
        return None
    levels = levels.astype(np.float64)
    span = levels[-1] - levels[0]
    step = span / round(span / np.diff(levels).min())
    step /= max(int(step / Encoding.covering(extremes, "int8").scale + 1e-3), 1)
    low, high = (round(end / step) for end in hull(extremes, (0.0, 0.0)))
    if high - low > STEPS_OF_8_BITS or np.abs(levels / step - np.rint(levels / step)).max() > 0.02:
        return None
    low -= (STEPS_OF_8_BITS - high + low) // 2 if low else 0
    return low * step, (low + STEPS_OF_8_BITS) * step
