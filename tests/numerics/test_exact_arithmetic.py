"""Each rule against Python's exact integers and fractions, written apart from the product's code."""

import math
from fractions import Fraction

import numpy as np
import pytest

from qtool import numerics as qn
from qtool.numerics.arrays import LIMITS
from qtool.numerics.requantization import ROUNDINGS
from tests.kernels.battery import scales, whole

pytestmark = pytest.mark.usefixtures("every_path")
HALF, COUNT = Fraction(1, 2), 300


def up(x):
    return math.floor(x + HALF)


def away(x):
    return up(x) if x >= 0 else -up(-x)


def clamp(x, dtype):
    return min(max(x, LIMITS[dtype][0]), LIMITS[dtype][1])


def power(exponent):
    return Fraction(2) ** exponent


def single_precision(x):
    return Fraction(float(np.float32(x)))


def twice(x, multiplier, left_shift, second=away):
    return second(up(x * multiplier * power(max(left_shift, 0) - 31)) * power(min(left_shift, 0)))


def scaled(rounding, x, scale):
    multiplier, shift = qn.quantize_multiplier(scale)
    return {
        "double": lambda: twice(x, multiplier, shift),
        "up-up": lambda: twice(x, multiplier, shift, up),
        "single": lambda: up(x * multiplier * power(shift - 31)),
        "wide": lambda: up(x * min(up(multiplier * power(-16)), 32767) * power(shift - 15)),
        "float64": lambda: away(Fraction(x * scale)),
        "precise": lambda: away(x * single_precision(scale)),
        "rndnu": lambda: up(x * single_precision(scale)),
        "fp32": lambda: round(float(np.float32(x) * np.float32(scale))),
    }[rounding]()


