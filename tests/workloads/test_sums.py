"""The arithmetic under GPTQ, against float64."""

import numpy as np
import pytest

from qtool.model import Quantization
from qtool.numerics.products import MAX_LEADING, MAX_OTHER, MAX_ROWS, column_products
from qtool.workloads.hessians.rows import RowChoice
from qtool.workloads.hessians.sums import Patches, sums_of
from tests.support.kernel_paths import every_path  # noqa: F401


@pytest.mark.usefixtures("every_path")
def test_products_are_exact_up_to_their_limits():
    matrices = np.random.default_rng(0).integers(-MAX_LEADING, MAX_LEADING, (2, MAX_ROWS, 45), np.int16)
    matrices[..., 0], matrices[..., -1] = -MAX_LEADING, MAX_OTHER
    np.testing.assert_array_equal(column_products(matrices, 37), matrices[..., :37].astype(np.int64).mT @ matrices)


@pytest.mark.parametrize(("dtype", "zero_point"), [("int8", -128), ("uint8", 255), ("int16", 0)])
@pytest.mark.parametrize(("groups", "rows"), [(1, 300), (3, MAX_ROWS + 500)])
@pytest.mark.parametrize("window", [(3, 2), (6, 1)], ids=["grouped", "depthwise"])
def test_sums_of_codes_are_those_of_their_values(dtype, zero_point, groups, rows, window):
    random = np.random.default_rng(0)
    codes = random.integers(np.iinfo(dtype).min, np.iinfo(dtype).max, (groups, rows, *window), dtype, endpoint=True)
    x = 0.02 * (codes.reshape(groups, rows, 6).astype(np.float64) - zero_point)
    y = x @ random.normal(size=(groups, 6, 4)) * [1, 1e-6, 1e6, 0]
    params = Quantization(np.float32([0.02]), np.int64([zero_point]))
    pixels, table = (
        codes.transpose(1, 2, 0, 3).reshape(rows * window[0], -1),
        np.arange(rows * window[0], dtype=np.int32),
    )
    patches = Patches([np.ascontiguousarray(pixels)], [table.reshape(rows, -1)], groups, params)
    x -= patches.real(origin := patches.origin())[:, None]

    sums = sums_of(patches, origin, np.float32(y.swapaxes(0, 1).reshape(rows, -1)), full=True)

    assert sums.rows == rows
    for found, left, right in ((sums.xx, x, x), (sums.xy, x, y)):
        sizes = np.linalg.norm(left, axis=1)[:, :, None] * np.linalg.norm(right, axis=1)[:, None]
        assert (np.abs(found - left.mT @ right) <= 1e-4 * sizes).all()
    np.testing.assert_allclose(sums.x, x.sum(axis=1), atol=1e-5 * np.abs(x).sum(axis=1).max())
    np.testing.assert_allclose(sums.y, y.sum(axis=1), rtol=1e-3)


def test_rows_are_spread_over_each_sample_and_avoid_what_is_ruled_out():
    live = np.arange(100) % 2 == 1
    assert (RowChoice(20, 2, None).positions(1, 100) // 10).tolist() == list(range(10))
    assert RowChoice(20, 2, None).positions(0, 7).tolist() == list(range(7))
    assert live[RowChoice(20, 2, [live, live]).positions(0, 100)].all()


def test_rows_are_drawn_as_often_as_their_weights_ask():
    choice = RowChoice(8, 2, [np.float32([0, 3, 0, 1]), np.float32([0, 0, 4, 0])])
    assert [choice.positions(sample, 4).tolist() for sample in (0, 1)] == [[1, 1, 1, 3], [2, 2, 2, 2]]
