import pytest

from tests.accuracy.trials import Trial
from tests.support.builder import Builder


@pytest.fixture
def b():
    return Builder(seed=1)


@pytest.fixture
def trial(b, tmp_path):
    """Finishes the model in `b`. `draw(count)` makes the samples, and is called once more for the fresh ones."""

    def prepare(*outputs, draw=b.samples, calibration=None, fresh=None, callees=(), **options):
        model = b.model(*outputs, callees=callees)
        return Trial(tmp_path, model, calibration or draw(160), fresh or draw(200), **options)

    return prepare
