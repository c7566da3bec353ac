import numpy as np
import pytest

from qtool.evaluation.output_error import PartError
from qtool.evaluation.parts import Part


@pytest.mark.parametrize("scale", [1e-25, 1, 1e25])
@pytest.mark.parametrize("last", [0, -np.inf, np.nan])
def test_a_large_float32_output_gets_the_figures_of_float64(scale, last):
    expected, noise = np.float32(scale * np.random.default_rng(0).normal(size=(2, 50_001)))
    expected[-1] = last
    actual = expected + noise / 100
    narrow, wide = PartError(Part("y", 0)), PartError(Part("y", 0))

    narrow.add(expected, actual)
    wide.add(np.float64(expected), np.float64(actual))

    assert narrow.sqnr == pytest.approx(40, abs=0.1)
    for figure in ("sqnr_db", "cosine", "max_error"):
        assert narrow.report()[figure] == pytest.approx(wide.report()[figure], rel=1e-6, abs=0)
    assert narrow.has_nan == wide.has_nan
