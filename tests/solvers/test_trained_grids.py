"""Weights that already lie on a grid keep it."""

import numpy as np
import pytest

import qtool
from qtool.model import constant
from qtool.plan.weights import quantized_constant, trained_grid, weight_params
from qtool.targets.weight_schemes import WeightScheme
from tests.support.builder import Builder

INT8, INT4, BLOCKS = (
    WeightScheme("int8", True, True),
    WeightScheme("int4", True, True),
    WeightScheme("int4", True, True, 32),
)
SHAPE = 48, 128


def on_grid(shape, codes, group, seed=0):
    """Bell-shaped codes, so that many groups reach neither end."""
    random = np.random.default_rng(seed)
    whole = np.rint(random.normal(0, codes[1] / 2.5, shape)).clip(*codes).reshape(-1, group)
    return (whole * random.uniform(0.5, 2, (len(whole), 1)) / codes[1] / 4).reshape(shape).astype(np.float32)


def as_bfloat16(values):
    return ((values.view(np.uint32) + np.uint32(0x8000)) & np.uint32(0xFFFF0000)).view(np.float32)


@pytest.mark.parametrize(
    ("values", "form", "tolerance"),
    [
        (on_grid(SHAPE, (-127, 127), 128), INT8, 1e-6),
        (on_grid(SHAPE, (-127, 127), 48 * 128), INT8, 1e-6),
        (on_grid(SHAPE, (-127, 127), 48 * 128), INT8._replace(per_channel=False), 1e-6),
        (on_grid(SHAPE, (-127, 127), 128).astype(np.float16), INT8, 1e-3),
        (on_grid(SHAPE, (-7, 7), 128), INT8, 1e-6),
        (on_grid(SHAPE, (-8, 7), 128), INT4, 1e-6),
        (on_grid(SHAPE, (-1, 1), 128) * (np.arange(48) % 2)[:, None], INT4, 1e-6),
        (on_grid(SHAPE, (-7, 7), 32), BLOCKS, 2**-8),
        (on_grid(SHAPE, (-8, 7), 128), BLOCKS, 2**-8),
        (as_bfloat16(on_grid(SHAPE, (-8, 7), 32)), BLOCKS, 2**-6),
        (on_grid((4100, 128), (-8, 7), 32), BLOCKS, 2**-8),
    ],
)
def test_the_weights_come_back(values, form, tolerance):
    tensor = constant("w", values)
    stored = quantized_constant(tensor, form.dtype, weight_params(tensor, form, 0, search=True))
    np.testing.assert_allclose(stored.real(), values, rtol=tolerance)


@pytest.mark.parametrize("form", [INT8, INT4, BLOCKS])
def test_other_weights_have_no_grid(form):
    noise, nearly = np.random.default_rng(0).normal(size=SHAPE).astype(np.float32), on_grid(SHAPE, (-7, 7), 128)
    nearly[-1, -1] += 0.0003
    for values in (noise, as_bfloat16(noise), noise.astype(np.float16), nearly):
        assert trained_grid(constant("w", values), form, 0) is None


@pytest.mark.parametrize(
    ("options", "codes"),
    [
        ({"mode": "dynamic", "oldest_runtime": "litert-2.4"}, (-127, 127)),
        ({"mode": "int8", "weights": "int4"}, (-7, 7)),
        ({"mode": "dynamic", "weights": "int4", "effort": "best"}, (-7, 7)),
    ],
)
def test_no_technique_moves_them(options, codes):
    """But for int8 weights beside integer activations, which gain more by equalization."""
    builder = Builder()
    first = on_grid((64, 32), codes, 32) * np.geomspace(1, 0.02, 64, dtype=np.float32)[:, None]
    matrices = first, on_grid((16, 64), codes, 64, seed=1)
    hidden = builder.dense(builder.input((1, 32)), 64, "RELU", matrices[0], np.zeros(64))
    model = builder.model(builder.dense(hidden, 16, weights=matrices[1]))

    result = qtool.quantize(model, builder.samples(96)[0], **options).model

    stored = [op.operand(1).real() for op in result.operators() if op.kind == "FULLY_CONNECTED"]
    for found, matrix in zip(stored, matrices, strict=True):
        np.testing.assert_allclose(found, matrix, rtol=1e-5)
