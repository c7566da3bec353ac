"""Finds the samples that may be corrupt, and would stretch every range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import Calibration
from qtool.model import Graph, Model
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset

_MIN_SAMPLES = 16
_MAX_CORRUPT_SHARE = 0.05
_CORRUPT_GAP = 5.0  # between the smallest corrupt input and the largest sound one
_ALIKE = 2.0  # where the sound peaks stay within this of their median,
_GAP_AMONG_ALIKE = 2.5  # one that is this far above them all needs no gap to its neighbour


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
        apart = (top[:-1] > _CORRUPT_GAP * top[1:]) & (top[1:] > 0)
        if top[-1] < _ALIKE * np.median(peaks):
            apart |= top[:-1] > _GAP_AMONG_ALIKE * top[-1]
        if gaps := np.flatnonzero(apart).tolist():
            suspects |= {subset.indices[row]: (peaks[row], top[gaps[-1] + 1]) for row in order[: gaps[-1] + 1]}
    return suspects
