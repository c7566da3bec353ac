"""Without samples, weights are rounded so that their errors cancel, and the smallest layers stay float."""

import numpy as np
import pytest

import qtool
from qtool.search.fitting import Fitter
from qtool.solvers.squant import squant
from tests.support.builder import Builder

BOUNDS = (-127, 127)


def photos(count):
    """Bright and smooth, as pixels and rectified activations are."""
    random = np.random.default_rng(count)
    return [(random.uniform(1, 2, (count, 1, 1, 16)) + random.normal(0, 0.1, (count, 8, 8, 16))).astype("f")]


def rows(count):
    return [np.random.default_rng(count).normal(size=(count, 256)).astype("f")]


@pytest.mark.parametrize("shape", [(40, 9, 1), (40, 1, 300), (40, 9, 32), (40, 1, 1)])
def test_each_output_channel_sums_its_errors_to_half_a_step(shape):
    steps = np.random.default_rng(0).uniform(-127, 127, shape).astype("f")
    errors = steps - squant(steps, BOUNDS)
    assert np.abs(errors.sum(axis=(1, 2))).max() < 0.501
    assert np.abs(errors).max() < 1


def test_exact_equal_and_saturated_weights_stay():
    steps = np.array([[[0, 0, 3, -5, 0.4, 0.3]], [[0.2] * 6], [[130, 127.4, 0, 0, 0, 0]]], "f")
    assert squant(steps, BOUNDS)[:, 0].tolist() == [[0, 0, 3, -5, 1, 0], [0] * 6, [127, 127, 0, 0, 0, 0]]


@pytest.mark.parametrize("layer", ["conv", "depthwise", "dense"])
@pytest.mark.parametrize("options", [{}, {"weights": "int4"}, {"granularity": "per-tensor"}], ids=str)
def test_errors_cancel_unless_the_effort_is_fast(b, trial, layer, options):
    x = b.input((1, 8, 8, 16))
    if layer == "dense":
        y = b.dense(b.op("RESHAPE", [x, [1, 1024]], (1, 1024)), 32)
    else:
        y = b.conv(x, 32) if layer == "conv" else b.depthwise(x)
    case, options = trial(y, draw=photos), options | {"calibration": None, "mode": "weight-only"}
    assert case.quantize(**options).sqnr > case.quantize(**options, effort="fast").sqnr + 3


def test_the_smallest_layers_stay_float_unless_a_mode_is_given(b, trial):
    # One large weight in each filter leaves few codes to the others, and the next layer reads only their sum.
    weights = b.random.normal(size=(1, 3, 3, 16)) / 10
    weights[0, 1, 1], weights[0, 0, 0] = 10, -10
    x = b.op("MEAN", [b.input((1, 8, 8, 16)), [1, 2]], (1, 1, 1, 16), keep_dims=True)
    padded = b.op("RESIZE_BILINEAR", [x, [3, 3]], (1, 3, 3, 16))
    centre = b.op("SLICE", [b.depthwise(padded, weights=weights), [0, 1, 1, 0], [1, 1, 1, 16]], (1, 1, 1, 16))
    case = trial(b.dense(b.dense(b.op("RESHAPE", [centre, [1, 16]], (1, 16)), 256), 256), draw=photos)
    named = case.quantize(calibration=None, mode="dynamic")
    default = case.quantize(calibration=None)
    assert default.sqnr > named.sqnr + 10
    assert default.report["output"]["bytes"] < 1.02 * named.report["output"]["bytes"]
    assert [op["type"] for op in default.report["wide_operators"] if op["precision"] == "float32"] == [
        "DEPTHWISE_CONV_2D"
    ]


@pytest.mark.parametrize(("features", "stays_float"), [(8, True), (256, False)])
def test_a_small_layer_that_reads_features_in_unlike_units_stays_float(b, trial, features, stays_float):
    units = np.geomspace(1, 300, features).astype("f")
    first = b.dense(b.input((1, features)), 64, weights=b.random.normal(size=(64, features)) / units)
    case = trial(
        b.dense(b.dense(first, 256), 64), draw=lambda n: [b.random.normal(size=(n, features)).astype("f") * units]
    )
    named, default = case.quantize(calibration=None, mode="dynamic"), case.quantize(calibration=None)
    assert (default.sqnr > named.sqnr + 15) == stays_float
    assert default.report["output"]["bytes"] < 1.1 * named.report["output"]["bytes"]


def test_a_small_last_layer_stays_float(b, trial):
    case = trial(b.dense(b.dense(b.dense(b.input((1, 256)), 256), 128), 2, name="scores"), draw=rows)
    named, default = case.quantize(calibration=None, mode="dynamic"), case.quantize(calibration=None)
    assert [op["name"] for op in default.report["wide_operators"]] == ["scores"]
    assert default.sqnr > named.sqnr + 1


def test_weights_are_rounded_as_without_data_where_a_fit_is_dropped(monkeypatch):
    b = Builder()
    model = b.model(b.conv(b.input((1, 6, 6, 8)), 8))
    monkeypatch.setattr(Fitter, "_without_what_harms", lambda _, __, build_plain: build_plain())

    results = [qtool.quantize(model, data, mode="weight-only").model for data in (b.samples(), None)]

    dropped, plain = ([t.array() for t in each.tensors() if t.dtype == "int8"] for each in results)
    np.testing.assert_array_equal(dropped, plain)
