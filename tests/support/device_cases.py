"""Forms of operators that some device gets wrong, as functions of an `operator_cases.CaseBuilder`."""

import numpy as np

from qtool.model import Tensor

FIVE_AXES = (1, 2, 3, 2, 4)


def convolution(kind, shape, channels, size=(3, 3), dilation=(1, 1), groups=1):
    def case(b):
        is_depthwise = kind == "DEPTHWISE_CONV_2D"
        weights = b.weights(1, *size, channels) if is_depthwise else b.weights(channels, *size, shape[3] // groups)
        options = {"dilation_h_factor": dilation[0], "dilation_w_factor": dilation[1], "stride_h": 1, "stride_w": 1}
        options |= {"depth_multiplier": channels // shape[3]} if is_depthwise else {}
        inputs = [b.x(shape), weights, b.random.normal(size=channels) / 10]
        return b.op(kind, inputs, (*shape[:3], channels), padding="SAME", **options)

    return case


def upsampling(size, stride, bias=True, activation="NONE"):
    def case(b):
        shape = (1, 4 * stride, 5 * stride, 4)
        inputs = [shape, b.weights(4, size, size, 8), b.x((1, 4, 5, 8)), *[b.random.normal(size=4) / 10] * bias]
        options = {"stride_h": stride, "stride_w": stride, "fused_activation_function": activation}
        return b.op("TRANSPOSE_CONV", inputs, shape, padding="SAME", **options)

    return case


def binary(kind, left, right):
    """Something follows it, since no runtime works in place on an output."""

    def case(b):
        result = b.op(kind, [b.x(left), b.y(right)])
        return b.op("RESHAPE", [result, [result.size]], (result.size,))

    return case


def product(left, right, **options):
    def case(b):
        matrix = left[-1 if options.get("adj_x") else -2], right[-2 if options.get("adj_y") else -1]
        shape = (*np.broadcast_shapes(left[:-2], right[:-2]), *matrix)
        return b.op("BATCH_MATMUL", [b.x(left), b.y(right)], shape, **options)

    return case


def transposition(*order):
    shape = (2, 3, 4, 2, 3, 2)[: len(order)]
    return lambda b: b.op("TRANSPOSE", [b.x(shape), order], [shape[axis] for axis in order])


def reduction(kind, shape, *axes):
    return lambda b: b.op(kind, [b.x(shape), axes], np.zeros(shape).sum(axes).shape)


def join(kind, count):
    shape, options = ((2, 3 * count), {}) if kind == "CONCATENATION" else ((2, count, 3), {"values_count": count})
    return lambda b: b.op(kind, [b.x((2, 3), -1 - index / 8, 1) for index in range(count)], shape, axis=1, **options)


def strided(shape, begin, end, strides, result, **masks):
    return lambda b: b.op("STRIDED_SLICE", [b.x(shape), begin, end, strides], result, **masks)


def _unpack_seven(b):
    b.op("UNPACK", [b.x((2, 4, 7))], (2, 4), axis=-1, num=7)
    b.graph.operators[-1].outputs = [Tensor(f"part{index}", (2, 4)) for index in range(7)]
    return list(b.graph.operators[-1].outputs)


_EVERYWHERE = {
    "negative_order": transposition(0, -1, 1),
    "six_axes": transposition(5, 2, 0, 4, 1, 3),
    "twelve_joined": join("CONCATENATION", 12),
    "ellipsis": strided((3, 5, 4), [0, 1], [0, 3], [1, 1], (3, 5, 2), ellipsis_mask=1),
    "new_axis_reversed": strided(
        (3, 4), [1, 0, 0], [3, 0, 0], [1, 1, -1], (2, 1, 4), new_axis_mask=2, begin_mask=4, end_mask=4
    ),
    "short_slice": strided((3, 5, 4), [-1], [0], [1], (5, 4), shrink_axis_mask=1),
}

# By the runtime and the mode in which each goes wrong.
FORMS = {
    ("cmsis-nn", "int8"): {
        **_EVERYWHERE,
        "five_axes_transposed": transposition(0, 1, 3, 2, 4),
        "matrix_not_transposed": transposition(0, 1),
        "five_axes_multiplied": product((2, 2, 2, 4, 8), (2, 1, 2, 8, 4)),
        "five_axes_dense": lambda b: b.dense(b.x((1, 2, 2, 2, 16)), 8),
        "one_axis_dense": lambda b: b.dense(b.x((16,)), 8),
        "five_axes_maximum": binary("MAXIMUM", FIVE_AXES, (1, 2, 1, 1, 4)),
        "five_axes_padded": lambda b: b.op(
            "PAD", [b.x(FIVE_AXES), [[1, 0], [1, 0], [0, 1], [0, 0], [1, 2]]], (2, 3, 4, 2, 7)
        ),
        "five_axes_sliced": strided(FIVE_AXES, [0, 0, 1, 0, 1], FIVE_AXES, [1] * 5, (1, 2, 2, 2, 3)),
        "five_axes_normalized": lambda b: b.op("L2_NORMALIZATION", [b.x(FIVE_AXES)]),
        "padding_of_half_a_stride": upsampling(4, 2),
        "tile": lambda b: b.op("TILE", [b.x((2, 1, 3)), [1, 7, 2]], (2, 7, 6)),
    },
    ("cmsis-nn", "int16"): {
        "dense": "FULLY_CONNECTED",
        "two_groups": convolution("CONV_2D", (1, 6, 6, 8), 6, groups=2),
        "groups_of_one": convolution("CONV_2D", (1, 6, 6, 4), 8, groups=4),
        "fused_upsampling": upsampling(2, 2, activation="RELU"),
        "upsampling_without_bias": upsampling(2, 2, bias=False),
    },
    ("cmsis-nn", "int4"): {
        "two_groups": convolution("CONV_2D", (1, 6, 6, 8), 8, groups=2),
        "odd_channels_multiplied": convolution("DEPTHWISE_CONV_2D", (1, 5, 5, 3), 6),
    },
    ("onert-micro", "int8"): {
        **_EVERYWHERE,
        "small_first": binary("ADD", (1, 1), (1, 48)),
        "small_first_subtracted": binary("SUB", (1, 1), (1, 48)),
        "both_small": binary("MUL", (4, 1), (1, 6)),
        "small_first_in_a_batch": binary("SUB", (2, 1, 1, 4), (2, 3, 5, 4)),
        "product": "MUL",
        "product_of_a_fixed_scale": lambda b: b.op("MUL", [b.op("SOFTMAX", [b.x()], beta=1.0), b.y()]),
        "root_of_a_factor": lambda b: b.op("MUL", [x := b.positive(), b.op("RSQRT", [x])]),
        "one_channel": convolution("CONV_2D", (1, 6, 6, 8), 1),
        "one_channel_depthwise": convolution("DEPTHWISE_CONV_2D", (1, 6, 6, 1), 1),
        "dilated_in_time": convolution("CONV_2D", (1, 1, 16, 8), 8, (1, 3), (1, 2)),
        "two_dilations": convolution("DEPTHWISE_CONV_2D", (1, 9, 9, 4), 4, dilation=(3, 2)),
        "upsampling": upsampling(3, 2),
        "adjoint": product((2, 8, 4), (2, 5, 8), adj_x=True, adj_y=True),
        "broadcast_batches": product((1, 3, 4, 8), (2, 1, 8, 5)),
        "negative_axis": reduction("SUM", (2, 8), -1),
        "three_axes_apart": reduction("MEAN", (3, 2, 2, 2, 3), 0, 2, 4),
        "uneven_split": "SPLIT_V",
        "seven_parts": _unpack_seven,
        "seven_packed": join("PACK", 7),
        "broadcast": "BROADCAST_TO",
        "depth_to_space": "DEPTH_TO_SPACE",
        "hard_swish": "HARD_SWISH",
    },
}
