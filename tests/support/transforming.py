"""Applies a transform to a float model, and holds it to the same result."""

import numpy as np

from qtool.data import open_data
from qtool.quantizer.calibrate import calibrate
from qtool.quantizer.selection import everything
from tests.support import devices, litert
from tests.support.quantizing import noise_for


def observe(model, arrays):
    return calibrate(model, everything(open_data(model, arrays)), threads=1, detailed=True).seen


def transformed(model, transform, arrays=None):
    """Calls `transform(graph, seen)` on a copy, whose outputs must be the same and whose ranges must still be true.

    Returns the copy and what is known about it.
    """
    arrays, result = arrays or noise_for(model), model.copy()
    seen = observe(result, arrays)
    transform(result.graphs[0], seen)
    assert_same_outputs(model, result, arrays)
    for tensor, (low, high) in observe(result, arrays).ranges.items():
        if tensor in seen.ranges:
            slack = 1e-3 * (high - low)
            assert seen.ranges[tensor][0] - slack <= low <= high <= seen.ranges[tensor][1] + slack, tensor
    return result, seen


def assert_same_outputs(model, result, arrays=None):
    samples = [np.expand_dims(array, 1) for array in arrays or noise_for(model)]
    assert litert.sqnr(*(devices.outputs(each, samples, "builtin") for each in (model, result))) > 100
