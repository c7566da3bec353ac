"""One-operator models on the real runtimes."""

import platform

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

from qtool import numerics as qn
from qtool.errors import UsageError
from qtool.numerics.arrays import LIMITS
from tests.support.litert import RESOLVERS
from tests.support.one_operator import fully_connected, one_operator, quantized

equal = np.testing.assert_array_equal
on_x86 = pytest.mark.skipif(platform.machine() not in ("x86_64", "AMD64"), reason="the rule is known for x86-64 only")


def run(runtime, content, x):
    if runtime == "micro":
        interpreter = pytest.importorskip("tflite_micro").runtime.Interpreter.from_bytes(content, arena_size=1 << 20)
        interpreter.set_input(x, 0)
        interpreter.invoke()
        return interpreter.get_output(0)
    interpreter = Interpreter(model_content=content, experimental_op_resolver_type=RESOLVERS[runtime])
    interpreter.allocate_tensors()
    interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
    interpreter.invoke()
    return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])


@pytest.mark.parametrize(("runtime", "name"), [("builtin", "litert"), ("micro", "tflite-micro")])
@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_integer_rsqrt(runtime, name, dtype):
    random = np.random.default_rng(0)
    for _ in range(8):
        largest, symmetric = 10 ** random.uniform(-2, 2), dtype == "int16"
        inputs = qn.choose_params(-largest * random.choice([0, 0.2]), largest, dtype, symmetric=symmetric)
        outputs = qn.choose_params(0, (largest * random.uniform(0.001, 0.5)) ** -0.5, dtype, symmetric=symmetric)
        codes = np.arange(inputs.zero_point, LIMITS[dtype][1] + 1).astype(dtype)
        model = one_operator("RSQRT", quantized("x", codes.shape, inputs), quantized("y", codes.shape, outputs))
        equal(qn.rsqrt(codes, inputs, outputs, name), run(runtime, model, codes))


def test_a_negative_input_fails_here_as_in_litert():
    params, codes = qn.QuantParams(0.1, 4), np.int8([5, 3])
    with pytest.raises(RuntimeError, match="positive"):
        run("builtin", one_operator("RSQRT", quantized("x", (2,), params), quantized("y", (2,), params)), codes)
    with pytest.raises(UsageError, match=r"code 3 is below the zero point 4.*LiteRT fails"):
        qn.rsqrt(codes, params, params)


@pytest.mark.parametrize("runtime", ["builtin", "micro"])
def test_float_rsqrt(runtime):
    x = np.float32([0, -0.0, -1, np.inf, *10 ** np.random.default_rng(1).uniform(-30, 30, 500)])
    equal(qn.rsqrt(x), run(runtime, one_operator("RSQRT", quantized("x", x.shape), quantized("y", x.shape)), x))


@pytest.mark.parametrize(("runtime", "rounding"), [("reference", "away"), ("micro", "away"), ("xnnpack", "xnnpack")])
def test_quantize_and_dequantize(runtime, rounding):
    params = qn.QuantParams(0.037, -9)
    x = (np.arange(-600, 600) / 4 * params.scale).astype(np.float32)
    real, coded = quantized("x", x.shape), quantized("q", x.shape, params)
    codes = qn.quantize(x, params, rounding)
    equal(codes, run(runtime, one_operator("QUANTIZE", real, coded), x))
    equal(qn.dequantize(codes, params), run(runtime, one_operator("DEQUANTIZE", coded, real), codes))


@pytest.mark.parametrize(
    ("runtime", "dtype", "rounding"),
    [
        pytest.param("xnnpack", "int8", "fp32", marks=on_x86),
        pytest.param("builtin", "int8", "up-up", marks=on_x86),
        ("reference", "int8", "float64"),
        ("reference", "int16", "float64"),
        ("micro", "int8", "double"),
        ("micro", "int16", "wide"),
    ],
)
def test_fully_connected_uses_the_rule_in_the_docs(runtime, dtype, rounding):
    random, reach = np.random.default_rng(2), LIMITS[dtype][1]
    # Powers of two make ties, and input and output scales of 1 leave no doubt about how the three combine.
    scale = np.float32([*2.0 ** random.integers(-6, 0, 256), *random.uniform(0.001, 0.9, 256)])
    acc, zero_point = (random.uniform(-reach, reach, 512) / scale).astype(np.int64), 3 * (dtype == "int8")
    result = run(runtime, fully_connected(acc, scale, zero_point, dtype), np.zeros((1, 4), dtype))[0]
    equal(qn.requantize(acc, scale, zero_point, dtype, rounding), result)
    assert (qn.requantize(acc, scale, zero_point, dtype, "single") != result).any()
