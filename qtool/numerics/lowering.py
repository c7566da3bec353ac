"""Runs a Scaling: on NumPy, or restated in the steps of kernels/c/requantize.h and requantize_f64.h."""

from __future__ import annotations

import numpy as np
from numpy.typing import DTypeLike

from qtool import kernels
from qtool.kernels import launch
from qtool.numerics.arrays import INT32_MIN, Array, contiguous, kernel_output
from qtool.numerics.rounding import saturate_int32
from qtool.numerics.scaling import ONE_ROUNDING, TWO_ROUNDINGS, Scaling

# A scaled value of this size saturates every output that the kernels take, whatever the offset.
SATURATING = 2**20
LARGEST_OFFSET = 2**16
# The float64 kernels hold a sum of accumulator and bias exactly up to this size.
EXACT_SUM = 2**49

Lowered = tuple[str, list[Array]]


def apply(scaling: Scaling, accumulators: Array, bias: Array, out: Array) -> Array:
    lowered = _lower(scaling, accumulators, bias) if kernels.enabled() and out.itemsize <= 2 and out.size else None
    if lowered is None:
        out[...] = scaling.steps(accumulators, bias)["clamp"]
        return out
    kernel, parameters = lowered
    accumulators = contiguous(accumulators, np.int64 if accumulators.itemsize == 8 else np.int32)
    with kernel_output(out, accumulators) as codes:
        launch.by_element(f"requantize_{kernel}", accumulators, codes, parameters)
    return out


def _lower(scaling: Scaling, accumulators: Array, bias: Array) -> Lowered | None:
    """The kernel and its parameters, or None for values that no model has and the kernels leave out."""
    if abs(scaling.offset) > LARGEST_OFFSET or (scaling.multiplier == INT32_MIN).any():
        return None
    if scaling.accumulator_bits > 32:
        return _lower_to_float64(scaling, accumulators, bias)
    if scaling.rule in ONE_ROUNDING or scaling.rule in TWO_ROUNDINGS:
        return _lower_fixed_point(scaling, bias)
    if scaling.rule == "fp32":
        ends = [*_output_limits(scaling, np.float32)[:2], np.array(scaling.offset, np.int32)]
    else:
        ends = [np.array(value, np.float32) for value in (*scaling.bounds, scaling.offset)]
    return scaling.rule, [*ends, *_input_limits(np.array(2**31), bias), scaling.multiplier]


def _lower_fixed_point(scaling: Scaling, bias: Array) -> Lowered:
    """As ((x << left) * multiplier / 2**31) >> right, with the largest multiplier that changes no result."""
    spare_bits = 31 - np.frexp(scaling.multiplier)[1].astype(np.int64)
    if scaling.rule in TWO_ROUNDINGS:  # The first rounding must stay where it is.
        spare_bits = np.clip(31 - scaling.shift, 0, spare_bits)
    multiplier, right = scaling.multiplier << spare_bits, scaling.shift + spare_bits - 31
    least_right = 1 if scaling.rule in ("ties_up", "ties_away") else 0
    left = np.clip(least_right - right, 0, SATURATING.bit_length() + 1)
    if scaling.rule != "floor":  # Less than a half is left, which rounds to zero.
        multiplier = np.where(right > 31, 0, multiplier)
    steps = [np.asarray(values, np.int32) for values in (multiplier, np.clip(right, least_right, 31), left)]
    return scaling.rule, [*_output_limits(scaling, np.int32), *_input_limits(2**31 >> left, bias), *steps]


def _lower_to_float64(scaling: Scaling, accumulators: Array, bias: Array) -> Lowered | None:
    """None if a factor is so small that the output depends on sums that the rule limits or the kernels lose."""
    factor = np.minimum(scaling.factor(), SATURATING)
    limits = _output_limits(scaling, np.int32)
    exact = min(EXACT_SUM, 1 << scaling.accumulator_bits - 1)
    unsaturated = (factor > 0) & (factor * exact < max(-limits[0], limits[1]))
    if unsaturated.any() and max(-int(accumulators.min()), int(accumulators.max())) + int(abs(bias).max()) >= exact:
        return None
    kernel = "f64_away" if scaling.rule == "float64" else "f64_up"
    return kernel, [*limits, bias.astype(np.float64), np.asarray(2 * factor)]


def _input_limits(reach: Array, bias: Array) -> list[Array]:
    """(low, high, addend), so that clamp(x, low, high) + addend is x + bias limited to -reach .. reach - 1."""
    low, high = saturate_int32(-reach - bias), saturate_int32(reach - 1 - bias)
    addend = np.clip(low + bias, -reach, reach - 1) - low  # It may wrap in int32, and so does the kernel's sum.
    return [np.asarray(values).astype(np.int32) for values in (low, high, addend)]


def _output_limits(scaling: Scaling, dtype: DTypeLike) -> list[Array]:
    """The bounds before the offset is added, and the offset."""
    low, high = scaling.bounds
    return [np.array(value, dtype) for value in (low - scaling.offset, high - scaling.offset, scaling.offset)]
