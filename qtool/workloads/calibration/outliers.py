"""Finds the samples that cannot be real. A large event that is merely rare is data, and stays."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.model import Graph, Model
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset
from qtool.workloads.calibration.collect import Calibration

_MIN_SAMPLES = 16
_MAX_CORRUPT_SHARE = 0.05
# Factors between the smallest suspect's input and the largest of the others. Samples that recur are believed until all
# the others would share one int8 code, as when pixels of 0..255 stray among normalized ones. A sample that is alone of
# its size has no second witness, and is believed until it would take five of the eight bits.
_GAP_IF_SEVERAL, _GAP_IF_ALONE = 128.0, 32.0


def without_outliers(
    model: Model, subsets: Sequence[Subset], calibration: Calibration
) -> tuple[list[Subset], list[str]]:
    """The subsets without the samples whose inputs dwarf all others, and a warning for each of those."""
    kept, warnings = [], []
    for subset in subsets:
        graph = model.graphs[subset.samples.graph_index]
        suspects = {} if is_ordered(subset.samples) else _suspects(graph, subset, calibration)
        kept.append(subset._replace(indices=[index for index in subset.indices if index not in suspects]))
        warnings += [
            f"{subset.samples.name(index)} was set aside as corrupt: it reaches {peak:.4g}, and the others at most "
            f"{usual:.4g}. If it is real, add --keep-outliers."
            for index, (peak, usual) in sorted(suspects.items())
        ]
    return kept, warnings


def _suspects(graph: Graph, subset: Subset, calibration: Calibration) -> dict[int, tuple[float, float]]:
    suspects: dict[int, tuple[float, float]] = {}
    if len(subset.indices) < _MIN_SAMPLES:
        return suspects
    most = max(int(len(subset.indices) * _MAX_CORRUPT_SHARE), 3)
    for position in range(sum(tensor.dtype == "float32" for tensor in dict.fromkeys(graph.inputs))):
        peaks = np.array(
            [calibration.peaks[subset.samples, index][:, position].max() for index in subset.indices], np.float64
        )
        order = np.argsort(-peaks, kind="stable")[: most + 1]
        top = peaks[order]
        gap = np.where(np.arange(len(top) - 1) == 0, _GAP_IF_ALONE, _GAP_IF_SEVERAL)
        apart = (top[:-1] > gap * top[1:]) & (top[1:] > 0)
        if gaps := np.flatnonzero(apart).tolist():
            suspects |= {subset.indices[row]: (peaks[row], top[gaps[-1] + 1]) for row in order[: gaps[-1] + 1]}
    return suspects
