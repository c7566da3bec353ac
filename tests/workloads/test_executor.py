"""A model that is run a stretch at a time gives what it gives as a whole."""

import numpy as np
import pytest

from qtool.errors import FileError
from qtool.transforms import layers
from qtool.workloads.executor import Calls, Dataflow, LayerwiseExecutor
from tests.support.builder import Builder

SAMPLES = np.random.default_rng(0).normal(size=(5, 1, 8)).astype(np.float32)


@pytest.fixture
def residual():
    """An executor's arguments for x + second(first(x)), and the tensors along the way."""
    b = Builder()
    x = b.input((1, 8))
    second = b.dense(first := b.dense(x, 6), 8)
    total = b.op("ADD", [x, second])
    model = b.model(total)
    return (model, Dataflow([Calls(model.graphs[0])]), {x: list(SAMPLES)}), (x, first, second, total)


def dense(op, values):
    assert op.activation == "NONE"
    return values @ layers.weights_of(op).real().T + layers.bias_of(op).real()


@pytest.mark.parametrize("threads", [1, 3])
def test_it_keeps_only_what_is_still_needed(residual, threads):
    arguments, (x, first, second, total) = residual
    ops, executor = arguments[0].graphs[0].operators, LayerwiseExecutor(*arguments, [first, second, total], threads)

    np.testing.assert_allclose(executor.take(first), dense(ops[0], SAMPLES), atol=1e-5)
    assert set(executor.values) == {x, first}
    assert executor.pick({second: lambda sample, values: (sample, values.shape)}) == [[(n, (1, 8)) for n in range(5)]]
    assert set(executor.values) == {x, second}
    np.testing.assert_allclose(executor.take(total), SAMPLES + dense(ops[1], dense(ops[0], SAMPLES)), atol=1e-5)
    assert not executor.values


def test_a_layer_may_be_edited_once_its_input_is_known(residual):
    arguments, (_, first, _, total) = residual
    executor = LayerwiseExecutor(*arguments, [first, total], 1)
    executor.take(first)
    layers.scale_outputs(arguments[0].graphs[0].operators[1], np.zeros(8, np.float32))
    np.testing.assert_array_equal(executor.take(total), SAMPLES)


def test_the_caller_may_stand_in_for_a_layer_but_must_do_so_in_time(residual):
    arguments, (_, _, second, total) = residual
    early, timely = (LayerwiseExecutor(*arguments, [total], 1, given=[second]) for _ in range(2))
    timely.values[second] = SAMPLES
    np.testing.assert_array_equal(timely.take(total), 2 * SAMPLES)
    with pytest.raises(FileError, match="a layer at a time"):
        early.take(total)


def test_steps_hand_on_their_cache_and_each_sample_starts_afresh():
    b = Builder()
    x, cache, factor = (b.input((1, 2)) for _ in range(3))
    written = b.op("ADD", [cache, x])
    scaled = b.op("MUL", [written, factor])
    model = b.model(written, scaled)
    steps = [{factor: np.full((1, 2), step, np.float32)} for step in range(4)]
    flow, tokens = Dataflow([Calls(model.graphs[0], steps, {cache: written})]), SAMPLES.reshape(5, 4, 1, 2)

    found = LayerwiseExecutor(model, flow, {x: tokens}, [scaled], 2).take(scaled)

    np.testing.assert_allclose(found, tokens.cumsum(axis=1) * np.arange(4).reshape(4, 1, 1), atol=1e-5)
