"""Seeded float models of many operators, with the structures that a quantizer can trip over.

A model is a series of motifs, each of which reads any earlier feature map and so gives it several readers. Filters come
from a bank that all layers and signatures draw on, and some of their channels are dead.
"""

from collections import defaultdict
from typing import NamedTuple

import numpy as np

from qtool.model import Model, Operator, Signature, Tensor
from tests.support.builder import Builder

CALIBRATION_SAMPLES, FRESH_SAMPLES = 96, 96
_WIDTHS = (4, 8)


class Case(NamedTuple):
    model: Model
    calibration: dict  # by signature, then by input
    fresh: dict


class _Maker(Builder):
    """Every map has the same height and width, so any two of one depth can be combined."""

    def __init__(self, seed, name, bank):
        super().__init__(seed, name)
        self.bank, self.side = bank, self.one_of(4, 6)
        self.maps = [self.input((1, self.side, self.side, self.one_of(*_WIDTHS))) for _ in range(self.one_of(1, 1, 2))]

    def one_of(self, *choices):
        return choices[self.random.integers(len(choices))]

    def activation(self):
        return self.one_of("NONE", "NONE", "RELU", "RELU6")

    def filters(self, shape, axis=0):
        """Shared with an earlier layer, or new, with channels of unlike size of which one may be dead."""
        earlier = self.bank[shape, axis]
        if earlier and self.one_of(True, False):
            owner, tensor = self.one_of(*earlier)
            return tensor if owner is self else tensor.replace()  # another graph shares only the buffer
        gains = self.random.lognormal(-0.25, 0.5, shape[axis])
        gains[self.random.integers(len(gains))] *= self.one_of(1, 1, 1e-5, 0)
        rows = self.weights(shape[axis], int(np.prod(shape)) // shape[axis]) * gains[:, None]
        earlier.append((self, self.constant((rows.T if axis else rows).reshape(shape))))
        return earlier[-1][1]

    def convolution(self, x, depth=None):
        depth, size = depth or self.one_of(*_WIDTHS), self.one_of(1, 3)
        return self.conv(x, depth, size, self.activation(), self.filters((depth, size, size, x.shape[-1])))

    def separable(self, x):
        return self.convolution(self.depthwise(x, self.activation(), self.filters((1, 3, 3, x.shape[-1]), axis=3)))

    def per_position(self, x):
        depth = self.one_of(*_WIDTHS)
        return self.dense(x, depth, self.activation(), self.filters((depth, x.shape[-1])))

    def skip(self, x):
        other = self.one_of(*(each for each in self.maps if each.shape == x.shape))
        terms = [other, self.convolution(x, x.shape[-1])]
        return self.op(self.one_of("ADD", "SUB"), terms, fused_activation_function=self.activation())

    def gated(self, x):
        control = self.one_of(x, self.op("MEAN", [x, [1, 2]], (1, 1, 1, x.shape[-1]), keep_dims=True))
        return self.op("MUL", [x, self.op(self.one_of("LOGISTIC", "TANH"), [self.convolution(control, x.shape[-1])])])

    def joined(self, x):
        other = self.one_of(*self.maps)
        both = self.op("CONCATENATION", [x, other], (*x.shape[:-1], x.shape[-1] + other.shape[-1]), axis=3)
        return self.convolution(both)

    def halved(self, x):
        """Only one half of the split is read."""
        name, shape = f"split{len(self.graph.operators)}", (*x.shape[:-1], x.shape[-1] // 2)
        halves = [Tensor(f"{name}:{index}", shape) for index in range(2)]
        self.graph.operators.append(Operator("SPLIT", [self.constant(3, "int32"), x], halves, {"num_splits": 2}))
        return self.convolution(self.one_of(*halves))

    def pooled(self, x):
        padded = self.op("PAD", [x, [[0, 0], [1, 0], [1, 0], [0, 0]]], (1, self.side + 1, self.side + 1, x.shape[-1]))
        window = {"filter_width": 2, "filter_height": 2, "stride_w": 1, "stride_h": 1, "padding": "VALID"}
        return self.op(self.one_of("MAX_POOL_2D", "AVERAGE_POOL_2D"), [padded], x.shape, **window)

    def shifted_as_rows(self, x):
        """Runtimes may compute each of these steps in the buffer of the one before."""
        rows = (1, self.side**2, x.shape[-1])
        flat = self.op("RESHAPE", [self.op("ADD", [x, self.weights(1, x.shape[-1])]), rows], rows)
        return self.op("RESHAPE", [self.op("ADD", [flat, self.weights(1, x.shape[-1])]), x.shape], x.shape)

    def attended(self, x):
        keys = self.convolution(x, x.shape[-1])
        scores = self.op("BATCH_MATMUL", [x, keys], (*x.shape[:-1], self.side), adj_y=True)
        return self.op("BATCH_MATMUL", [self.op("SOFTMAX", [scores], beta=0.25), x], x.shape)

    def grow(self):
        motifs = [self.convolution, self.separable, self.per_position, self.skip, self.gated, self.joined]
        motifs += [self.halved, self.pooled, self.shifted_as_rows, self.attended]
        self.maps += [self.convolution(x) for x in self.maps]
        for _ in range(self.random.integers(3, 9)):
            self.maps.append(self.one_of(*motifs)(self.one_of(self.maps[-1], self.maps[-1], self.one_of(*self.maps))))
        made = self.maps[len(self.graph.inputs) :]
        read = {tensor for op in self.graph.operators for tensor in op.operands}
        graph = self.finish(*(tensor for tensor in made if tensor not in read or self.one_of(True, *[False] * 5)))
        inputs, outputs = ({tensor.name: tensor for tensor in side} for side in (graph.inputs, graph.outputs))
        return Signature(graph.name, graph, inputs, outputs)


def make_case(seed, most_signatures=3):
    bank, random = defaultdict(list), np.random.default_rng(seed)
    count = min(random.choice([1, 1, 2, 3]), most_signatures)
    signatures = [_Maker([seed, index], f"call{index}", bank).grow() for index in range(count)]
    offset, spread = random.choice([0, 0, 1]), random.choice([0.3, 1])

    def samples(count):
        return {
            signature.graph.name: {
                x.name: random.normal(offset, spread, (count, *x.shape[1:])).astype(np.float32)
                for x in signature.graph.inputs
            }
            for signature in signatures
        }

    model = Model([signature.graph for signature in signatures], signatures)
    return Case(model, samples(CALIBRATION_SAMPLES), samples(FRESH_SAMPLES))
