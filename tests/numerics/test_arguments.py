"""Bad arguments get a UsageError that names the cause; odd but sound ones work."""

import numpy as np
import pytest

from qtool import numerics as qn
from qtool.errors import UsageError

UNIT, UNIT16 = qn.QuantParams(1), qn.QuantParams(1, 0, "int16")
STAGE = qn.OutputStage.from_scale(0.5)

REFUSED = [
    (lambda: qn.QuantParams(0), "positive and finite"),
    (lambda: qn.QuantParams([1, -1]), "positive and finite in float32, not -1"),
    (lambda: qn.QuantParams(1e-50), "positive and finite"),
    (lambda: qn.QuantParams(1, 128), "zero point 128 is outside int8"),
    (lambda: qn.QuantParams(1, 0.5), "not a whole number"),
    (lambda: qn.QuantParams([1, 2], [0, 0, 0]), "2 scales but 3 zero points"),
    (lambda: qn.QuantParams(1, 0, "float32"), "must be one of int8"),
    (lambda: qn.choose_params(2, 1), "lower end first"),
    (lambda: qn.choose_params(0, np.inf), "must be finite"),
    (lambda: qn.choose_params(0, 1, "int16", "xnnpack"), "int8, uint8"),
    (lambda: qn.quantize("text", UNIT), "array of numbers"),
    (lambda: qn.quantize([[1], [1, 2]], UNIT), "array of numbers"),
    (lambda: qn.quantize([1, 2, 3], qn.QuantParams([1, 2])), "2 entries, but the input has 3 channels"),
    (lambda: qn.quantize([1, 2], qn.QuantParams([1, 2], axis=3)), "no axis 3"),
    (lambda: qn.quantize([1], UNIT, out=np.zeros(1)), "writable int8 array"),
    (lambda: qn.quantize([1], UNIT, bounds=(0, 200)), "bound 200 is outside int8"),
    (lambda: qn.dequantize([128], UNIT), "code 128 is outside int8"),
    (lambda: qn.dequantize([np.nan], UNIT), "not a whole number"),
    (lambda: qn.quantize_rows(1.0), "not one number"),
    (lambda: qn.quantize_multiplier(np.nan), "finite"),
    (lambda: qn.requantize([2**31], 0.5), "accumulator 2147483648 is outside int32"),
    (lambda: qn.requantize([2**70], 0.5, rounding="wide"), "outside int64"),
    (lambda: qn.requantize([1], np.inf), "positive and finite"),
    (lambda: qn.requantize([1], 0.5, -1, "uint8"), "zero point -1 is outside uint8"),
    (lambda: qn.requantize([1], 0.5, bounds=(5, 4)), "lower bound 5 is above"),
    (lambda: qn.requantize([1], 0.5, rounding="wide", bias=[2**50]), "48 bits"),
    (lambda: qn.OutputStage("scale", 1, dtype="int16").validate([1]), "only int8 or uint8"),
    (lambda: qn.OutputStage("scale", 1, bounds=(0, 200)).validate([1]), "bounds within int8"),
    (lambda: qn.OutputStage("float", 0.5, 3).validate([1]), "no shift"),
    (lambda: qn.OutputStage().validate([1]), "needs a multiplier"),
    (lambda: STAGE.validate(np.float32([1])), "accumulator must be int32, not float32"),
    (lambda: STAGE.validate([1, 2], [1]), "each of the 2 channels"),
    (lambda: STAGE.validate([1, 2], [[1, 2]]), "one row"),
    (lambda: qn.rsqrt([1], UNIT), "both the input and the output"),
    (lambda: qn.rsqrt(np.int8([1])), "needs input_params"),
    (lambda: qn.rsqrt([1], UNIT, UNIT16), "both int8 or both int16"),
    (lambda: qn.rsqrt([1], UNIT16, qn.QuantParams(1, 1, "int16")), "zero points to be 0"),
    (lambda: qn.rsqrt([1], UNIT16, UNIT16, "onert-micro"), "no int16 rsqrt"),
    (lambda: qn.rsqrt([-1], UNIT, UNIT, "exact"), "no real rsqrt"),
]


@pytest.mark.parametrize(("call", "cause"), REFUSED, ids=[cause for _, cause in REFUSED])
def test_refusal(call, cause):
    with pytest.raises(UsageError, match=cause):
        call()


@pytest.mark.usefixtures("every_path")
@pytest.mark.parametrize(
    "call",
    [
        lambda x, **out: qn.quantize(x, UNIT, **out),
        lambda x, **out: qn.dequantize(x, UNIT, **out),
        lambda x, **out: qn.requantize(x, 0.5, **out),
        lambda x, **out: qn.requantize(x, 0.5, rounding="wide", **out),
        lambda x, **out: qn.requantize(x, 0.5, rounding="fp32", **out),
        lambda x, **out: STAGE.run(x, **out),
        lambda x, **out: qn.saturate(x, "bfloat16", **out),
        lambda x, **out: qn.saturate(x, "float16", **out),
        lambda x, **out: qn.rsqrt(x, **out),
        lambda x, **out: qn.rsqrt(x, UNIT16, UNIT16, **out),
    ],
)
def test_one_number_no_numbers_and_a_strided_destination(call):
    x = np.arange(40)
    expected = call(x)
    assert call(7).shape == ()
    assert call(7) == expected[7]
    assert call(x[:0].reshape(3, 0)).shape == (3, 0)
    out = np.zeros(80, expected.dtype)
    call(x, out=out[::2])
    assert (out[::2].tolist(), out[1::2].any()) == (expected.tolist(), False)


@pytest.mark.usefixtures("every_path")
def test_the_destination_may_overlap_the_input():
    x = np.arange(1, 102, dtype=np.float32)
    expected = qn.rsqrt(x[:-1])
    assert qn.rsqrt(x[:-1], out=x[1:]).tolist() == expected.tolist()


def test_a_range_of_only_zero_gets_a_usable_scale():
    assert qn.choose_params(0, 0) == qn.choose_params(0, 0, symmetric=True) == qn.QuantParams(1, 0)


def test_a_bound_outside_the_type_saturates_where_arms_would_wrap():
    assert qn.OutputStage.from_scale(1, bounds=(0, 2**31 - 1)).run([-5, 5, 500]).tolist() == [0, 5, 127]
