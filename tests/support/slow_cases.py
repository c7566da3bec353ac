"""Small float models that LiteRT runs far faster in another spelling."""

from math import prod

import numpy as np


def shuffled_halves(b):
    x = b.conv(b.x((1, 32, 32, 3)), 32, size=1)
    halves = [b.op("GATHER", [x, list(range(start, 32, 2))], (1, 32, 32, 16), axis=-1) for start in (0, 1)]
    return b.op("SUB", [b.conv(half, 8, size=1) for half in halves])


def large_filter(height=7, width=7, stride=1, dilation=1, side=24):
    def case(b):
        inputs = [b.x((1, side, side, 32)), b.weights(1, height, width, 32), b.weights(32)]
        options = {"stride_h": stride, "stride_w": stride, "dilation_h_factor": dilation, "dilation_w_factor": dilation}
        options |= {"padding": "SAME", "depth_multiplier": 1, "fused_activation_function": "RELU"}
        return b.op("DEPTHWISE_CONV_2D", inputs, (1, -(-side // stride), -(-side // stride), 32), **options)

    return case


def padded_pool(activation="RELU", value=-np.inf, padding=1, window=3):
    def case(b):
        x, side = b.conv(b.x((1, 32, 32, 3)), 8, activation=activation), 32 + 2 * padding
        padded = b.op("PADV2", [x, [[0, 0], [padding] * 2, [padding] * 2, [0, 0]], value], (1, side, side, 8))
        options = {"filter_width": window, "filter_height": window, "stride_w": 1, "stride_h": 1, "padding": "VALID"}
        return b.op("MAX_POOL_2D", [padded], (1, side - window + 1, side - window + 1, 8), **options)

    return case


def padded_convolution(left=1, right=1):
    def case(b):
        x, width = b.x((1, 32, 32, 16)), 32 + left + right
        padded = b.op("PAD", [x, [[0, 0], [2, 1], [left, right], [0, 0]]], (1, 35, width, 16))
        inputs = [padded, b.weights(64, 3, 3, 16), b.weights(64)]
        return b.op("CONV_2D", inputs, (1, 33, width - 2, 64), padding="VALID", stride_h=1, stride_w=1)

    return case


def product_of_vectors(left, right, result, **options):
    def case(b):
        x, y = (
            b.op("RESHAPE", [b.dense(each((1, 8)), prod(s)), list(s)], s) for each, s in ((b.x, left), (b.y, right))
        )
        return b.op("RESHAPE", [b.op("BATCH_MATMUL", [x, y], result, **options), [1, -1]], (1, prod(result)))

    return case


VECTORS = [
    product_of_vectors((1, 2, 6, 5), (20, 2, 6, 1), (20, 2, 5, 1), adj_x=True),
    product_of_vectors((1, 2, 5, 6), (20, 2, 1, 6), (20, 2, 5, 1), adj_y=True),
    product_of_vectors((2, 20, 1, 6), (2, 1, 6, 5), (2, 20, 1, 5)),
    product_of_vectors((20, 6, 1), (1, 6, 5), (20, 1, 5), adj_x=True),
]
