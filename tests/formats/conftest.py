import pytest

import qtool
from tests.support import format_models


@pytest.fixture
def saved(tmp_path):
    """Saves a model, by default a convolutional one, and returns its path."""

    def save(model=None, name="model.tflite"):
        qtool.save(model or format_models.convolutional(), tmp_path / name)
        return tmp_path / name

    return save
