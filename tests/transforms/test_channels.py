"""The transforms that even out channels."""

import numpy as np
import pytest

from qtool.transforms.channels.equalize import equalize
from qtool.transforms.channels.rotate import rotate, turnable
from qtool.transforms.channels.smooth import smooth
from qtool.transforms.legalize.gates import gate_hard_swishes
from tests.accuracy.blocks import reshape, transpose
from tests.support.builder import Builder
from tests.support.quantizing import kinds
from tests.support.transforming import observe, transformed

UNEVEN = np.geomspace(0.02, 1, 8)
POOL = {"padding": "SAME", "stride_w": 1, "stride_h": 1, "filter_width": 2, "filter_height": 2}


def unevenness(stats, tensor):
    lows, highs = stats.channels[tensor]
    peaks = np.maximum(-lows, highs)
    return peaks.max() / np.median(peaks)


def uneven_conv(b, x, activation="RELU"):
    return b.conv(x, 8, 1, activation, b.weights(8, 1, 1, x.shape[-1]) * UNEVEN[:, None, None, None], np.zeros(8))


def channels_first(b, y, work):
    return transpose(b, work(transpose(b, y, 0, 3, 1, 2)), 0, 2, 3, 1)


def shuffled(b, y):
    return reshape(b, transpose(b, reshape(b, y, 1, 2, 4, 4, 4), 0, 2, 1, 3, 4), 1, 8, 4, 4)


def parts(b, kind, inputs, shapes, **options):
    b.op(kind, inputs, shapes[0], **options)
    op = b.graph.operators[-1]
    op.outputs = [op.outputs[0].replace(name=f"part{index}", shape=shape) for index, shape in enumerate(shapes)]
    return op.outputs


def swapped(b, halves):
    return b.op("CONCATENATION", halves[::-1], (1, 4, 4, 8), axis=-1)


