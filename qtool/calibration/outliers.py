"""Sets corrupt samples aside, so that they do not stretch every range."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import Calibration
from qtool.model import Array, Graph, Model, Tensor
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset, outputs_of, spread
from qtool.transforms.useful_ranges import keeps_values

_MIN_SAMPLES = 16
_MAX_LOGITS = 2
_MAX_CORRUPT_SHARE = 0.05
_CORRUPT_GAP = 5.0  # between the smallest corrupt input and the largest sound one
_ALIKE = 2.0  # where the sound peaks stay within this of their median,
_GAP_AMONG_ALIKE = 2.5  # one that is this far above them all needs no gap to its neighbour


def set_aside(model: Model, subsets: Sequence[Subset], calibration: Calibration) -> tuple[list[Subset], list[str]]:
    """The picks without the samples whose inputs dwarf all others, and a warning for each of those."""
    kept, warnings = [], []
    for subset in subsets:
        suspects = (
            {}
            if is_ordered(subset.samples)
            else _suspects(model.graphs[subset.samples.graph_index], subset, calibration)
        )
        sound = subset._replace(indices=[index for index in subset.indices if index not in suspects])
        if not suspects or _only_they_get_a_response(model, sound, list(suspects)):
            kept.append(subset)
            continue
        kept.append(sound)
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


def _only_they_get_a_response(model: Model, sound: Subset, suspects: list[int]) -> bool:
    """A detector that hears one loud sample among silence was given its only example, not a corrupt one."""
    graph = model.graphs[sound.samples.graph_index]
    scores: set[Tensor] = set()
    for op in graph.operators:
        if op.kind in ("LOGISTIC", "SOFTMAX") or (keeps_values(op) and scores.intersection(op.operands)):
            scores.update(op.outputs)
    usual = spread(sound.indices, 64)
    outputs = outputs_of(model, [sound._replace(indices=usual + suspects)], threads=1)
    rows = [np.concatenate([y.reshape(-1) for y in outputs[sound.samples, index]]) for index in usual + suspects]
    if len({row.size for row in rows}) > 1:
        return False
    values: Array = np.array(rows, np.float64)
    if not scores.issuperset(graph.outputs):  # then they may be a detector's logits
        if values.shape[1] > _MAX_LOGITS:
            return False
        values = values > 0 if values.shape[1] == 1 else values == values.max(axis=1, keepdims=True)
    response = np.abs(values - np.median(values, axis=0)).max(axis=1)
    return bool(response[: len(usual)].max() < 0.25 and response[len(usual) :].max() > 0.5)
