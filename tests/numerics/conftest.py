import numpy as np
import pytest

from tests.support.kernel_paths import every_path  # noqa: F401


@pytest.fixture
def golden(shared):
    def load(name):
        with np.load(shared / "reference" / "golden" / f"{name}.npz") as archive:
            return dict(archive)

    return load