BORDER = [[0, 0], [1, 1], [1, 1], [0, 0]]
PER_CHANNEL = np.linspace(0.8, 1.2, 8).reshape(8, 1, 1)
CHANNELS_FIRST = {
    "rectifier": lambda b, y: b.op("LEAKY_RELU", [y], alpha=0.1),
    "padding": lambda b, y: b.op("PAD", [y, [[0, 0], [2, 0], [1, 1], [0, 0]]], (1, 10, 6, 4)),
    "mean": lambda b, y: b.op("MEAN", [y, [2, -1]], (1, 8, 1, 1), keep_dims=True),
    "concatenation": lambda b, y: b.op("CONCATENATION", [y, b.op("NEG", [y])], (1, 16, 4, 4), axis=1),
    "sum": lambda b, y: b.op("ADD", [y, b.op("MUL", [y, 0.5])]),
    "batch norm": lambda b, y: b.op("SUB", [b.op("MUL", [PER_CHANNEL, y]), PER_CHANNEL / 100]),
    "shuffle": shuffled,
    "flattened": lambda b, y: reshape(b, y, 1, 128, 1, 1),
}
BETWEEN = {
    f"{name}, channels first": lambda b, x, y, work=work: channels_first(b, y, lambda z: work(b, z))
    for name, work in CHANNELS_FIRST.items()
} | {
    "slice": lambda b, x, y: b.op("SLICE", [y, [0, 1, 0, 2], [1, 2, -1, -1]], (1, 2, 4, 6)),
    "strided slice": lambda b, x, y: b.op(
        "STRIDED_SLICE",
        [y, [0, 2, 0, 0], [0, 3, 0, 0], [1, 1, 1, -1]],
        (1, 4, 1, 8),
        ellipsis_mask=1,
        shrink_axis_mask=2,
        new_axis_mask=4,
        begin_mask=8,
        end_mask=8,
    ),
    "split": lambda b, x, y: swapped(b, parts(b, "SPLIT", [3, y], [(1, 4, 4, 4)] * 2, num_splits=2)),
    "uneven split": lambda b, x, y: swapped(
        b, parts(b, "SPLIT_V", [y, [3, -1], -1], [(1, 4, 4, 3), (1, 4, 4, 5)], num_splits=2)
    ),
    "unpack": lambda b, x, y: reshape(b, parts(b, "UNPACK", [y], [(1, 4, 8)] * 4, num=4, axis=1)[2], 1, 2, 2, 8),
    "tile": lambda b, x, y: b.op("TILE", [y, [1, 2, 1, 2]], (1, 8, 4, 16)),
    "gather": lambda b, x, y: b.op("GATHER", [y, [7, 0, 3, 3, 1]], (1, 4, 4, 5), axis=3),
    "depth to space": lambda b, x, y: b.op(
        "DEPTH_TO_SPACE", [b.op("GATHER", [y, np.arange(32) % 8], (1, 4, 4, 32), axis=3)], (1, 8, 8, 8), block_size=2
    ),
    "mirror": lambda b, x, y: b.op("MIRROR_PAD", [y, BORDER], (1, 6, 6, 8)),
    "padded pool": lambda b, x, y: b.op(
        "MAX_POOL_2D", [b.op("PADV2", [y, BORDER, -3e38], (1, 6, 6, 8))], (1, 5, 5, 8), **POOL | {"padding": "VALID"}
    ),
    "gate of its size, first": lambda b, x, y: b.op("MUL", [b.op("LOGISTIC", [b.conv(x, 8)]), y]),
    "maximum with zero": lambda b, x, y: b.op("MAXIMUM", [y, 0.0]),
    "ReLU6": lambda b, x, y: b.op("RELU6", [y]),
    "position embedding": lambda b, x, y: b.op("ADD", [y, b.random.normal(size=y.shape) * UNEVEN]),
    "attention": lambda b, x, y: b.op("BATCH_MATMUL", [b.op("SOFTMAX", [x], beta=1.0), y], y.shape),
    "groups": lambda b, x, y: b.conv(y, 6, weights=b.weights(6, 3, 3, 4)),
    "nothing": lambda b, x, y: y,
    "depthwise": lambda b, x, y: b.depthwise(y, "RELU"),
    "pool": lambda b, x, y: b.op("MAX_POOL_2D", [y], y.shape, **POOL),
    "residual": lambda b, x, y: b.op("ADD", [y, uneven_conv(b, x, "NONE")]),
    "gate": lambda b, x, y: b.op("MUL", [y, b.op("LOGISTIC", [b.conv(x, 1)])]),
    "concatenation": lambda b, x, y: b.op("CONCATENATION", [uneven_conv(b, x), y], (1, 4, 4, 16), axis=3),
    "padding": lambda b, x, y: b.op("PAD", [y, [[0, 0], [0, 0], [0, 0], [3, 1]]], (1, 4, 4, 12)),
    "mean": lambda b, x, y: b.op("MEAN", [y, [1, 2]], (1, 1, 1, 8), keep_dims=True),
}


@pytest.mark.parametrize("per_tensor", [False, True])
@pytest.mark.parametrize("between", BETWEEN.values(), ids=BETWEEN)
def test_equalize(between, per_tensor):
    b = Builder()
    x = b.input((1, 4, 4, 4))
    y = uneven_conv(b, x)
    model = b.model(b.conv(between(b, x, y), 4))
    result, stats = transformed(model, lambda each, stats: equalize(each, stats, frozenset(), per_tensor), whole=True)
    before = unevenness(observe(model, b.samples()), y)
    assert unevenness(stats, result.graphs[0].operators[0].outputs[0]) < 0.7 * before


def test_equalize_grows_channels_less_after_few_samples():
    b = Builder()
    model = b.model(b.conv(uneven_conv(b, b.input((1, 4, 4, 4))), 4))
    (few,) = b.samples(16)
    peaks = []
    for samples in (few, np.tile(few, (4, 1, 1, 1))):
        result, stats = transformed(model, equalize, [samples], whole=True)
        peaks.append(stats.channels[result.graphs[0].operators[0].outputs[0]][1][0])
    assert peaks[0] == pytest.approx(peaks[1] / 2**0.5, rel=0.01)


