"""The transforms that need no data."""

import struct

import numpy as np
import pytest

import qtool
from qtool.model import Quantization
from qtool.runtime.probe import probe
from qtool.transforms.canonicalize.fold_constants import fold_constants
from qtool.transforms.canonicalize.inline_composites import inline_composites
from qtool.transforms.canonicalize.precompute import fold_tables
from qtool.transforms.canonicalize.replace_custom import replace_custom_operators
from qtool.transforms.cut import before_opaque_operators, cut_at
from tests.support import devices
from tests.support.builder import Builder
from tests.support.flow_models import composite_called_twice, perceptron, two_signatures
from tests.support.quantizing import kinds, weight_types
from tests.support.transforming import assert_same_outputs, transformed


def folded(model):
    result = model.copy()
    fold_constants(result)
    assert weight_types(result) == {"float32"}
    assert "DEQUANTIZE" not in kinds(result)
    return result


@pytest.mark.parametrize("mode", ["float16", "weight-only"])
def test_dequantized_weights_fold(mode):
    model = qtool.quantize(perceptron(), mode=mode).model
    assert_same_outputs(model, folded(model))


def test_dynamic_range_weights_fold():
    dynamic, weight_only = (qtool.quantize(perceptron(), mode=mode).model for mode in ("dynamic", "weight-only"))
    assert_same_outputs(weight_only, folded(dynamic))


def test_a_table_that_is_gathered_as_codes_folds():
    b = Builder()
    table = b.constant(b.random.integers(-127, 128, (16, 4)), "int8")
    rows = b.op("GATHER", [table, b.input((1, 3), "int32")], (1, 3, 4), "int8")
    table.quantization = rows.quantization = Quantization.per_tensor(0.01)
    model = b.model(b.op("DEQUANTIZE", [rows]))
    assert_same_outputs(model, folded(model))


def test_composites_are_inlined():
    model, result = composite_called_twice(), composite_called_twice()
    inline_composites(result)
    assert (len(result.graphs), kinds(result).count("FULLY_CONNECTED")) == (1, 4)
    assert_same_outputs(model, result)


def test_mediapipes_transposed_convolution_becomes_the_builtin():
    b = Builder()
    weights, bias = b.weights(3, 2, 2, 2), b.weights(3)
    model = b.model(b.op("CUSTOM", [b.input((1, 4, 5, 2)), weights, bias], (1, 8, 10, 3)))
    custom = model.graphs[0].operators[0]
    custom.custom_code, custom.custom_options = "Convolution2DTransposeBias", struct.pack("<3i", 1, 2, 2)
    replace_custom_operators(model)
    assert kinds(model) == ["TRANSPOSE_CONV"]
    (x,) = b.samples(2)
    expected = np.einsum("nyxi,ohwi->nyhxwo", x, weights).reshape(2, 1, 8, 10, 3) + bias
    np.testing.assert_allclose(devices.outputs(model, [x[:, None]], "builtin")[0], expected, atol=1e-5)


def test_a_cut_drops_what_follows_and_renames_the_signatures_outputs():
    model, expected = two_signatures(), two_signatures()
    expected.graphs[0].outputs = expected.graphs[0].operators[0].outputs
    cut_at(model, ["fully_connected0"])
    assert [list(signature.outputs) for signature in model.signatures] == [["fully_connected0"]] * 2
    assert kinds(model) == ["FULLY_CONNECTED"] * 2
    assert_same_outputs(expected, model)


def test_what_a_custom_operator_reads_becomes_an_output():
    b = Builder()
    x = b.dense(b.input((1, 4)), 4)
    beside = b.op("TANH", [x])
    clear = before_opaque_operators(b.model(b.op("RELU", [b.op("CUSTOM", [x])]), beside))
    assert (kinds(clear), clear.graphs[0].outputs) == (["FULLY_CONNECTED", "TANH"], [beside, x])


def resized_table(b, rows):
    """As a vision transformer fits its position embeddings to the image."""
    table = b.constant(b.random.normal(size=(64, 16)))
    picked = (b.op("GATHER", [table, b.random.integers(64, size=rows)], (rows, 16)) for _ in range(2))
    return table, b.op("ADD", [b.op("MUL", [next(picked), 0.5]), next(picked)])


@pytest.mark.parametrize(("rows", "is_shared", "folds"), [(8, False, True), (256, False, False), (8, True, False)])
def test_arithmetic_on_a_table_is_done_once_if_the_file_does_not_grow(rows, is_shared, folds):
    b = Builder()
    table, positions = resized_table(b, rows)
    outputs = [b.op("ADD", [b.input((1, rows, 16)), positions])]
    outputs += [b.op("ADD", [b.input((1, 64, 16)), table])] if is_shared else []
    model = b.model(*outputs)
    result, _ = transformed(model, lambda each, _: fold_tables(each, probe, set()), whole=True)
    assert kinds(result) == (["ADD"] if folds else kinds(model))
