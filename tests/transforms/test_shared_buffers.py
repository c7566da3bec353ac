"""LiteRT's planner overwrites a tensor through a reshape of it, unless the operator after that gets a copy."""

import numpy as np
import pytest

from qtool.transforms.legalize.guard_shared_buffers import overwrites
from tests.support import devices, litert
from tests.support.builder import Builder
from tests.support.quantizing import kinds, noise_for, trial


def branching(source, writer, read_later=True):
    b = Builder()
    x = b.input((1, 2, 8))
    shared = b.dense(x, 8)
    if source == "ADD":
        shared = b.op("ADD", [shared, x])
    elif source == "RESHAPE":
        shared = b.op("RESHAPE", [shared, [1, 16]], (1, 16))
    early = None if read_later else b.dense(shared, 4)
    view = b.op("RESHAPE", [shared, [1, 4, 4]], (1, 4, 4))
    written = b.op("SOFTMAX", [view], beta=1.0) if writer == "SOFTMAX" else b.op(writer, [view, np.full(4, 3.0)])
    return b.model(b.dense(written, 4), early or b.dense(shared, 4))


@pytest.mark.parametrize("source", ["ADD", "RESHAPE", "FULLY_CONNECTED"])
@pytest.mark.parametrize("writer", ["ADD", "SUB", "MUL", "DIV", "SOFTMAX", "MAXIMUM"])
@pytest.mark.parametrize("read_later", [True, False])
def test_exactly_what_litert_gets_wrong_is_found(source, writer, read_later):
    model = branching(source, writer, read_later)
    samples = [array[:, None] for array in noise_for(model, 2)]
    figure = litert.sqnr(*(devices.outputs(model, samples, kernels) for kernels in ("litert", "builtin")))
    assert any(overwrites(model.graphs[0])) == (figure < 60)


@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic"])
def test_the_quantized_model_is_right_on_every_kernel_set(tmp_path, mode):
    model = branching("ADD", "ADD")
    result = trial(tmp_path, model, noise_for(model), mode=mode, prefer="integer")
    assert kinds(result.model).count("SLICE") == 1
    assert result.sqnr > 30
