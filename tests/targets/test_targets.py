import itertools

import numpy as np
import pytest

from qtool.errors import UsageError
from qtool.model import Quantization
from qtool.model.dtypes import code_range
from qtool.targets import TARGETS
from qtool.targets.weight_schemes import WeightScheme
from tests.support.devices import outputs
from tests.support.litert import sqnr
from tests.support.operator_cases import build

FLAGS = {"weights": "int8", "block_size": 0, "granularity": "per-tensor", "input_type": "", "output_type": ""}


def operator(case):
    return build(case)[0].graphs[0].operators[-1]


@pytest.mark.parametrize("target", TARGETS.values(), ids=TARGETS)
def test_defaults_are_accepted(target):
    for mode in filter(None, (target.mode_with_data, target.mode_without_data)):
        port = mode if target.integer_io else "float32"
        target.validate(mode, "int8", 0, target.granularity, port, port)
        assert target.weight_scheme(operator("CONV_2D"), mode, "int8", target.granularity, 0)


@pytest.mark.parametrize(
    ("target", "flags", "remedy"),
    [
        ("tflite-micro", {"mode": "dynamic"}, "--mode int8 or int16"),
        ("tflite-micro", {"mode": "int16", "input_type": "uint8"}, "--input-type int16"),
        ("ethos-u", {"mode": "int8", "weights": "int4"}, "Leave it out"),
        ("litert", {"mode": "int16", "output_type": "uint8"}, "--output-type int16"),
        ("litert", {"mode": "dynamic", "block_size": 32}, "--weights int4"),
        ("litert", {"mode": "dynamic", "weights": "int4", "block_size": 33}, "even"),
        ("litert", {"mode": "weight-only", "weights": "int4", "block_size": 32}, "--mode dynamic"),
        ("litert", {"mode": "uint8", "granularity": "per-channel"}, "per-tensor"),
        ("onert", {"mode": "uint8", "granularity": "per-channel"}, "per-tensor"),
        ("onert", {"mode": "int16"}, "uint8 or weight-only"),
        ("one", {"mode": "int8"}, "uint8"),
    ],
)
def test_refused_flags_name_the_remedy(target, flags, remedy):
    with pytest.raises(UsageError, match=remedy):
        TARGETS[target].validate(**FLAGS | flags)


def odd_rows(b):
    return b.op("EMBEDDING_LOOKUP", [b.x((5,), 0, 32, "int32"), b.weights(32, 33)], (5, 33))


@pytest.mark.parametrize(
    ("target", "case", "asked", "form"),
    [
        ("litert", "FULLY_CONNECTED", ("dynamic", "int4", "per-channel", 32), ("int4", False, True, 32)),
        ("litert", "FULLY_CONNECTED", ("dynamic", "int4", "per-channel", 48), ("int4", True, True)),
        ("litert", "DEPTHWISE_CONV_2D", ("dynamic", "int4", "per-tensor", 0), ("int8", True, True)),
        ("litert", "BATCH_MATMUL", ("int8", "int8", "per-channel", 0), ("int8", False, True)),
        ("litert", odd_rows, ("dynamic", "int4", "per-channel", 0), ("int8", True, True)),
        ("tflite-micro", "FULLY_CONNECTED", ("int8", "int4", "per-channel", 0), ("int4", False, True)),
        ("tflite-micro", "CONV_2D", ("dynamic", "int8", "per-channel", 0), None),
        ("one", "CONV_2D", ("int16", "int8", "per-tensor", 0), ("int16", True, True)),
        ("one", "CONV_2D", ("uint8", "int8", "per-channel", 0), ("uint8", True, False)),
        ("onert-micro", "FULLY_CONNECTED", ("int8", "int8", "per-channel", 0), ("int8", False, True)),
    ],
)
def test_closest_weight_scheme(target, case, asked, form):
    assert TARGETS[target].weight_scheme(operator(case), *asked) == (form and WeightScheme(*form))


@pytest.mark.parametrize(
    ("kind", "left", "right", "reason"),
    [
        ("DIV", (0.5, 3), (0.5, 3), None),
        ("DIV", (0, 1), (0.5, 3), "quotient"),
        ("DIV", (-1, 3), (0.5, 3), "numerator"),
        ("DIV", (0, 3), (0.001, 3), "divisor"),
        ("LESS", (0, 1), (0, 1), None),
        ("LESS", (0, 0.1), (0, 0.1), "range"),
        ("LESS", (0, 1), (0, 300), "range"),
    ],
)
def test_some_kernels_are_refused_for_some_values(kind, left, right, reason):
    op = operator(kind)
    bounds = dict(zip(op.operands + op.outputs, (left, right, (0, 6)), strict=True))
    refusal = TARGETS["litert"].refusal(op, "int8", bounds.get)
    assert reason in refusal if reason else refusal is None


def conversions():
    for name in ("litert", "tflite-micro", "onert"):
        for pair in itertools.product(("float32", "int8", "uint8", "int16"), repeat=2):
            if TARGETS[name].can_convert(*pair):
                yield name, *pair


@pytest.mark.parametrize(("target", "source", "result"), list(conversions()))
def test_claimed_conversion_keeps_the_values(target, source, result):
    model, arrays = build(lambda b: b.op("DEQUANTIZE" if result == "float32" else "QUANTIZE", [b.x()]))
    for tensor, dtype, peak in zip(model.graphs[0].tensors, (source, result), (3.1, 4.0), strict=True):
        if dtype != "float32":
            low, high = code_range(dtype)
            tensor.dtype = dtype
            tensor.quantization = Quantization.per_tensor(2 * peak / (high - low), int(np.ceil((low + high) / 2)))
    assert sqnr(arrays, outputs(model, arrays, target)) > 38