OBSTACLES = {
    "tanh": lambda b, y: b.op("TANH", [y]),
    "padding with ones": lambda b, y: b.op("PADV2", [y, BORDER, 1.0], (1, 6, 6, 8)),
    "mirrored channels": lambda b, y: b.op("MIRROR_PAD", [y, [[0, 0], [0, 0], [0, 0], [1, 1]]], (1, 4, 4, 10)),
    "channels taken as rows": lambda b, y: transpose(b, y, 0, 3, 1, 2),
    "unmeasured ReLU6": lambda b, y: channels_first(
        b, y, lambda z: b.op("MUL", [z, 9.0], fused_activation_function="RELU6")
    ),
}


@pytest.mark.parametrize("obstacle", OBSTACLES.values(), ids=OBSTACLES)
def test_equalize_stops_at_what_does_not_commute(obstacle):
    b = Builder()
    model = b.model(b.conv(obstacle(b, uneven_conv(b, b.input((1, 4, 4, 4)))), 4))
    result, _ = transformed(model, equalize, whole=True)
    assert [tensor.data for tensor in result.tensors()] == [tensor.data for tensor in model.tensors()]


def test_smooth_evens_out_both_sides_of_a_layer():
    b = Builder()
    x = b.op("MUL", [b.input((1, 64, 8)), UNEVEN**2])
    model = b.model(b.op("SIN", [b.dense(x, 8, weights=b.weights(8, 8) * UNEVEN[:, None] ** 2, bias=np.zeros(8))]))
    result, stats = transformed(
        model, lambda each, stats: smooth(each, stats, lambda op: op.kind != "FULLY_CONNECTED"), whole=True
    )
    assert kinds(result) == ["MUL", "MUL", "FULLY_CONNECTED", "MUL", "SIN"]
    source, smoothed, written, restored, _ = (op.outputs[0] for op in result.operators())
    assert unevenness(stats, smoothed) < unevenness(stats, source) / 2
    assert unevenness(stats, written) < unevenness(stats, restored) / 2


def test_rotate_spreads_an_outlier_channel_over_its_block():
    b = Builder()
    x = b.op("MUL", [b.input((1, 4, 64)), np.where(np.arange(64) % 32, 1.0, 100.0)])
    model = b.model(b.dense(x, 8), b.dense(x, 4))
    result, _ = transformed(model, lambda each, _: rotate(each, turnable(each, lambda _: True)), whole=True)
    first, second = (op.inputs[0] for op in result.graphs[0].operators[-2:])
    assert first is second
    assert unevenness(observe(result, b.samples()), first) < 1.5


def test_a_padding_after_a_swish_does_not_hold_its_channels_back():
    b = Builder()
    x = b.conv(b.input((1, 4, 4, 3)), 8, 1, weights=b.weights(8, 1, 1, 3) * 20 * UNEVEN[:, None, None, None])
    y = b.op("HARD_SWISH", [x])
    padded = b.op("PAD", [y, [[0, 0], [1, 1], [1, 1], [0, 0]]], (1, 6, 6, 8))
    model = b.model(b.depthwise(padded))

    def edit(model, stats):
        gate_hard_swishes(model, stats, set(), lambda _: True)
        equalize(model, stats)

    assert spread_after(model, b.samples(), edit, padded.name) < 6


def test_small_channels_grow_although_an_excitation_damps_the_large_ones():
    b = Builder()
    features = uneven_conv(b, b.input((1, 4, 4, 3)))
    squeezed = b.op("MEAN", [features, [1, 2]], (1, 1, 1, 8), keep_dims=True)
    gate = b.conv(squeezed, 8, 1, "RELU6", np.full((8, 1, 1, 8), 0.001), 0.1 / UNEVEN)
    model = b.model(b.conv(b.op("MUL", [features, b.op("MUL", [gate, 1 / 6])]), 8, 1))

    assert spread_after(model, b.samples(), equalize, features.name) < 8


def spread_after(model, arrays, edit, name):
    """The ratio of the largest channel of a tensor to its smallest, in a model that still computes the same."""
    edited, _ = transformed(model, edit, arrays, whole=True)
    lows, highs = observe(edited, arrays).channels[next(t for t in edited.tensors() if t.name == name)]
    return (highs - lows).max() / (highs - lows).min()
