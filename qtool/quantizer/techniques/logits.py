"""Narrows the range of a classifier's logits to where its probabilities still change.

A winner far ahead, or a loser far behind, gives the same output when it saturates. The codes are better spent on the
close calls, which cause nearly all of the error.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import values_of
from qtool.model import Array, Model, Operator
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import Range
from qtool.quantizer.options.efforts import BEST
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.techniques.technique import Context, Technique, has_8_bit_activations
from qtool.runtime.subsets import Subset, sample_ids
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.useful_ranges import clamp

_MAX_VALUES = 1 << 19  # of all samples together
_MIN_ROWS = 32
_DRIFT = 0.5  # standard deviations by which each row is also moved up and down, to stand in for other data
_SHRINKS = np.linspace(1, 0, 41)


def narrow_logits(prepared: Prepared, context: Context) -> bool:
    model, subsets, windows = before_opaque_operators(prepared.model), context.calibration, {}
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        graph, own = model.graphs[index], [subset for subset in subsets if subset.samples.graph_index == index]
        readers = graph.consumers()
        for op in graph.operators:
            if op.kind != "SOFTMAX" or op.outputs[0] not in graph.outputs or prepared.choice_for(op).precision:
                continue
            logits = op.operand(0)
            if (extremes := prepared.range_of(logits)) and logits not in graph.outputs and len(readers[logits]) == 1:
                rows = _rows(model, op, own, prepared.settings.threads)
                if len(rows) >= _MIN_ROWS and rows.shape[1] > 1 and np.isfinite(rows).all():
                    window = least_error_window(rows, op.options.get("beta", 1.0), extremes)
                    windows[logits] = clamp(extremes, window)
    prepared.chosen_ranges |= windows
    return bool(windows)


def least_error_window(rows: Array, beta: float, extremes: Range) -> Range:
    """The range of logits for which saturating and rounding together change the softmax of `rows` least."""
    drift = _DRIFT * np.sort(rows, axis=1)[:, -2:].mean(axis=1).std()
    moved = np.concatenate([rows - drift, rows, rows + drift])
    exact = _softmax(beta * moved)
    squares = np.square(exact).sum(axis=1)
    sensitivity = beta**2 * (squares - 2 * (exact**3).sum(axis=1) + squares**2).sum()  # the squared Jacobian

    def error(low: float, high: float) -> float:
        saturation = np.square(_softmax(beta * moved.clip(low, high)) - exact).sum()
        return float(saturation + sensitivity * ((high - low) / STEPS_OF_8_BITS) ** 2 / 12)

    lows, highs = (min(extremes[0], 0) * _SHRINKS).tolist(), (max(extremes[1], 0) * _SHRINKS).tolist()
    low, high = lows[0], highs[0]
    for _ in range(2):
        low = lows[np.argmin([error(end, high) for end in lows])]
        high = highs[np.argmin([error(low, end) for end in highs])]
    return low, high


def _softmax(rows: Array) -> Array:
    powers = np.exp(rows - rows.max(axis=1, keepdims=True))
    return np.asarray(powers / powers.sum(axis=1, keepdims=True))


def _rows(model: Model, softmax: Operator, subsets: Sequence[Subset], threads: int) -> Array:
    """The logits of every sample, or no rows if they are too many: a subset could miss a rare event."""
    logits = softmax.operand(0)
    fits = 0 < logits.size * len(sample_ids(subsets)) <= _MAX_VALUES
    found = [values for (values,) in values_of(model, [logits], subsets, threads)] if fits else []
    if len({values.shape[-1:] for values in found}) != 1 or not found[0].ndim:
        return np.empty((0, 0))
    return np.concatenate([values.reshape(-1, values.shape[-1]) for values in found], dtype=np.float64)


LOGIT_RANGES = Technique("logit-ranges", has_8_bit_activations, edit=narrow_logits, effort=BEST)
