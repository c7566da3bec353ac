"""Applies a transform to a float model, and holds it to the same result."""

import numpy as np

from qtool.data import open_data
from qtool.runtime.subsets import everything
from qtool.workloads.calibration.collect import calibrate
from tests.support import devices, litert
from tests.support.quantizing import noise_for


def observe(model, arrays):
    return calibrate(model, everything(open_data(model, arrays)), threads=1, detailed=True).stats


def transformed(model, transform, arrays=None, whole=False):
    """Calls `transform(graph, stats)` on a copy, whose outputs must be the same and whose ranges must still be true.

    With `whole`, it is given the model in place of its graph. Returns the copy and what is known about it.
    """
    arrays, result = arrays or noise_for(model), model.copy()
    stats = observe(result, arrays)
    transform(result if whole else result.graphs[0], stats)
    assert_same_outputs(model, result, arrays)
    for tensor, (low, high) in observe(result, arrays).ranges.items():
        if tensor in stats.ranges:
            slack = 1e-3 * (high - low)
            assert stats.ranges[tensor][0] - slack <= low <= high <= stats.ranges[tensor][1] + slack, tensor
    return result, stats


def assert_same_outputs(model, result, arrays=None):
    samples = [np.expand_dims(array, 1) for array in arrays or noise_for(model)]
    assert litert.sqnr(*(devices.outputs(each, samples, "builtin") for each in (model, result))) > 100
