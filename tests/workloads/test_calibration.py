"""Extremes that are derived from an operator's inputs, against those of the values that LiteRT computes."""

import numpy as np
import pytest

from qtool.data import DataOptions, open_data
from qtool.runtime.subsets import everything
from qtool.workloads.calibration.collect import TOP_K, calibrate, values_of, watched_tensors
from qtool.workloads.calibration.derived import derivations
from tests.support.builder import Builder


@pytest.fixture(scope="module")
def case():
    b = Builder()
    x = b.conv(b.input((1, 32, 32, 3)), 8, bias=np.linspace(-9, 9, 8))  # some channels never reach a trough
    swish = b.op("MUL", [b.op("LOGISTIC", [x]), x])
    joined = b.op("CONCATENATION", [swish, b.op("HARD_SWISH", [x]), x], (1, 32, 32, 24), axis=3)
    padded = b.op("PAD", [joined, [[0, 0], [1, 1], [1, 1], [0, 0]]], (1, 34, 34, 24))
    rows = b.op("RESHAPE", [padded, [1, -1, 24]], (1, 34 * 34, 24))
    turned = b.op("TRANSPOSE", [padded, [0, 3, 1, 2]], (1, 24, 34, 34))
    model = b.model(b.op("TANH", [rows]), b.op("TANH", [turned]))
    subsets, tensors = everything(open_data(model, b.samples(12), DataOptions())), watched_tensors(model.graphs[0])
    values = dict(zip(tensors, map(np.array, zip(*values_of(model, tensors, subsets), strict=True)), strict=True))
    return model, subsets, values


def close(found, wanted):
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=0.01)


@pytest.mark.parametrize(("detailed", "derived"), [(False, 7), (True, 6)])
def test_ranges_are_those_of_the_values(case, detailed, derived):
    model, subsets, values = case
    stats = calibrate(model, subsets, threads=2, detailed=detailed).stats
    assert len(derivations(model.graphs[0], detailed)) == derived
    for tensor, own in values.items():
        close(stats.ranges[tensor], (own.min(), own.max()))


def test_channels_and_peaks_are_those_of_the_values(case):
    model, subsets, values = case
    found = calibrate(model, subsets, threads=2, detailed=True)
    for position, (tensor, own) in enumerate(values.items()):
        rows = own.reshape(len(own), -1, tensor.shape[-1])
        peaks = np.stack([-rows.min(axis=1), rows.max(axis=1)], axis=1)
        close(found.stats.channels[tensor], (rows.min(axis=(0, 1)), rows.max(axis=(0, 1))))
        close([found.peaks[subsets[0].samples, at][:, position] for at in range(len(own))], peaks.max(axis=2))
        close(found.top_k_peaks[tensor], np.sort(peaks, axis=0)[: -TOP_K - 1 : -1])
