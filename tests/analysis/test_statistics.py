import tracemalloc

import numpy as np
import pytest

from qtool.analysis import statistics
from qtool.model import ArrayBuffer, LazyBuffer, Quantization, Tensor


def test_pieces_give_the_figures_of_the_whole():
    values = np.random.default_rng(0).normal(1e6, 1, 10_000)
    summary = statistics.summarize(lambda: iter(np.array_split(values, 7)))
    counts, edges = np.histogram(values, statistics.BINS)
    assert (summary["mean"], summary["std"]) == pytest.approx((values.mean(), values.std()), rel=1e-9)
    assert summary["histogram"] == {"edges": pytest.approx(edges, rel=1e-12), "counts": counts.tolist()}


def test_channels_on_an_inner_axis_across_pieces():
    random = np.random.default_rng(0)
    parameters = Quantization(random.uniform(1, 2, 7).astype(np.float32), np.arange(7), axis=1)
    tensor = Tensor("w", (3, 7, 9001), "int8", ArrayBuffer(random.integers(-99, 99, 189021, np.int8)), parameters)
    np.testing.assert_allclose(np.concatenate(list(statistics.real_pieces(tensor))), tensor.real().ravel(), rtol=1e-6)


@pytest.mark.parametrize(
    ("dtype", "codes", "expected"),
    [
        ("float8_e4m3fn", [0x38, 0xFE, 0x01, 0x7F], [1, -448, 2**-9, np.nan]),
        ("float8_e5m2", [0x3C, 0xFB, 0x01, 0x7C], [1, -57344, 2**-16, np.inf]),
    ],
)
def test_float8(dtype, codes, expected):
    (values,) = statistics.stored_pieces(Tensor("w", (4,), dtype, ArrayBuffer(np.uint8(codes))))
    np.testing.assert_array_equal(values, expected)


def test_a_tensor_of_one_long_row_takes_flat_memory():
    part = np.linspace(-1, 1, 1 << 16, dtype=np.float32)
    tensor = Tensor("w", (1, 1 << 24), data=LazyBuffer(1 << 26, lambda: iter([part] * 256)))
    tracemalloc.start()
    summary = statistics.summarize(lambda: statistics.real_pieces(tensor))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (summary["count"], summary["max"]) == (tensor.size, 1)
    assert peak < tensor.data.nbytes / 4
