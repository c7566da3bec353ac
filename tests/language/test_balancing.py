"""Factors for the channels that a decoder's layers read, and the first token's place in the fit."""

from collections import Counter
from contextlib import ExitStack

import numpy as np
import pytest

import qtool
from qtool.solvers.balance import column_factors
from qtool.solvers.solve import Scheme, solve
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms.channels.dense import dense_groups, fold_factors
from qtool.workloads.hessians.tokens import token_hessian
from qtool.workloads.language.decoding import Conversation, Engine
from qtool.workloads.language.language_model import LanguageModel
from tests.language.decoders import BLOCKS, HIDDEN, WIDTH, Layout, decoder
from tests.support.builder import Builder

INT4 = WeightScheme("int4", False, True, 32)


def logits_of(model):
    with ExitStack() as stack:
        return np.array(list(Conversation(Engine(LanguageModel.of_model(model), stack)).score(np.arange(3, 17))))


def scaled_at_random(model):
    """Returns the number of channels that could be."""
    channels = dense_groups(model, set())
    fold_factors(model, channels, np.float32([1, *np.random.default_rng(0).uniform(0.2, 5, channels.total - 1)]))
    return channels.total - 1


def kinds(model):
    return Counter(op.kind for op in model.operators())


@pytest.mark.parametrize("layout", [Layout(), Layout(tied=False, cap=5.0), Layout(prefills=(4, 8), recurrent=True)])
def test_any_factors_leave_the_logits_and_the_sharing_of_weights(layout):
    original, model = decoder(layout), decoder(layout)
    assert scaled_at_random(model) == BLOCKS * (2 * WIDTH + HIDDEN) + WIDTH
    np.testing.assert_allclose(logits_of(model), logits_of(original), atol=1e-3)
    assert kinds(model) - kinds(original) == ({"MUL": len(model.signatures)} if layout.tied else {})
    before, after = ({t.data for t in each.tensors() if t.data and t.size > 1000} for each in (original, model))
    assert len(before) == len(after) > len(before & after)


def test_a_norm_whose_gain_is_no_plain_factor_keeps_it():
    model = decoder(Layout())
    for graph in model.graphs[2:]:
        graph.operators[-1].kind = "ADD"
    assert scaled_at_random(model) == BLOCKS * HIDDEN


def test_a_bias_follows_its_channel():
    builder = Builder()
    model = builder.model(builder.dense(builder.dense(builder.input((2, 8)), 6), 4))
    original, sample = model.copy(), np.float32(np.random.default_rng(0).normal(size=(1, 2, 8)))
    assert scaled_at_random(model) == 6
    assert qtool.compare(original, model, sample)["sqnr_db"] > 100


@pytest.mark.parametrize("outlier", ["input", "weights"])
def test_an_outlier_column_no_longer_coarsens_the_others(outlier):
    random = np.random.default_rng(0)
    weights, inputs = random.normal(size=(2, 256, 64))
    (inputs if outlier == "input" else weights)[:, 5] *= 100

    def rounded(rows, steps):
        sizes = abs(rows).max(axis=1, keepdims=True) / steps
        return np.rint(rows / sizes) * sizes

    def error(factors):
        stored = rounded((weights * factors).reshape(-1, 32), 7).reshape(weights.shape)
        return np.square(rounded(inputs / factors, 127) @ stored.T - inputs @ weights.T).sum()

    assert error(column_factors(weights, inputs, np.ones(256), INT4, rounds_inputs=True)) < 0.3 * error(1)


def test_silent_columns_and_empty_rows_get_finite_factors():
    weights, inputs = np.random.default_rng(0).normal(size=(2, 16, 64))
    weights[3], weights[:, 7], inputs[2], inputs[:, :40] = 0, 0, 0, 0
    for each in (inputs, 0 * inputs, 1e30 * inputs):
        assert np.isfinite(np.log(column_factors(weights, each, np.ones(16), INT4, rounds_inputs=True))).all()


def test_the_first_token_errs_far_less_than_the_others():
    random = np.random.default_rng(0)
    weights, inputs = np.float32(random.normal(size=(1, 64, 128))), np.float32(random.normal(size=(8, 256, 128)))
    inputs[:, 0] = inputs[0, 0]
    codes, scales, _ = solve(weights, token_hessian(inputs, 1), Scheme(INT4))
    errors = np.square(inputs @ ((codes.reshape(-1, 32) * scales[:, None]).reshape(64, 128) - weights[0]).T)
    assert errors[:, 0].mean() < 0.1 * errors[:, 1:].mean()
