"""Each runtime's integer RSQRT, element by element.

Every rule takes the input's steps above its zero point (int64), the input's and the output's scale (float32) and the
output's zero point, and gives a code that is not yet limited to the type.
"""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from qtool.numerics.arrays import INT32_MAX, Array
from qtool.numerics.requantization import quantize_multiplier
from qtool.numerics.rounding import high_multiply, round_away, saturate_int32, shift_ties_away, shift_ties_up
from qtool.numerics.scaling import round_twice

Rule = Callable[[Array, Array, Array, Array], Array]

# TFLite keeps this many fraction bits of 1 / sqrt(steps) before it applies the scales.
FRACTION_BITS = 20


def inverse_sqrt_multiplier(x: Array) -> tuple[Array, Array]:
    """TFLite's GetInvSqrtQuantizedMultiplierExp: (multiplier, left_shift), by five Newton steps in Q3.28."""
    usable = np.maximum(x.astype(np.int64), 2)
    pairs = (29 - np.frexp(usable)[1].astype(np.int64)) // 2  # Of bits, to bring x within 2**27 .. 2**29.
    normal = np.where(pairs < 0, usable >> 2, usable << 2 * np.maximum(pairs, 0))
    half, estimate = shift_ties_away(normal >> 1, 1), np.full(x.shape, 2**28)
    for _ in range(5):
        cube = saturate_int32(64 * high_multiply(high_multiply(estimate, estimate), estimate))
        estimate = saturate_int32(8 * (high_multiply(3 * 2**27, estimate) - high_multiply(half, cube)))
    estimate, left_shift = high_multiply(estimate, 1518500250), pairs - 11  # sqrt(2) / 2 in Q31.
    multiplier = estimate << np.maximum(left_shift, 0)
    return np.where(x <= 1, INT32_MAX, multiplier), np.where(x <= 1, 0, np.minimum(left_shift, 0))


@functools.cache
def _inverse_roots() -> Array:
    """1 / sqrt(steps) with FRACTION_BITS, for every step count that int16 has."""
    multiplier, left_shift = inverse_sqrt_multiplier(np.arange(2**15))
    return round_twice(multiplier, 31 - left_shift - FRACTION_BITS)["shift"]


def _fixed_point(steps: Array, denominator: Array, zero_point: Array) -> Array:
    real = np.minimum(1 / denominator.astype(np.float64), 2.0**64)  # Finite, and saturates all the same.
    multiplier, left_shift = (np.asarray(part, np.int64) for part in quantize_multiplier(real))
    scaled = round_twice(_inverse_roots()[np.maximum(steps, 0)] * multiplier, 31 - left_shift + FRACTION_BITS)["shift"]
    return np.where(steps == 0, INT32_MAX, scaled + zero_point)


def litert_int8(steps: Array, input_scale: Array, output_scale: Array, zero_point: Array) -> Array:
    return _fixed_point(steps, np.sqrt(input_scale) * output_scale, zero_point)


def tflite_micro(steps: Array, input_scale: Array, output_scale: Array, zero_point: Array) -> Array:
    return _fixed_point(steps, np.sqrt(input_scale, dtype=np.float64) * output_scale, zero_point)


def onert_micro(steps: Array, input_scale: Array, output_scale: Array, zero_point: Array) -> Array:
    """In float32, and truncated rather than rounded. A negative input gives the lowest code."""
    real = 1 / np.sqrt(steps.astype(np.float32) * input_scale)
    return np.where(steps < 0, -np.inf, np.trunc(real / output_scale + zero_point.astype(np.float32)))


def exact(steps: Array, input_scale: Array, output_scale: Array, zero_point: Array) -> Array:
    """In float64, with ties away from zero."""
    return np.asarray(round_away(1 / (np.sqrt(steps * input_scale.astype(np.float64)) * output_scale)) + zero_point)


def litert_int16(steps: Array, input_scale: Array, output_scale: Array, zero_point: Array) -> Array:
    """Interpolates in a float32 table of 513 entries, each moved by half the error at the middle of its interval."""
    start, end = input_scale * -32768, input_scale * 32767
    spacing = (end - start) / 512
    codes_per_unit = 65536 / (output_scale * 32767 - output_scale * -32768)

    def code_at(x: Array) -> Array:
        return np.asarray(np.where(x <= 0, 32767 * output_scale, 1 / np.sqrt(x)) * codes_per_unit)

    def entry(index: Array) -> Array:
        here, following = (start + (index + more).astype(np.float32) * spacing for more in (0, 1))
        value = round_away(code_at(here))
        error = round_away((code_at(following) + value) / 2) - round_away(code_at(here + spacing / 2))
        value = np.where(index == 512, round_away(code_at(end)), value - round_away(error / 2))
        return np.asarray(np.clip(np.nan_to_num(value, nan=32767), -32768, 32767), np.int64)

    index = 256 + (steps >> 7)
    base = entry(index)
    return np.asarray(base + shift_ties_up((entry(index + 1) - base) * (steps & 127), 7))


RULES: dict[tuple[str, str], Rule] = {
    ("litert", "int8"): litert_int8,
    ("litert", "int16"): litert_int16,
    ("tflite-micro", "int8"): tflite_micro,
    ("tflite-micro", "int16"): tflite_micro,
    ("onert-micro", "int8"): onert_micro,
    ("exact", "int8"): exact,
    ("exact", "int16"): exact,
}
