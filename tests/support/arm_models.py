"""Small models, with their samples, whose best form depends on the CPU."""

from tests.support.builder import Builder


def separable():
    """With few channels, integers gain little."""
    b = Builder()
    x = b.conv(b.input((1, 40, 40, 3)), 16, activation="RELU")
    y = b.op("HARD_SWISH", [b.conv(b.depthwise(x), 16, size=1)])
    return b.model(b.op("ADD", [x, y])), b.samples(8)


def convolutions():
    b = Builder()
    return b.model(b.conv(b.conv(b.input((1, 8, 8, 32)), 32, activation="RELU"), 32)), b.samples(8)


def long_sums():
    b = Builder()
    return b.model(b.dense(b.op("TANH", [b.dense(b.input((1, 2048)), 64)]), 32)), b.samples(8)
