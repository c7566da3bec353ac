"""Patches times weights must be what LiteRT computes, or GPTQ fits the wrong problem."""

import itertools

import numpy as np
import pytest

import qtool
from qtool.workloads.hessians import patches
from tests.support import litert
from tests.support.builder import Builder

IMAGE = (2, 9, 8, 4)
STRIDES, PADDINGS = [(1, 1), (2, 1), (2, 3)], ["SAME", "VALID"]
FILTERS = [(1, 1), (3, 3), (2, 4)]


def assert_same_as_litert(b, y, path):
    (op,), (x,) = b.graph.operators, b.graph.inputs
    qtool.save(b.model(y), path)
    values = b.random.normal(size=x.shape).astype(np.float32)
    ((expected,),) = litert.run(path, [[values]], "reference")

    table, weights = patches.taps(op, x.shape), op.inputs[1].array()
    pixels = values.reshape(-1, patches.pixel_width(op))[table] * (table != patches.PADDING)[..., None]
    matrices = patches.grouped(op, weights)
    rows = pixels.reshape(*table.shape, patches.group_count(op), -1).swapaxes(1, 2)
    actual = np.einsum("pgc,goc->pgo", rows.reshape(len(table), len(matrices), -1), matrices)
    np.testing.assert_allclose(actual.reshape(expected.shape), expected, atol=1e-5)
    np.testing.assert_array_equal(patches.ungrouped(op, matrices), weights)


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize(
    ("kind", "outputs", "depth"),
    [
        ("CONV_2D", 6, 4),
        ("CONV_2D", 6, 2),
        ("CONV_2D", 4, 1),
        ("DEPTHWISE_CONV_2D", 1, 4),
        ("DEPTHWISE_CONV_2D", 1, 12),
    ],
    ids=["plain", "two groups", "four groups", "depthwise", "depth multiplier"],
)
def test_convolution(tmp_path, kind, outputs, depth, padding):
    channels, extra = (outputs, {}) if kind == "CONV_2D" else (depth, {"depth_multiplier": depth // IMAGE[3]})
    for size, strides, dilations in itertools.product(FILTERS, STRIDES, [(1, 1), (3, 2)]):
        b = Builder()
        reach = np.multiply(np.subtract(size, 1), dilations) if padding == "VALID" else 0
        height, width = ((np.array(IMAGE[1:3]) - reach - 1) // strides + 1).tolist()
        options = dict(zip(("stride_h", "stride_w"), strides, strict=True))
        options |= zip(("dilation_h_factor", "dilation_w_factor"), dilations, strict=True)
        inputs = [b.input(IMAGE), b.weights(outputs, *size, depth), np.zeros(channels)]
        y = b.op(kind, inputs, (IMAGE[0], height, width, channels), padding=padding, **options, **extra)
        assert_same_as_litert(b, y, tmp_path / "model.tflite")


@pytest.mark.parametrize("padding", PADDINGS)
@pytest.mark.parametrize("strides", STRIDES, ids=str)
@pytest.mark.parametrize("size", FILTERS, ids=str)
def test_transposed_convolution(tmp_path, size, strides, padding):
    b = Builder()
    overhang = np.maximum(np.subtract(size, strides), 0) * (padding == "VALID")
    shape = (IMAGE[0], *(np.multiply(IMAGE[1:3], strides) + overhang).tolist(), 5)
    inputs = [shape, b.weights(5, *size, IMAGE[3]), b.input(IMAGE)]
    y = b.op("TRANSPOSE_CONV", inputs, shape, padding=padding, stride_h=strides[0], stride_w=strides[1])
    assert_same_as_litert(b, y, tmp_path / "model.tflite")


@pytest.mark.parametrize("width", [4, 32], ids=["each pixel", "flattened rows"])
def test_dense(tmp_path, width):
    b = Builder()
    y = b.op("FULLY_CONNECTED", [b.input(IMAGE), b.weights(5, width), None], (np.prod(IMAGE) // width, 5))
    assert_same_as_litert(b, y, tmp_path / "model.tflite")
