import numpy as np
import pytest

from qtool.transforms.canonicalize.fuse import fuse
from tests.support.builder import Builder
from tests.support.quantizing import kinds
from tests.support.transforming import transformed


def normalized(b, x, *shape):
    scaled = b.op("MUL", [x, b.random.normal(size=shape)])
    return b.op("RELU", [b.op("SUB", [b.random.normal(size=shape), b.op("DIV", [b.op("NEG", [scaled]), 3.0])])])


@pytest.mark.parametrize("layer", [lambda b, x: b.conv(x, 4), Builder.depthwise, lambda b, x: b.dense(x, 4)])
def test_normalization_and_activation_fold_into_the_layer(layer):
    b = Builder()
    result, _ = transformed(b.model(normalized(b, layer(b, b.input((1, 4, 4, 4))), 4)), fuse, whole=True)
    (op,) = result.operators()
    assert op.activation == "RELU"


@pytest.mark.parametrize(
    ("kind", "argument", "shape", "per_channel", "folds"),
    [
        ("TRANSPOSE", [0, 3, 1, 2], (1, 4, 4, 4), (4, 1, 1), True),
        ("TRANSPOSE", [0, 3, 1, 2], (1, 4, 4, 4), (4,), False),
        ("RESHAPE", [1, 16, 4], (1, 16, 4), (4,), True),
        ("RESHAPE", [1, 16, 4, 1], (1, 16, 4, 1), (4, 1), True),
        ("RESHAPE", [1, 4, 16], (1, 4, 16), (4, 1), False),
        ("RESHAPE", [1, 4, 4, 2, 2], (1, 4, 4, 2, 2), (4, 1, 1), False),
    ],
)
def test_it_folds_through_moves_that_keep_the_channels(kind, argument, shape, per_channel, folds):
    b = Builder()
    moved = b.op(kind, [b.conv(b.input((1, 4, 4, 2)), 4), argument], shape)
    result, _ = transformed(b.model(normalized(b, moved, *per_channel)), fuse, whole=True)
    assert (kinds(result) == ["CONV_2D", kind]) == folds


def test_a_tensor_that_is_needed_stays():
    b = Builder()
    x = b.input((1, 4))
    output, shared, kept = (b.dense(x, 4) for _ in range(3))
    model = b.model(output, b.op("TANH", [shared]), *(b.op("RELU", [tensor]) for tensor in (output, shared, kept)))
    result, _ = transformed(
        model, lambda each, stats: fuse(each, stats, {each.graphs[0].operators[2].outputs[0]}), whole=True
    )
    assert kinds(result) == kinds(model)


def test_shared_weights_are_not_changed_for_their_other_reader():
    b = Builder()
    x, weights = b.input((1, 4)), b.constant(b.weights(4, 4))
    model = b.model(b.op("MUL", [b.dense(x, 4, weights=weights), np.arange(4.0)]), b.dense(x, 4, weights=weights))
    assert kinds(transformed(model, fuse, whole=True)[0]) == ["FULLY_CONNECTED", "MUL", "FULLY_CONNECTED"]