@pytest.mark.parametrize("rounding", ROUNDINGS)
@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "int32"])
def test_requantize(rounding, dtype):
    random, bits = np.random.default_rng(0), min(ROUNDINGS[rounding].accumulator_bits, 48)
    scale = np.concatenate([scales(random, (COUNT // 10,)) for _ in range(10)])
    in_range = np.clip(random.uniform(-130, 130, COUNT) / scale, -(2 ** (bits - 2)), 2 ** (bits - 2)).astype(np.int64)
    acc, bias = np.stack([in_range, whole(random, (COUNT,), "int64", bits)]), random.integers(-3, 3, COUNT)
    limit = 2 ** (ROUNDINGS[rounding].accumulator_bits - 1)
    expected = [
        [clamp(scaled(rounding, x, s) + 5, dtype) for x, s in zip(row, scale.tolist(), strict=True)]
        for row in np.clip(acc.astype(object) + bias, -limit, limit - 1)
    ]
    assert qn.requantize(acc, scale, 5, dtype, rounding, bias).tolist() == expected


def test_wide_tells_a_tie_from_a_product_that_float64_would_round_to_one():
    multiplier, shift = 32765, 46
    products = ((2 * code + 1 << shift - 1) + nudge for code in range(-32768, 32767) for nudge in (-1, 0, 1))
    acc = [product // multiplier for product in products if product % multiplier == 0]
    expected = [up(x * multiplier * power(-shift)) for x in acc]
    assert expected != [up(Fraction(x * multiplier * 2.0**-shift)) for x in acc]
    assert qn.requantize(acc, multiplier * 2.0**-shift, 0, "int16", "wide").tolist() == expected
    assert 1 - np.float64(2**-60) == 1, "the thread rounds to nearest again"


@pytest.mark.parametrize("rounding", ["wide", "float64"])
@pytest.mark.parametrize("bits", [31, 47, 49, 50, 51, 52, 62])
def test_tiny_scales_with_the_largest_accumulators(rounding, bits):
    acc, limit = [-(2**bits) - 1, -(2**bits), 2**bits - 1, 2**bits], 2 ** (ROUNDINGS[rounding].accumulator_bits - 1)
    for scale in (1.1 * 2.0**exponent for exponent in range(-50, -28)):
        for bias, zero_point in [(0, 0), (2**47, -30000), (-(2**47), 30000)]:
            totals = [min(max(x + bias, -limit), limit - 1) for x in acc]
            expected = [clamp(scaled(rounding, x, scale) + zero_point, "int16") for x in totals]
            assert qn.requantize(acc, scale, zero_point, "int16", rounding, bias).tolist() == expected


@pytest.mark.parametrize(
    ("kind", "dtype"), [("fixedpoint", "int8"), ("fixedpoint", "int16"), ("scale", "uint8"), ("scale", "int8")]
)
def test_output_stage_saturates_where_arms_wraps(kind, dtype):
    random, offset = np.random.default_rng(1), 0 if dtype == "int16" else 7
    for _ in range(8):
        acc, bias, multiplier = (whole(random, (COUNT,), "int32") for _ in range(3))
        multiplier, shift = np.maximum(multiplier, 1 - 2**31), random.integers(-35, 66, COUNT)
        expected = []
        for x, b, m, n in zip(acc.tolist(), bias.tolist(), multiplier.tolist(), shift.tolist(), strict=True):
            if kind == "scale":
                expected.append(clamp(math.floor(clamp(x + b + offset, "int32") * m * power(-n)), dtype))
            else:
                expected.append(clamp(twice(clamp(x + b, "int32"), m, -n) + offset, dtype))
        assert qn.OutputStage(kind, multiplier, shift, offset, dtype).run(acc, bias).tolist() == expected


def test_the_float_stage_rounds_after_the_offset():
    stage = qn.OutputStage.from_scale(0.5, offset=10, bounds=(-100, 100), kind="float")
    assert stage.run([[-1, -21], [-23, 2**31 - 1]], bias=[0, 0]).tolist() == [[10, -1], [-2, 100]]


def test_quantize_multiplier_is_the_nearest_q31_number():
    for real in [*2 ** np.random.default_rng(2).uniform(-31, 31, COUNT), 1 - 2**-40, 0.5]:
        multiplier, shift = qn.quantize_multiplier(real)
        assert 2**30 <= multiplier < 2**31
        assert abs(Fraction(real) * power(31 - shift) - multiplier) <= HALF
    assert qn.quantize_multiplier(2**-33) == qn.quantize_multiplier(0) == (0, 0)


def test_quantize_rounds_ties_and_saturates():
    x, params = [0.49999997, 0.5, 1.5, 2.5, -2.5, 1e30, -np.inf, np.nan], qn.QuantParams(1, 3)
    assert qn.quantize(x, params).tolist() == [3, 4, 5, 6, 0, 127, -128, 3]
    assert qn.quantize(x, params, "even", bounds=(-8, 7)).tolist() == [3, 3, 5, 5, 1, 7, -8, 3]


@pytest.mark.parametrize("axis", [0, 1, 2, None])
def test_each_channel_uses_its_own_parameters(axis):
    x = np.random.default_rng(3).normal(size=(3, 5, 37)).astype(np.float32)
    channels = np.moveaxis(x, -1 if axis is None else axis, 0)
    params = qn.choose_params(channels.min((1, 2)), channels.max((1, 2)), axis=axis)
    codes = qn.quantize(x, params)
    each = (np.moveaxis(array, -1 if axis is None else axis, 0) for array in (codes, qn.dequantize(codes, params)))
    for values, code, real, scale, zero in zip(channels, *each, params.scale, params.zero_point, strict=True):
        assert code.tolist() == qn.quantize(values, qn.QuantParams(scale, zero)).tolist()
        assert real.tolist() == ((code - np.float32(zero)) * scale).tolist()
        assert np.abs(real - values).max() <= 0.501 * scale


@pytest.mark.parametrize(
    ("options", "scale", "zero_point"),
    [
        ({}, 4 / 255, -64),
        ({"dtype": "uint8"}, 4 / 255, 64),
        ({"narrow": True}, 4 / 254, -64),
        ({"symmetric": True}, 3 / 127, 0),
        ({"symmetric": True, "dtype": "int4"}, 3 / 7, 0),
        ({"scheme": "xnnpack"}, 4 / 255, -64),
        ({"scheme": "tflite-legacy"}, 4 / 255, -64),
        ({"scheme": "one", "dtype": "uint8"}, 4 / 255, 64),
        ({"scheme": "one", "dtype": "int16"}, 3 / 32767, 0),
    ],
)
def test_parameters_for_minus_one_to_three(options, scale, zero_point):
    params = qn.choose_params(-1, 3, **options)
    assert (params.scale, params.zero_point) == (np.float32(scale), zero_point)
    if "narrow" not in options:
        codes, chosen = qn.quantize_tensor([-1, 0, 0.7, 3], **options)
        assert chosen == params
        assert qn.dequantize(codes, params) == pytest.approx([-1, 0, 0.7, 3], abs=0.51 * scale)


@pytest.mark.parametrize(("source", "steps"), [("float32", 0.51), ("float16", 0.8), ("bfloat16", 2)])
def test_rows_come_back_within_the_sources_precision(source, steps):
    x = np.random.default_rng(4).normal(size=(2, 3, 50)) * [[1], [10], [100]]
    codes, params = qn.quantize_rows(x, source=source)
    assert (np.abs(qn.dequantize(codes, params) - x).max(-1) <= steps * params.scale).all()
    assert qn.quantize_rows(x, "uint8", source)[0].tolist() == (codes + np.int16(128)).tolist()


def test_degenerate_rows():
    codes, params = qn.quantize_rows([[0, 0], [0, 1e-40], [-np.inf, 1], [np.nan, 1]])
    assert codes.tolist() == [[127, 127], [-128, 127], [-128, 127], [-128, -128]]
    np.testing.assert_array_equal(params.scale, [1, 0, np.inf, np.nan])


def test_saturate():
    x = [np.nan, np.inf, -np.inf, 2.5, 3.5, -0.5, 300, 2**31]
    assert qn.saturate(x, "uint8").tolist() == [0, 255, 0, 2, 4, 0, 255, 255]
    assert qn.saturate(x, "int32").tolist() == [0, 2147483520, -(2**31), 2, 4, 0, 300, 2147483520]
    assert qn.saturate([2**31 - 1, 2**62, -(2**62)], "int32").tolist() == [2**31 - 1, 2**31 - 1, -(2**31)]
    assert qn.saturate(np.uint8([200, 5]), "int8").tolist() == [127, 5]
    assert qn.saturate([65519, 65520, 2049, 2**-25], "float16").tolist() == [65504, np.inf, 2048, 0]
    assert qn.saturate([257, 259, 1e-39], "bfloat16").tolist() == [256, 260, 0]


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_exact_rsqrt_is_the_nearest_code(dtype):
    inputs, outputs = qn.QuantParams(0.013, 0, dtype), qn.QuantParams(9 / LIMITS[dtype][1], 0, dtype)
    codes = np.arange(1, LIMITS[dtype][1], LIMITS[dtype][1] // 127)
    for code, result in zip(codes.tolist(), qn.rsqrt(codes, inputs, outputs, "exact").tolist(), strict=True):
        square = 1 / (code * single_precision(inputs.scale) * single_precision(outputs.scale) ** 2)
        assert (result - HALF) ** 2 <= square < (result + HALF) ** 2


def test_onert_micro_truncates_and_takes_negative_inputs():
    params = qn.QuantParams(1), qn.QuantParams(0.01)
    assert qn.rsqrt([-1, 0, 2, 3], *params, "onert-micro").tolist() == [-128, 127, 70, 57]
    assert qn.rsqrt([0, 2, 3], *params, "litert").tolist() == [127, 71, 58]


@pytest.mark.parametrize(("dtype", "channels"), [("int8", 1), ("int8", 3), ("int16", 2)])
def test_rsqrt_by_table_equals_rsqrt_of_each_channel_alone(dtype, channels):
    codes = np.random.default_rng(5).integers(0, LIMITS[dtype][1], (256 ** np.dtype(dtype).itemsize, channels), dtype)
    scale = np.linspace(0.01, 0.03, channels)
    results = qn.rsqrt(codes, qn.QuantParams(scale, 0, dtype), qn.QuantParams(0.02, 0, dtype))
    along_rows = qn.rsqrt(codes.T, qn.QuantParams(scale, 0, dtype, axis=0), qn.QuantParams(0.02, 0, dtype))
    assert (results == along_rows.T).all()
    for c in range(channels):
        alone = qn.rsqrt(codes[:200, c], qn.QuantParams(scale[c], 0, dtype), qn.QuantParams(0.02, 0, dtype))
        assert results[:200, c].tolist() == alone.tolist()
