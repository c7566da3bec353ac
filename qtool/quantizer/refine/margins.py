"""Leaves room for what calibration saw seldom or never. Held-back samples cannot judge this: they set ranges too."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.model import Array, Model, Tensor
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.quantizer.calibrate import LEADERS, Calibration, calibrate, watched_tensors
from qtool.quantizer.draft import Draft
from qtool.quantizer.plan.forms import Form
from qtool.quantizer.selection import Pick, SampleId, at_most, sample_ids
from qtool.runtime.steps import is_ordered
from qtool.transforms.observations import Range
from qtool.transforms.tails import fit_tails
from qtool.transforms.useful_ranges import EVERYTHING, clamp, hull, possible_outputs

_EVENT_GAP = 2.0  # between a tensor's peak and what nine samples in ten stay under
_TAIL = 6  # how many of the largest peaks show how they thin out
_MAX_MARGIN = 0.5
_SEQUENCE_GROWTH = 1.3


def find_margins(model: Model, picks: Sequence[Pick], calibration: Calibration) -> list[SampleId]:
    """Notes which tensors must not be clipped, and how far they should grow. Returns the outputs' rare events."""
    events = []
    _find_tails(calibration)
    for index in dict.fromkeys(pick.samples.graph_index for pick in picks):
        graph, samples = model.graphs[index], [sample for sample in sample_ids(picks) if sample[0].graph_index == index]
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
                calibration.seen.margins[tensor] = low, high
            if eventful[position] and tensor in graph.outputs:
                events.append(samples[peaks[:, :, position].max(axis=1).argmax()])
    return events


def measure_again(draft: Draft, tensors: Sequence[Tensor], picks: Sequence[Pick]) -> None:
    """For tensors whose statistics a transform could not work out. Their margins stay."""
    if not tensors:
        return
    calibration = calibrate(draft.model, picks, draft.settings.threads, detailed=True)
    _find_tails(calibration)
    for tensor in filter(calibration.seen.ranges.__contains__, tensors):
        draft.seen.adopt(tensor, calibration.seen)


def _find_tails(calibration: Calibration) -> None:
    seen = calibration.seen
    if seen.samples >= LEADERS:
        finite = (tensor for tensor in seen.channels if np.isfinite(seen.ranges[tensor]).all())
        seen.tails |= {tensor: fit_tails(calibration.leaders[tensor]) for tensor in finite}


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


def add_margins(draft: Draft) -> None:
    producers, seen = {tensor: op for op in draft.model.operators() for tensor in op.outputs}, draft.seen
    for tensor in draft.model.tensors():
        if tensor in seen.margins and tensor in seen.ranges:
            (low, high), (below, above) = seen.ranges[tensor], seen.margins[tensor]
            limits = possible_outputs(producers[tensor]) if tensor in producers else EVERYTHING
            seen.ranges[tensor] = clamp((min(low, low * below), max(high, high * above)), limits)


def snap_to_input_grids(draft: Draft, picks: Sequence[Pick]) -> None:
    """Inputs that were 8-bit once, such as pixels, lose nothing if they get their old step back."""
    samples = sample_ids(at_most(picks, 16))
    for index in dict.fromkeys(pick.samples.graph_index for pick in picks):
        arrays = [owner[number] for owner, number in samples if owner.graph_index == index]
        for tensor, *values in zip(draft.model.graphs[index].inputs, *arrays, strict=True):
            if tensor in draft.seen.ranges and (grid := _grid_range(values, draft.seen.ranges[tensor])):
                draft.seen.ranges[tensor] = grid
                draft.seen.margins.pop(tensor, None)


def _grid_range(arrays: list[Array], extremes: Range) -> Range | None:
    levels = np.unique(np.concatenate([array.reshape(-1)[:: array.size // 4096 | 1] for array in arrays]))
    if not 16 <= len(levels) <= STEPS_OF_8_BITS + 1:
        return None
    levels = levels.astype(np.float64)
    span = levels[-1] - levels[0]
    step = span / round(span / np.diff(levels).min())
    step /= max(int(step / Form.covering(extremes, "int8").scale + 1e-3), 1)
    low, high = (round(end / step) for end in hull(extremes, (0.0, 0.0)))
    if high - low > STEPS_OF_8_BITS or np.abs(levels / step - np.rint(levels / step)).max() > 0.02:
        return None
    low -= (STEPS_OF_8_BITS - high + low) // 2 if low else 0
    return low * step, (low + STEPS_OF_8_BITS) * step
