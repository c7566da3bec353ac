"""Small float models that the GPU would refuse or get wrong, unless qtool legalizes them."""

import numpy as np

from qtool.model import Graph, Model, Operator, Tensor
from tests.support.operator_cases import IMAGE, ROWS, build

INT4 = {"mode": "dynamic", "weights": "int4"}


def convolution(size=1, stride=1, groups=1):
    def case(b):
        inputs = [b.x((1, 7, 8, 64)), b.weights(32, size, size, 64 // groups), b.random.normal(size=32) / 10]
        shape = (1, -(-7 // stride), 8 // stride, 32)
        return b.op("CONV_2D", inputs, shape, padding="SAME", stride_h=stride, stride_w=stride)

    return case


def multiplied(b, channels=8):
    options = {"padding": "SAME", "stride_h": 2, "stride_w": 2, "depth_multiplier": 24 // channels}
    inputs = [b.x((1, 8, 8, channels)), b.weights(1, 3, 3, 24), b.weights(24)]
    return b.op("DEPTHWISE_CONV_2D", inputs, (1, 4, 4, 24), **options)


def one_part_of(kind):
    def case(b):
        x, axis = b.conv(b.x((1, 2, 6, 8)), 8), b.constant(-2 if kind == "SPLIT_V" else 2, "int32")
        inputs, shapes, options = {
            "SPLIT": ([axis, x], [(1, 2, 3, 8)] * 2, {"num_splits": 2}),
            "SPLIT_V": ([x, b.constant([2, 4], "int32"), axis], [(1, 2, 2, 8), (1, 2, 4, 8)], {"num_splits": 2}),
            "UNPACK": ([x], [(1, 6, 8)] * 2, {"num": 2, "axis": 1}),
        }[kind]
        parts = [Tensor(f"part{at}", shape) for at, shape in enumerate(shapes)]
        b.graph.operators.append(Operator(kind, inputs, parts, options))
        return b.dense(parts[1], 8)

    return case


def flattening(*shape):
    return lambda b: b.op("FULLY_CONNECTED", [b.x(shape), b.weights(32, 64), None], (int(np.prod(shape)) // 64, 32))


# Each is a case, and the options that bring the hazard about.
HAZARDS = {
    "stride": (convolution(stride=2), {"mode": "dynamic"}),
    "stride in int8": (convolution(stride=2), {"mode": "int8"}),
    "groups": (convolution(groups=2), {"mode": "int8"}),
    "groups and a stride": (convolution(stride=2, groups=4), INT4),
    "unpacked groups": (convolution(3, groups=2), {"mode": "weight-only"}),
    "unpacked multiplier": (multiplied, {"mode": "weight-only"}),
    "multiplier of one channel": (lambda b: multiplied(b, 1), {"mode": "weight-only"}),
    "unread part": (one_part_of("SPLIT"), {"mode": "int8"}),
    "unread uneven part": (one_part_of("SPLIT_V"), {"mode": "int8"}),
    "unread row": (one_part_of("UNPACK"), {"mode": "int8"}),
    "gate of fewer axes": (lambda b: b.op("MUL", [b.x(), b.op("LOGISTIC", [b.y((1, 4))])]), {"mode": "int8"}),
    "row of fewer axes": (lambda b: b.op("SUB", [b.y((4,)), b.x()], IMAGE), {"mode": "int8"}),
    "flattened rows": (flattening(1, 4, 64), {"mode": "dynamic"}),
    "flattened image": (flattening(1, 2, 2, 16), {"mode": "int8"}),
    "unpacked matrix": (flattening(1, 4, 64), {"mode": "weight-only"}),
    "unpacked matrices": ("BATCH_MATMUL", {"mode": "weight-only"}),
    "unpacked table": ("EMBEDDING_LOOKUP", {"mode": "weight-only"}),
    "table in int8": ("EMBEDDING_LOOKUP", {"mode": "int8"}),
    "table of one scale": ("EMBEDDING_LOOKUP", {"mode": "dynamic", "granularity": "per-tensor"}),
    "int4 table of one scale": ("EMBEDDING_LOOKUP", INT4 | {"granularity": "per-tensor"}),
    "table in blocks": ("EMBEDDING_LOOKUP", INT4 | {"block_size": 32}),
}


def layer_norm(b, size=400):
    x = b.x(ROWS, -size, size)
    mean = b.op("MEAN", [x, [2]], (1, 4, 1), keep_dims=True)
    variance = b.op("MEAN", [b.op("SQUARED_DIFFERENCE", [x, mean]), [0, 2]], (4,))
    factor = b.op("RESHAPE", [b.op("RSQRT", [b.op("ADD", [variance, 1e-12])]), [1, 4, 1]], (1, 4, 1))
    return b.op("MUL", [b.op("SUB", [x, mean]), factor])


def length(b):
    x = b.x(ROWS, -100, 100)
    return b.op("SQRT", [b.op("SUM", [b.op("MUL", [x, x]), [-1]], (1, 4))])


def masked(b):
    hidden = b.op("CAST", [b.op("GREATER", [b.x(ROWS), 0.5], dtype="bool")])
    return b.op("SOFTMAX", [b.op("ADD", [b.y(ROWS), b.op("MUL", [hidden, -1e9])])], beta=1.0)


def scaled_sum(b):
    return b.op("MUL", [b.op("SUM", [b.x((1, 32, 32, 4), 100, 200), [1, 2]], (1, 4)), 1 / 1024])


def share_of_sum(b):
    x = b.x((1, 4, 1024), 100, 200)
    return b.op("DIV", [x, b.op("SUM", [x, [2]], (1, 4, 1), keep_dims=True)])


OVERFLOWS = [layer_norm, length, masked, scaled_sum]


def half_of_a_shuffle(b):
    halves = b.op("RESHAPE", [b.x(), [2, 1, 2, 6, 6]], (2, 1, 2, 6, 6))
    return b.op("RESHAPE", [b.op("GATHER", [halves, [1]], (1, 1, 2, 6, 6), axis=0), [1, 2, 6, 6]], (1, 2, 6, 6))


def inverse_fourier_transform(b):
    shape, options = (1, 1, 512, 1), {"padding": "VALID", "stride_h": 1, "stride_w": 128}
    inputs = [shape, b.weights(1, 1, 256, 514), b.x((1, 1, 3, 514)), [0.1]]
    return b.op("TRANSPOSE_CONV", inputs, shape, fused_activation_function="RELU", **options)


DECLINED = [
    *["BROADCAST_TO", "EXPAND_DIMS", "GATHER_ND", "L2_NORMALIZATION", "LOG_SOFTMAX", "RELU_0_TO_1", "SQUEEZE"],
    lambda b: b.op("SOFTMAX", [b.x()], beta=0.3),
    lambda b: b.op("PRELU", [b.x(), [0.25]]),
    inverse_fourier_transform,
    half_of_a_shuffle,
    lambda b: b.op("CAST", [b.op("ARG_MIN", [b.whole(), 1], (1, 6, 4), "int32", output_type="int32")]),
    *(lambda b, kind=kind: b.op(kind, [b.x(IMAGE, 0.5, 2)] * 2) for kind in ("DIV", "MINIMUM", "POW")),
    lambda b: b.op("ADD", [b.op("SUB", [x := b.x(), x]), x]),
    lambda b: b.op("LOG", [b.op("SOFTMAX", [b.x(ROWS, -20, 20)], beta=1.0)]),
    lambda b: b.op("PRELU", [b.x(), b.weights(6, 1, 1)]),
    lambda b: b.op("BATCH_MATMUL", [b.x(ROWS)] * 2, (1, 4, 4), adj_y=True),
    lambda b: b.op(
        "REDUCE_MAX", [b.op("PADV2", [b.x(), [[0, 0], *[[1, 1]] * 3], -3e38], (1, 8, 8, 6)), [1, 2, 3]], (1,)
    ),
    lambda b: b.op("SELECT_V2", [b.mask(), b.weights(4), b.y((1, 6, 1, 4))], IMAGE),
    lambda b: b.op("MIRROR_PAD", [b.x((1, 9)), [[0, 0], [2, 2]]], (1, 13), mode=0),
    lambda b: b.op("BATCH_MATMUL", [b.weights(7, 5), b.x((1, 5, 6))], (1, 7, 6)),
    lambda b: b.op("ADD", [b.x((1, 4)), b.dense(b.constant(np.ones((1, 8))), 4)]),
    lambda b: b.op("GATHER", [b.x(), 2], (1, 6, 4), axis=1),
    lambda b: b.op("GATHER", [b.weights(32, 64), b.x((1, 5), 0, 32, "int32")], (1, 5, 64)),
    lambda b: b.op("GATHER_ND", [b.x((1, 3)), [[[[[0, 0], [0, 1], [0, 2]]]]]], (1, 1, 1, 3)),
    lambda b: b.op("STRIDED_SLICE", [b.x(), [0, 2, 0, 0], [1, 3, 6, 4], [1] * 4], (1, 6, 4), shrink_axis_mask=2),
    lambda b: b.op("ADD", [b.x(), b.op("FILL", [IMAGE, 0.5], IMAGE)]),
    lambda b: b.op("SUM", [b.op("RESHAPE", [b.x(), [1, 6, 2, 3, 4]], (1, 6, 2, 3, 4)), [2]], (1, 6, 3, 4)),
]


def _summed(pole, shape=(1, 3, 3, 5)):
    return lambda b: b.dense(pole(b, b.x(shape, 0.5, 2)), 8)


def _upsampling(side, size, stride):
    shape, options = (1, side * stride, side * stride, 4), {"padding": "SAME", "stride_h": stride, "stride_w": stride}
    return lambda b: b.op(
        "TRANSPOSE_CONV", [shape, b.weights(4, size, size, 4), b.x((1, side, side, 4))], shape, **options
    )


def _padded_pool(kind):
    options = {"padding": "VALID", "filter_height": 3, "filter_width": 3, "stride_h": 1, "stride_w": 1}
    paddings = [[0, 0], [1, 1], [1, 1], [0, 0]]
    return lambda b: b.op(kind, [b.op("PAD", [b.x(IMAGE, -2, -1), paddings], (1, 8, 8, 4))], IMAGE, **options)


def _swapped_halves(b):
    x, parts = b.op("MUL", [b.x(), 1.5]), [Tensor(f"half{at}", (*IMAGE[:3], 2)) for at in range(2)]
    b.graph.operators.append(Operator("SPLIT", [b.constant(3, "int32"), x], parts, {"num_splits": 2}))
    return b.op("CONCATENATION", parts[::-1], IMAGE, axis=3)


# It takes these, and returns other values.
MENDED_IN_2_5 = [
    lambda b: b.op("SUB", [b.weights(5, 6), b.op("MUL", [b.x((5, 6)), 0.1])]),
    lambda b: b.op("MUL", [b.x((3, 5, 6)), b.weights(3, 1, 1)]),
    lambda b: b.op("SUB", [b.op("MUL", [b.x(), 0.01]), b.weights(3, *IMAGE[1:])], (3, *IMAGE[1:])),
    lambda b: b.op("PAD", [b.x(), [[1, 2], [0, 0], [0, 0], [0, 0]]], (4, *IMAGE[1:])),
]
MISCOMPUTED = [
    *MENDED_IN_2_5,
    _summed(lambda b, x: b.op("LOG", [x])),
    _summed(lambda b, x: b.op("RSQRT", [x]), (1, 10)),
    _summed(lambda b, x: b.op("DIV", [x, np.arange(1.0, 6)])),
    _summed(lambda b, x: b.op("DIV", [x, b.op("SQRT", [x])]), (1, 1)),
    lambda b: b.op("PAD", [b.x((3, 5, 6)), [[0, 0], [1, 2], [0, 0]]], (3, 8, 6)),
    lambda b: b.op("CUMSUM", [b.x((5, 6)), 0], (5, 6)),
    lambda b: b.op("SOFTMAX", [b.x((6,))], beta=1.0),
    lambda b: b.op("REVERSE_V2", [b.x((1, 4, 4, 6)), [3]], (1, 4, 4, 6)),
    lambda b: b.op("CAST", [b.op("ARG_MAX", [b.x((1, 4, 3), -9, -1), 2], (1, 4), "int32", output_type="int32")]),
    _swapped_halves,
    _padded_pool("AVERAGE_POOL_2D"),
    _padded_pool("MAX_POOL_2D"),
    _upsampling(7, 3, 2),
    _upsampling(2, 8, 4),
]


def side_by_side(cases):
    """One model, since each costs the GPU a compilation. With its samples."""
    whole, arrays = Graph("main", [], [], []), []
    for number, (model, samples) in enumerate(map(build, cases)):
        for tensor in model.tensors():
            tensor.name = f"{number}/{tensor.name}"
        whole.inputs += model.graphs[0].inputs
        whole.outputs += model.graphs[0].outputs
        whole.operators += model.graphs[0].operators
        arrays += samples
    whole.tidy()
    return Model([whole]), arrays
