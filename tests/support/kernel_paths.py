"""Forces each kernel path in turn."""

import numpy as np
import pytest

from qtool import kernels


@pytest.fixture(params=kernels.available())
def every_path(request, monkeypatch):
    monkeypatch.setenv("QTOOL_KERNELS", request.param)


def assert_same(actual, expected):
    """Bit for bit, except that any two NaNs are equal."""
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    np.testing.assert_array_equal(actual, expected)
    if actual.dtype.kind == "f":
        np.testing.assert_array_equal(np.signbit(actual) & ~np.isnan(actual), np.signbit(expected) & ~np.isnan(actual))
