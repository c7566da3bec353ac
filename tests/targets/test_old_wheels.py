"""Holds the table of releases against the releases themselves."""

import functools
from typing import NamedTuple

import numpy as np
import pytest

import qtool
from qtool.formats.requirements import declare_requirements
from qtool.model import Model
from qtool.operators import RECORDS
from qtool.targets.litert_kernels import KERNELS
from qtool.targets.litert_releases import ADDITIONS, RELEASES, release_named
from qtool.targets.litert_versions import DEFAULT_RELEASE
from tests.support import old_runtimes
from tests.support.devices import outputs
from tests.support.layer_cases import LAYERS, dense, mirrored, pointwise, sequence_of_filters, wide_product
from tests.support.litert import sqnr
from tests.support.operator_cases import build
from tests.support.slow_cases import VECTORS, large_filter, padded_convolution, padded_pool, shuffled_halves

pytestmark = pytest.mark.runtimes

MODES = ("int8", "int16", "uint8", "dynamic")
CASES = [
    *LAYERS,
    *((kind, mode) for kind, precisions in KERNELS.items() for mode in MODES if mode in precisions),
    *((mirrored, mode) for mode in MODES),
    (wide_product, "int8"),
    *(
        (case, mode)
        for case in (shuffled_halves, padded_pool(), padded_convolution(), large_filter(), *VECTORS)
        for mode in ("int8", "dynamic", "float16")
    ),
    (sequence_of_filters, "float16"),
]
INT4 = [
    (kind, mode, block_size)
    for kind, record in RECORDS.items()
    for mode, block_size in (("int8", 0), ("int16", 0), ("weight-only", 0), ("dynamic", 0), ("dynamic", 32))
    if record.weights
]


class Result(NamedTuple):
    report: dict
    oldest: int
    model: Model
    arrays: list
    expected: list  # on the installed LiteRT


@pytest.fixture(params=old_runtimes.installed("tflite-2.9.1", "tflite-2.14.0", "litert-1.4.0"))
def wheel(request):
    old_runtimes.require(request.param)
    return request.param


def release_of(wheel):
    return release_named(wheel.rpartition(".")[0])


@functools.cache
def result(case, mode, **options):
    model, arrays = build(case)
    data = arrays if mode.startswith(("int", "uint")) else None
    model, report, _ = qtool.quantize(model, data, mode=mode, effort="fast", threads=1, **options)
    arrays = [array[:2] for array in arrays]
    return Result(report, release_named(report["oldest_runtime"]), model, arrays, outputs(model, arrays, "litert"))


def verdicts(wheel, results, kernels="xnnpack"):
    """Of each result: "right", "wrong", "refused", or an error's message."""

    def verdict(outcome, expected):
        if isinstance(outcome, str):
            return outcome
        with np.errstate(all="ignore"):
            return "right" if sqnr(expected, outcome) > 30 else "wrong"

    found = old_runtimes.outcomes(wheel, [(each.model, each.arrays) for each in results.values()], kernels)
    return {key: verdict(outcome, results[key].expected) for key, outcome in zip(results, found, strict=True)}


def assert_as_reported(wheel, results, kernels="xnnpack"):
    release = release_of(wheel)
    results = {key: each for key, each in results.items() if RELEASES[release] not in each.report["faulty_runtimes"]}
    promised = {key: "refused" if release < each.oldest else "right" for key, each in results.items()}
    assert verdicts(wheel, results, kernels) == promised


@pytest.mark.parametrize("kernels", ["xnnpack", "builtin"])
def test_a_default_result_is_right_from_the_last_tflite_runtime_on_and_never_wrong_before(wheel, kernels):
    # Without XNNPACK, old releases crash on that product in float too.
    results = {case: result(*case) for case in CASES if kernels == "xnnpack" or case[0] is not wide_product}
    assert max(each.oldest for each in results.values()) <= DEFAULT_RELEASE
    assert_as_reported(wheel, results, kernels)


def test_what_the_default_avoids_is_right_or_refused(wheel):
    def is_avoided(each):
        return each.report["wide_operators"] or any(t.name.endswith("/unfinished") for t in each.model.tensors())

    # Old releases only round the input of that convolution more coarsely.
    cases = [case for case in CASES if case[0] is not pointwise and is_avoided(result(*case))]
    cases.append(("BATCH_MATMUL", "int16"))
    assert_as_reported(wheel, {case: result(*case, oldest_runtime=RELEASES[-1]) for case in cases})


def test_int4_weights_are_right_or_refused(wheel):
    cases = [*INT4, (dense, "dynamic", 16), (dense, "dynamic", 32)]
    assert_as_reported(wheel, {case: result(*case[:2], weights="int4", block_size=case[2] or None) for case in cases})


def test_layers_are_right_on_the_release_that_is_asked_for(wheel):
    results = {case: result(*case, oldest_runtime=RELEASES[release_of(wheel)]) for case in LAYERS}
    assert verdicts(wheel, results) == dict.fromkeys(LAYERS, "right")


def test_it_loads_just_the_versions_that_the_table_says(wheel):
    model, arrays = build("RELU")
    codes = {(kind, version): release for kind, added in ADDITIONS.items() for version, release in added.items()}
    jobs = []
    for code in codes:
        declare_requirements(listing := model.copy(), None, code)
        jobs.append((listing, [arrays[0][:1]]))

    loaded = {code for code, found in zip(codes, old_runtimes.outcomes(wheel, jobs), strict=True) if found != "refused"}

    assert loaded == {code for code, release in codes.items() if release <= release_of(wheel)}


def one_slope(b):
    return b.op("PRELU", [b.conv(b.x(), 16), [0.25]])


def grid_of_matrices(b):
    return b.op("BATCH_MATMUL", [b.x((2, 6, 8, 8)), b.weights(2, 6, 8, 9)], (2, 6, 8, 9))


def test_the_default_oldest_release_computes_one_slope_and_a_grid_of_matrices():
    old_runtimes.require(wheel := "tflite-2.14.0")
    results = {case: result(case, "dynamic") for case in (one_slope, grid_of_matrices)}
    assert set(verdicts(wheel, results).values()) == {"right"}


@pytest.mark.parametrize("kind", ["MEAN", "SUM"])
def test_a_sum_of_very_many_neighbours_is_right(wheel, kind):
    def long_rows(b):
        x = b.x((1, 2, 128, 128))
        return b.op(kind, [b.op("MUL", [x, x]), [2, 3]], (1, 2))

    found = result(long_rows, "int8", prefer="integer")
    assert (found.report["faulty_runtimes"], found.report["wide_operators"]) == ([], [])
    assert verdicts(wheel, {kind: found}) == {kind: "right"}
