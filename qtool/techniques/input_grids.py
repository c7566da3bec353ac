"""Inputs that were 8-bit once, such as pixels, lose nothing if they get their old step back."""

from __future__ import annotations

import numpy as np

from qtool.model import Array
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import Range
from qtool.plan.encodings import Encoding
from qtool.plan.prepared import Prepared
from qtool.runtime.subsets import at_most, sample_ids
from qtool.techniques.technique import (
    Context,
    Technique,
    has_8_bit_activations,
)
from qtool.transforms.useful_ranges import hull

_SAMPLES = 16  # enough to show most of the 256 levels


def snap_to_input_grids(prepared: Prepared, context: Context) -> bool:
    samples, observed, grids = sample_ids(at_most(context.calibration, _SAMPLES)), prepared.stats.ranges, {}
    for index in dict.fromkeys(owner.graph_index for owner, _ in samples):
        arrays = [owner[number] for owner, number in samples if owner.graph_index == index]
        for tensor, *values in zip(prepared.model.graphs[index].inputs, *arrays, strict=True):
            if tensor in observed and (grid := _grid_range(values, observed[tensor])):
                grids[tensor] = grid
    prepared.chosen_ranges |= grids
    return bool(grids)


def _grid_range(arrays: list[Array], extremes: Range) -> Range | None:
    levels = np.unique(np.concatenate([array.reshape(-1)[:: array.size // 4096 | 1] for array in arrays]))
    if not 16 <= len(levels) <= STEPS_OF_8_BITS + 1 or not np.isfinite(extremes).all():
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


INPUT_GRIDS = Technique(
    "input-grids", has_8_bit_activations, edit=snap_to_input_grids, ignores_precisions=True, judged=False
)
