"""Holds each claim about XNNPACK against the real delegate."""

import pytest

import qtool
from qtool.operators import RECORDS
from qtool.targets import TARGETS
from qtool.targets.xnnpack import DELEGATED, XNNPACK
from tests.support.builder import Builder
from tests.support.delegate import undelegated
from tests.support.operator_cases import build

IMAGE = (1, 8, 8, 8)
FORMS = {
    "float32": None,
    "int8": {"mode": "int8"},
    "uint8": {"mode": "uint8"},
    "int16": {"mode": "int16"},
    "dynamic": {"mode": "dynamic"},
}
WEIGHT_SCHEMES = [
    {"mode": "int8", "granularity": "per-tensor"},
    {"mode": "int8", "weights": "int4"},
    {"mode": "dynamic", "weights": "int4"},
    {"mode": "dynamic", "weights": "int4", "block_size": 32},
    {"mode": "dynamic", "weights": "int4", "block_size": 16},
    {"mode": "weight-only"},
    {"mode": "weight-only", "weights": "int4"},
    {"mode": "float16"},
]


def sliced(b, shape, begin=(0, 0, 0, 0), strides=(1, 1, 1, 1), **masks):
    return b.op("STRIDED_SLICE", [b.input(IMAGE), begin, [1, 8, 8, 4], strides], shape, **masks)


def split(b, count):
    first = b.op("SPLIT", [1, b.input((1, 20))], (1, 20 // count), num_splits=count)
    others = [first.replace(name=f"part{index}") for index in range(1, count)]
    b.graph.operators[-1].outputs += others
    return first, *others


SHAPES = {
    "slice": lambda b: sliced(b, (1, 8, 8, 4)),
    "slice with steps": lambda b: sliced(b, (1, 4, 8, 4), strides=(1, 2, 1, 1)),
    "slice that drops an axis": lambda b: sliced(b, (1, 8, 4), shrink_axis_mask=2),
    "five joined": lambda b: b.op("CONCATENATION", [b.input((1, 4)) for _ in range(5)], (1, 20), axis=1),
    "six joined": lambda b: b.op("CONCATENATION", [b.input((1, 4)) for _ in range(6)], (1, 24), axis=1),
    "four parts": lambda b: split(b, 4),
    "five parts": lambda b: split(b, 5),
    "softmax with a temperature": lambda b: b.op("SOFTMAX", [b.input(IMAGE)], beta=2.0),
    "nearly flat leak": lambda b: b.op("LEAKY_RELU", [b.input(IMAGE)], alpha=0.001),
    "fused tanh": lambda b: b.conv(b.input(IMAGE), 8, activation="TANH"),
    "groups": lambda b: b.conv(b.input(IMAGE), 8, weights=b.weights(8, 3, 3, 4)),
    "mean of a row": lambda b: b.op("MEAN", [b.input((1, 8, 8)), [-1]], (1, 8)),
    "constant matrices": lambda b: b.op("BATCH_MATMUL", [b.input((1, 2, 4, 8)), b.weights(1, 2, 8, 4)], (1, 2, 4, 4)),
    "rounding": lambda b: b.op("ROUND", [b.op("CEIL", [b.op("FLOOR", [b.input(IMAGE)])])]),
}
LAYERS = {
    "dense": lambda b: b.dense(b.input((1, 64)), 8),
    "dense of odd width": lambda b: b.dense(b.input((1, 63)), 8),
    "convolution": lambda b: b.conv(b.input(IMAGE), 8),
    "depthwise": lambda b: b.depthwise(b.input((1, 8, 8, 16))),
}


def assert_claims_hold(model, data, options):
    if options:
        model = qtool.quantize(model, data, effort="fast", prefer="integer", **options).model
    claimed = [kernel.op for kernel in XNNPACK.undelegated(model.graphs[0])]
    unpacks_once = [op for op in model.operators() if op.kind == "DEQUANTIZE" and op.operand(0).is_constant]
    assert claimed == [op for op in undelegated(model) if op not in unpacks_once]


def made(builder):
    b = Builder()
    outputs = builder(b)
    return b.model(*(outputs if isinstance(outputs, tuple) else [outputs])), [x + 1 for x in b.samples(4)]


KERNELS = TARGETS["litert"].kernels


@pytest.mark.parametrize(
    ("kind", "precision"),
    [(kind, precision) for kind in RECORDS for precision in KERNELS.get(kind, ()) if "VARIABLE" not in kind],
)
def test_each_kind_at_each_precision(kind, precision):
    assert_claims_hold(*build(kind), FORMS[precision])


@pytest.mark.parametrize("precision", ["float32", "int8"])
@pytest.mark.parametrize("name", SHAPES)
def test_shapes_and_options(name, precision):
    assert_claims_hold(*made(SHAPES[name]), FORMS[precision])


@pytest.mark.parametrize("options", WEIGHT_SCHEMES, ids=str)
@pytest.mark.parametrize("name", LAYERS)
def test_forms_of_weights(name, options):
    assert_claims_hold(*made(LAYERS[name]), options)


def test_a_product_of_activations_is_taken_only_without_a_zero_point():
    b = Builder()
    model = b.model(b.op("BATCH_MATMUL", [b.input((1, 4, 8)), b.input((1, 8, 4))], (1, 4, 4)))
    for extremes, expected in (((-1.28, 1.27), 0), ((-1.0, 3.0), 1)):
        result = qtool.quantize(model, b.samples(4), effort="fast", prefer="integer", set_range={"x1": extremes}).model
        assert len(undelegated(result)) == len(XNNPACK.undelegated(result.graphs[0])) == expected


def test_every_claim_has_a_case():
    assert DELEGATED.keys() - RECORDS.keys() == {"QUANTIZE", "DEQUANTIZE", "ROUND", "CEIL", "FLOOR"}
