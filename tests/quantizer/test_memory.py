import gc
import tracemalloc

import numpy as np
import pytest

import qtool
from qtool.runtime.litert import Session
from tests.support.builder import Builder


@pytest.fixture
def garbage():
    """A function that lists what only the garbage collector could free."""

    def collect():
        gc.set_debug(gc.DEBUG_SAVEALL)
        gc.collect()
        return [*gc.garbage, *gc.get_referents(*gc.garbage)]

    gc.collect()
    gc.disable()
    yield collect
    gc.set_debug(0)
    gc.garbage.clear()
    gc.enable()


@pytest.mark.parametrize("effort", ["fast", "best"])
def test_sessions_and_activations_are_freed_without_the_collector(garbage, effort):
    """The command line hardly ever runs it."""
    b = Builder()
    model, data = b.model(b.conv(b.conv(b.input((1, 16, 16, 3)), 8, activation="RELU"), 8)), b.samples(24)

    qtool.compare(model, qtool.quantize(model, data, threads=2, effort=effort).model, data, threads=2)
    with pytest.raises(qtool.GateError):
        qtool.quantize(model, data, threads=2, effort=effort, min_sqnr=90)

    held = [each for each in garbage() if isinstance(each, Session | np.ndarray)]
    assert not [each for each in held if isinstance(each, Session) or each.size >= 16 * 16 * 8]


def test_the_search_for_scales_does_not_multiply_the_weights_of_many_classes():
    b = Builder()
    model, data = b.model(b.dense(b.input((1, 16)), 30_000)), b.samples(24)

    tracemalloc.start()
    try:
        qtool.quantize(model, data, effort="best", prefer="integer", threads=1)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 200 << 20
