import numpy as np
import pytest

from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.quantizing import kinds, trial


def pooled(activation="RELU", value=-np.inf, padding=1):
    b = Builder()
    y, side = b.conv(b.input((1, 8, 8, 4)), 8, activation=activation), 8 + 2 * padding
    inputs = [y, [[0, 0], [padding] * 2, [padding] * 2, [0, 0]], *([] if value is None else [value])]
    padded = b.op("PADV2", inputs, (1, side, side, 8))
    window = {"filter_width": 3, "filter_height": 3, "stride_w": 1, "stride_h": 1, "padding": "VALID"}
    return b.model(b.op("MAX_POOL_2D", [padded], (1, side - 2, side - 2, 8), **window)), b.samples()


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_after_a_relu_xnnpack_takes_the_padding(tmp_path, mode):
    result = trial(tmp_path, *pooled(), mode=mode)
    assert undelegated(result.model) == []
    assert result.sqnr > 35


@pytest.mark.parametrize(
    "change", [{"activation": "NONE"}, {"value": 0.5}, {"value": None}, {"value": -2.0, "padding": 3}]
)
def test_a_padding_that_could_show_keeps_its_value(tmp_path, change):
    result = trial(tmp_path, *pooled(**change), mode="dynamic")
    assert "PADV2" in kinds(result.model)
    assert result.sqnr > 35
