"""Rounds weights without data, so that their errors cancel. This is SQuant, by Guo and others (2022).

Neighbouring pixels are alike, and most activations have one sign. So the sum of a filter's errors does far more harm
than their size, and a few weights near a tie take the farther code to bring that sum within half a step.
"""

from __future__ import annotations

import numpy as np

from qtool.model import Array


def squant(steps: Array, bounds: tuple[int, int]) -> Array:
    """`steps` is [outputs, taps, inputs], in units of the scale. Returns the codes, as floats in the same shape."""
    codes, (outputs, taps, inputs) = np.clip(np.rint(steps), *bounds), steps.shape
    if taps > 1 and inputs > 1:  # first the taps of each input channel
        codes += _flips(steps.swapaxes(1, 2), codes.swapaxes(1, 2), bounds).swapaxes(1, 2)
    codes += _flips(steps.reshape(outputs, -1), codes.reshape(outputs, -1), bounds).reshape(steps.shape)
    return np.asarray(codes)


def _flips(steps: Array, codes: Array, bounds: tuple[int, int]) -> Array:
    """1, 0 or -1 for each code, along the last axis. Exact weights stay, and so do all that tie for the last flip."""
    errors = np.subtract(steps, codes, order="C")
    missing = np.rint(errors.sum(axis=-1, keepdims=True, dtype=np.float64)).astype(np.int32)
    direction = np.sign(missing).astype(np.float32)
    leanings = errors * direction
    leanings *= codes != np.where(missing < 0, *np.array(bounds, np.float32))
    first_to_stay = np.maximum(steps.shape[-1] - 1 - np.abs(missing), 0)
    cutoff = np.take_along_axis(np.sort(leanings), first_to_stay, axis=-1)
    return np.asarray(direction * (leanings > np.maximum(cutoff, 0)))
