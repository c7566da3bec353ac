"""Models that are nothing but their inputs, for tests of how data is read."""

import numpy as np

from qtool.data import DataOptions, open_data
from qtool.model import Graph, Model, Signature, Tensor


def taking(*shapes, dtype="float32"):
    """Inputs are the tensors t0, t1... and x0, x1... in the signature; outputs are y0, y1... of the same shapes."""
    inputs = [Tensor(f"t{i}", tuple(map(abs, shape)), dtype, shape_signature=shape) for i, shape in enumerate(shapes)]
    outputs = [tensor.replace(name=f"out{i}") for i, tensor in enumerate(inputs)]
    graph = Graph("main", inputs, outputs, [], inputs + outputs)
    ports = ({f"{letter}{i}": t for i, t in enumerate(side)} for letter, side in (("x", inputs), ("y", outputs)))
    return Model([graph], [Signature("serve", graph, *ports)])


def opened(model, data, **options):
    (samples,) = open_data(model, data, DataOptions(**options))
    return samples


def stacks(model, data, **options):
    """For each input, all of its samples in one array."""
    return [np.stack(arrays) for arrays in zip(*opened(model, data, **options), strict=True)]


def noise(*shape):
    return np.random.default_rng(len(shape)).normal(size=shape).astype(np.float32)
