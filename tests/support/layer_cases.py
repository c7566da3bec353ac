"""Layers that old releases of LiteRT compute only in another spelling. One scale would not do for their channels."""

import numpy as np


def uneven(b, *shape):
    return b.weights(*shape) * np.geomspace(0.02, 2, shape[0]).reshape(-1, *[1] * (len(shape) - 1))


def dense(b):
    return b.dense(b.x((1, 4, 64)), 32, "RELU6", uneven(b, 32, 64), name="layer")


def dense_without_bias(b):
    return b.op("FULLY_CONNECTED", [b.x((3, 64)), uneven(b, 32, 64), None], (3, 32))


def dense_with_a_dead_channel(b):
    weights = uneven(b, 32, 64)
    weights[3] = 0
    return b.dense(b.x((1, 64)), 32, "RELU", weights, np.ones(32))


def pointwise(b):
    """One bright pixel would take the codes of all the others, if the image had one scale."""
    light = np.ones((1, 6, 6, 1))
    light[0, 0, 0] = 200
    return b.op("MUL", [b.conv(b.op("MUL", [b.x((1, 6, 6, 64)), light]), 32, 1, "RELU"), 1 / light])


def lookup(b):
    return b.op("GATHER", [uneven(b, 32, 64), b.x((1, 5), 0, 32, "int32")], (1, 5, 64))


def wide_product(b):
    return b.op("MUL", [b.x((1, 2, 3, 6, 4)), b.y((1, 2, 1, 6, 1))])


def sequence_of_filters(b):
    return b.conv(b.conv(b.x((1, 8, 8, 4)), 16), 16)


def mirrored(b):
    """Large enough to be spelled with slices."""
    padded = b.op("MIRROR_PAD", [b.x((1, 24, 24, 8)), [[0, 0], [4, 1], [0, 2], [0, 0]]], (1, 29, 26, 8), mode=0)
    return b.conv(padded, 8)


LAYERS = [
    *((case, "dynamic") for case in (dense, dense_without_bias, dense_with_a_dead_channel, pointwise, lookup)),
    ("BATCH_MATMUL", "dynamic"),
    *((case, mode) for case in (dense, dense_without_bias) for mode in ("int8", "int16")),
]
