"""Before 2.5, LiteRT overwrites a tensor through a reshape of it, unless the operator after that gets a copy."""

import itertools

import numpy as np
import pytest

from qtool.transforms.legalize.guard_shared_buffers import guard_shared_buffers, overwrites
from tests.support import devices, litert, old_runtimes
from tests.support.builder import Builder
from tests.support.quantizing import kinds, noise_for, trial

WRITERS = ["ADD", "SUB", "MUL", "DIV", "SOFTMAX", "MAXIMUM"]
CASES = list(itertools.product(["ADD", "RESHAPE", "FULLY_CONNECTED"], WRITERS, [True, False]))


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


@pytest.mark.parametrize(("source", "writer", "read_later"), CASES)
def test_exactly_what_litert_gets_wrong_is_found(source, writer, read_later):
    model = branching(source, writer, read_later)
    samples = [array[:, None] for array in noise_for(model, 2)]
    figure = litert.sqnr(*(devices.outputs(model, samples, kernels) for kernels in ("litert", "builtin")))
    is_lost = read_later and source != "FULLY_CONNECTED" and writer != "MAXIMUM"
    assert any(overwrites(model.graphs[0])) == is_lost
    assert (figure < 60) == (is_lost and litert.VERSION < (2, 5))


@pytest.mark.runtimes
def test_an_old_release_gets_just_those_wrong_and_none_with_a_copy():
    old_runtimes.require(wheel := "litert-1.4.0")
    models = [branching(*case) for case in CASES]
    samples = [array[:, None] for array in noise_for(models[0], 2)]
    expected = [devices.outputs(model, samples, "litert") for model in models]

    def are_wrong():
        found = old_runtimes.outcomes(wheel, [(model, samples) for model in models], "builtin")
        return [litert.sqnr(*pair) < 60 for pair in zip(expected, found, strict=True)]

    assert are_wrong() == [any(overwrites(model.graphs[0])) for model in models]
    for model in models:
        guard_shared_buffers(model.graphs[0])
    assert not any(are_wrong())


@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic"])
def test_the_quantized_model_is_right_on_every_kernel_set(tmp_path, mode):
    model = branching("ADD", "ADD")
    result = trial(tmp_path, model, noise_for(model), mode=mode, prefer="integer")
    assert kinds(result.model).count("SLICE") == 1
    assert result.sqnr > 30
