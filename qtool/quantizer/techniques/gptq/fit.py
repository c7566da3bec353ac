"""Finds one layer's new weights and bias, from what is known about its input."""

from __future__ import annotations

import numpy as np

from qtool.model import Array, Operator, Quantization, Tensor
from qtool.numerics.statistics import row_min_max
from qtool.quantizer.options.choices import STATIC
from qtool.quantizer.options.efforts import FitBudget
from qtool.quantizer.plan import weights
from qtool.quantizer.plan.encodings import FLOAT
from qtool.quantizer.plan.planner import Plan
from qtool.quantizer.techniques.gptq import patches, rounding
from qtool.quantizer.techniques.gptq.moments import LayerInputs, Moments, measure
from qtool.transforms import layers

_MIN_SPREAD = 4  # codes, as a standard deviation
_MAX_MULTIPLIER = 200  # XNNPACK refuses 256, and a scale may yet be stretched
_STRETCHES = {"int4": (0.85, 1.2), "int8": (1.0, 1.2)}
_SEARCH_PRODUCTS = 2e5  # for each layer, times the square of the budget's scales


def fit_layer(
    op: Operator, plan: Plan, inputs: LayerInputs, budget: FitBudget, shared: bool, threads: int
) -> dict[int, Tensor]:
    """The new constants, by position."""
    role, bias, precision = layers.role_of(op), layers.bias_of(op), plan.precision_of(op)
    assert bias is not None
    assert role.bias is not None
    original = patches.grouped(op, layers.weights_of(op).real())
    groups, _, columns = original.shape
    full = columns <= budget.columns and not shared
    rows = min(budget.rows_per_column * max(columns, 96 if groups > 1 else 256), budget.rows)
    moments = measure(op, original, inputs, rows, full, threads)
    if moments is None:
        return {}
    stored = (
        _fitted_weights(op, plan, original, moments, budget, threads) if full else plan.constants[op, role.position]
    )
    shift = ((original - patches.grouped(op, stored.real())) @ moments.mean[:, :, None])[:, :, 0] + moments.error_mean
    # From a few rows, the mean is mostly their own noise.
    corrected = bias.real() + shift.reshape(-1) * moments.rows / (moments.rows + 1)
    if precision in STATIC and stored.quantization:
        input_scale = plan.reads[op, layers.input_position(op)].scale
        new_bias = weights.quantized_bias(bias, corrected, input_scale, stored.quantization, precision)
    else:
        new_bias = layers.with_values(bias, corrected)
    return {role.position: stored, role.bias: new_bias}


def _fitted_weights(
    op: Operator, plan: Plan, original: Array, moments: Moments, budget: FitBudget, threads: int
) -> Tensor:
    covariance = np.sum([half.covariance for half in moments.halves], axis=0)
    tensor, form = layers.weights_of(op), plan.weight_forms[op, layers.role_of(op).position]
    # An input that spans only a few codes has its range from a rare event, which a fit to the rest would shrink.
    step = plan.reads.get((op, layers.input_position(op)), FLOAT).scale
    buried = np.einsum("gii->gi", covariance).max() < (_MIN_SPREAD * step) ** 2
    fitted = original if buried else rounding.refit(original, moments.halves, moments.rows, threads)
    params = _params(op, plan, fitted, np.einsum("gii->gi", covariance))
    tries = int(min(budget.scales, budget.scales**2 * _SEARCH_PRODUCTS // (fitted.size * fitted.shape[2])))
    if tries > 1 and form.per_channel and form.dtype in _STRETCHES:
        stretches = np.linspace(*_STRETCHES[form.dtype], tries, dtype=np.float32)
        scales, limits = params.scale.reshape(fitted.shape[:2]), weights.weight_bounds(form.dtype)
        codes, chosen = rounding.round_on_best_scales(fitted, scales, stretches, limits, covariance, moments.rows)
        params = params._replace(scale=(scales * chosen).reshape(-1))
        return weights.with_codes(tensor, patches.ungrouped(op, codes), form.dtype, params)
    if form.block_size:
        scales, zero_points = patches.grouped(op, params.spread(tensor.shape)[0]), np.zeros((1, 1), np.float32)
    else:
        per_output = (np.broadcast_to(part, layers.output_channels(op)) for part in params[:2])
        scales, zero_points = (part.astype(np.float32).reshape(*original.shape[:2]) for part in per_output)
        scales = scales[:, :, None]
    first, last = weights.weight_bounds(form.dtype)
    bounds = first - zero_points, last - zero_points
    codes = rounding.round_with_feedback(fitted / scales, scales, bounds, covariance, moments.rows)
    return weights.with_codes(tensor, patches.ungrouped(op, codes + zero_points[:, :, None]), form.dtype, params)


def _params(op: Operator, plan: Plan, fitted: Array, variances: Array) -> Quantization:
    role, bias, precision = layers.role_of(op), layers.bias_of(op), plan.precision_of(op)
    form = plan.weight_forms[op, role.position]
    length = form.block_size or (fitted.shape[2] if form.per_channel else fitted.size)
    rows = np.ascontiguousarray(fitted).reshape(-1, length)
    scale, zero_point = weights.scales_for(*row_min_max(rows), form)
    if form.dtype == "int4":
        importance = np.broadcast_to(variances[:, None, :].astype(np.float32), fitted.shape).reshape(rows.shape)
        scale = scale * weights.best_shrinks(rows, scale, form, importance)
    if precision not in STATIC or bias is None:
        return weights.as_params(scale, zero_point, form, role.axis(op), layers.weights_of(op).shape)
    input_scale = plan.reads[op, layers.input_position(op)].scale
    scale = np.minimum(scale, _MAX_MULTIPLIER * plan.encodings[op.outputs[0]].scale / input_scale)
    params = weights.as_params(scale, zero_point, form, role.axis(op), layers.weights_of(op).shape)
    return weights.with_room_for_bias(params, bias.real(), input_scale, precision)
