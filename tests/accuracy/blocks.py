"""Pieces that several of the models here are made of."""

import numpy as np


def reshape(b, x, *shape):
    return b.op("RESHAPE", [x, shape], shape)


def transpose(b, x, *order):
    return b.op("TRANSPOSE", [x, order], [x.shape[axis] for axis in order])


def concatenate(b, *parts):
    return b.op("CONCATENATION", parts, (*parts[0].shape[:-1], sum(part.shape[-1] for part in parts)), axis=-1)


def along_rows(b, kind, x):
    return b.op(kind, [x, [len(x.shape) - 1]], (*x.shape[:-1], 1), keep_dims=True)


def softmax(b, x):
    return b.op("SOFTMAX", [x], beta=1.0)


def layer_norm(b, x):
    centred = b.op("SUB", [x, along_rows(b, "MEAN", x)])
    variance = along_rows(b, "MEAN", b.op("MUL", [centred, centred]))
    return b.op("MUL", [centred, b.op("RSQRT", [b.op("ADD", [variance, 1e-9])])])


def log_energies(b, bands=24):
    """An audio front end, and a function that draws its samples from 50 dB of loudness."""
    spectrum = b.input((1, bands))
    logarithms = b.op("LOG", [b.op("ADD", [b.op("MUL", [spectrum, spectrum]), 1e-7])])

    def draw(count):
        return [b.samples(count)[0] * np.float32(10 ** b.random.uniform(-2.5, 0, (count, 1)))]

    return b.dense(logarithms, 10), draw


def lengths_as_mask(b, count, tokens, longest=None):
    """Ones for each sample's text, then zeros for its padding."""
    return np.arange(tokens) < b.random.integers(2, (longest or tokens) + 1, (count, 1))
