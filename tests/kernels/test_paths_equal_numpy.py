"""Every C path equals the NumPy specification. QTOOL_FUZZ_ROUNDS and QTOOL_FUZZ_SEED make the run longer or other."""

import os

import numpy as np
import pytest

from qtool import kernels
from qtool import numerics as qn
from qtool.kernels import launch
from tests.kernels.battery import CASES, SIGNATURES, calls
from tests.support.kernel_paths import assert_same

ROUNDS, SEED = int(os.environ.get("QTOOL_FUZZ_ROUNDS", 12)), int(os.environ.get("QTOOL_FUZZ_SEED", 0))

pytestmark = pytest.mark.skipif(kernels.extension() is None, reason="the C kernels are not built")


def compare_paths(label, call, monkeypatch):
    monkeypatch.setenv("QTOOL_KERNELS", "numpy")
    expected = call()
    for path in kernels.available()[:-1]:
        monkeypatch.setenv("QTOOL_KERNELS", path)
        actual = call()
        pairs = zip(actual, expected, strict=True) if isinstance(expected, tuple) else [(actual, expected)]
        try:
            for pair in pairs:
                assert_same(*pair)
        except AssertionError as error:
            error.add_note(f"on the path {path}, at {label}")
            raise


@pytest.mark.parametrize("case", CASES)
def test_each_path_equals_numpy(case, monkeypatch):
    for label, call in calls(case, ROUNDS, SEED):
        compare_paths(label, call, monkeypatch)


@pytest.mark.parametrize("case", CASES)
def test_threads_change_nothing(case, monkeypatch):
    monkeypatch.setattr(launch, "ELEMENTS_PER_THREAD", 7)
    with kernels.limit_threads(3):
        for label, call in calls(case, ROUNDS // 6, SEED + 1):
            compare_paths(label, call, monkeypatch)


@pytest.mark.parametrize("rounding", ["wide", "float64"])
@pytest.mark.parametrize(("source", "dtype"), [("int64", "int16"), ("int64", "int8"), ("int32", "int16")])
def test_long_outputs_that_start_anywhere(rounding, source, dtype, monkeypatch):
    """These go past the cache, in stores that must be aligned."""
    random = np.random.default_rng(SEED)
    acc = random.integers(-(2**20), 2**20, (75_001, 7), source)
    scale, bias = random.uniform(1e-5, 1e-4, 7), random.integers(-9999, 9999, 7)

    def call():
        padded = np.full(acc.size + 2 * start, 77, dtype)
        qn.requantize(acc, scale, 3, dtype, rounding, bias, out=padded[start:-start].reshape(acc.shape))
        return padded

    for start in (1, 6):
        compare_paths(f"start {start}", call, monkeypatch)


def test_the_battery_reaches_every_kernel(monkeypatch):
    reached, run_each = set(), launch.run_each

    def recording(kernel, *arguments):
        reached.add(kernel)
        run_each(kernel, *arguments)

    monkeypatch.setenv("QTOOL_KERNELS", "scalar")
    monkeypatch.setattr(launch, "run_each", recording)
    for case in CASES:
        for _, call in calls(case, 6):
            call()
    assert reached == set(SIGNATURES)


@pytest.mark.parametrize("kernel", SIGNATURES)
def test_any_arrays_are_either_refused_or_safe(kernel):
    """The arrays lie between guard bytes. Under the address sanitizer, stray reads show too."""
    random, accepted = np.random.default_rng(SEED), 0
    for attempt in range(ROUNDS * 8):
        count = int(random.integers(1, 9) * random.integers(1, 12))
        arrays = [some_array(random, word, count, damage=attempt % 2) for word in SIGNATURES[kernel].split()]
        guarded = [np.pad(array, 16, constant_values=77) for array in arrays]
        for path in kernels.available()[:-1]:
            inner, first = int(random.integers(1, 20)), int(random.integers(50))
            try:
                kernels.extension().run(path, kernel, [tuple(arrays), tuple(g[16:-16] for g in guarded)], inner, first)
            except ValueError:
                continue
            accepted += 1
        assert all((array[:16] == 77).all() and (array[-16:] == 77).all() for array in guarded)
    assert accepted


def some_array(random, word, count, damage):
    role, size = word[0], int(random.choice(list(word[1:])))
    length = {"p": launch.LARGEST_BLOCK + 1 + count % 5, "r": 1 + count % 4, "s": 1, "t": 256**size}.get(role, count)
    if damage and random.random() < 0.2:
        length, size = max(length + int(random.integers(-9, 9)), 0), int(random.choice([size, 1, 2, 4, 8]))
    if role == "x":
        return random.integers(256, size=length * size, dtype=np.uint8).view(f"u{size}")
    return np.ones(length, f"u{size}")
