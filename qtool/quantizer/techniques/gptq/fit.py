"""Finds new weights and biases, from what is known about the layers' inputs."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from qtool.model import Array, Operator, Quantization, Tensor
from qtool.numerics.statistics import row_min_max
from qtool.quantizer.options.choices import STATIC
from qtool.quantizer.options.efforts import FitBudget
from qtool.quantizer.plan import weights
from qtool.quantizer.plan.encodings import FLOAT
from qtool.quantizer.plan.planner import Plan, Slot, with_room_for_biases
from qtool.quantizer.techniques.gptq import patches, rounding
from qtool.quantizer.techniques.gptq.moments import Moments
from qtool.transforms import layers
from qtool.workers import map_in_order, threads_for

_TIED_DAMPING = 0.5  # of the median variance; more favours the lookup, and less the layer
_OUTPUTS_AT_ONCE = 192  # for one thread to round; fewer make the products less efficient
_MIN_SPREAD = 4  # codes, as a standard deviation
_MAX_MULTIPLIER = 200  # XNNPACK refuses 256, and a scale may yet be stretched
_STRETCHES = {"int4": (0.85, 1.2), "int8": (1.0, 1.2)}
_SEARCH_PRODUCTS = 2e5  # for each layer, times the square of the budget's scales
_SEARCH_WEIGHTS = 1 << 21  # all scales are tried at once, and each weight then takes some 40 bytes


def can_refit(plan: Plan, users: Sequence[Slot], budget: FitBudget) -> bool:
    """Whether these shared weights may get new codes and scales. If not, only the biases are corrected."""
    shapes = {patches.grouped_shape(op) for op, _ in users if layers.is_layer(op)}
    # Such as an LSTM, whose other constants follow from these scales.
    is_tied_to_scales = any(plan.precision_of(op) in STATIC and not layers.is_layer(op) for op, _ in users)
    return len(shapes) == 1 and shapes.pop()[2] <= budget.columns and not is_tied_to_scales


def corrected_bias(op: Operator, plan: Plan, stored: Tensor, moments: Moments | None) -> Tensor:
    """The bias to go with the `stored` weights, less the mean error if that was measured."""
    bias, precision = layers.bias_of(op), plan.precision_of(op)
    assert bias is not None
    values = bias.real()
    if moments:
        shift = moments.aimed_mean - (patches.grouped(op, stored.real()) @ moments.mean[:, :, None])[:, :, 0]
        values = values + shift.reshape(-1) * moments.rows / (moments.rows + 1)  # from a few rows, it is mostly noise
    if precision in STATIC and stored.quantization:
        return weights.quantized_bias(bias, values, plan.input_scale(op), stored.quantization, precision)
    return layers.with_values(bias, values)


def fit_weights(
    plan: Plan, users: Sequence[Slot], moments: Moments, budget: FitBudget, regress: bool, threads: int
) -> Tensor:
    """New codes and scales for these shared weights. With `regress`, they also correct earlier layers' errors."""
    ops = [op for op, _ in users if layers.is_layer(op)]
    op = ops[0]
    tensor, form = layers.weights_of(op), plan.weight_forms[op, layers.role_of(op).position]
    fitted = patches.grouped(op, tensor.real())
    covariance = np.asarray(sum(half.covariance for half in moments.halves))
    variances = np.einsum("gii->gi", covariance)
    step = min(plan.reads.get((each, layers.input_position(each)), FLOAT).scale for each in ops)
    if is_tied := len(ops) < len(users):  # a lookup in a tied table needs every weight close to its own value
        variances += _TIED_DAMPING * np.median(variances)
    # An input that spreads less has its range from a rare event, which a fit to the rest would shrink.
    regress = regress and not is_tied and variances.max() >= (_MIN_SPREAD * step) ** 2
    damped = rounding.damped_for_rounding(covariance, moments.rows)
    jobs: list[Callable[[], Any]] = [
        partial(rounding.refit, fitted, moments.halves if regress else [], moments.rows, threads),
        partial(rounding.feedback_for, damped),
    ]
    fitted, feedback = map_in_order(operator.call, jobs, threads_for(damped.size * damped.shape[1] / 2, threads))
    params = with_room_for_biases(plan, users, _params(ops, plan, fitted, variances))
    tries = int(min(budget.scales, budget.scales**2 * _SEARCH_PRODUCTS // (fitted.size * fitted.shape[2])))
    tries = min(tries, _SEARCH_WEIGHTS // fitted.size)
    if tries > 1 and form.per_channel and form.dtype in _STRETCHES:
        stretches = np.linspace(*_STRETCHES[form.dtype], tries, dtype=np.float32)
        scales, limits = params.scale.reshape(fitted.shape[:2]), weights.weight_bounds(form.dtype)
        codes, chosen = rounding.round_on_best_scales(fitted, scales, stretches, limits, damped, feedback)
        params = params._replace(scale=(scales * chosen).reshape(-1))
        return weights.with_codes(tensor, patches.ungrouped(op, codes), form.dtype, params)
    if form.block_size:
        scales, zero_points = patches.grouped(op, params.spread(tensor.shape)[0]), np.zeros((1, 1), np.float32)
    else:
        per_output = (np.broadcast_to(part, layers.output_channels(op)) for part in params[:2])
        scales, zero_points = (part.astype(np.float32).reshape(*fitted.shape[:2]) for part in per_output)
        scales = scales[:, :, None]
    first, last = weights.weight_bounds(form.dtype)
    zero_points = np.broadcast_to(zero_points, fitted.shape[:2])

    def rounded(part: slice) -> Array:
        bounds = first - zero_points[:, part], last - zero_points[:, part]
        return rounding.round_columns(fitted[:, part] / scales[:, part], scales[:, part], bounds, feedback)

    parts = [slice(start, start + _OUTPUTS_AT_ONCE) for start in range(0, fitted.shape[1], _OUTPUTS_AT_ONCE)]
    codes = np.concatenate(map_in_order(rounded, parts, threads_for(fitted.size * fitted.shape[2], threads)), axis=1)
    return weights.with_codes(tensor, patches.ungrouped(op, codes + zero_points[:, :, None]), form.dtype, params)


def _params(ops: list[Operator], plan: Plan, fitted: Array, variances: Array) -> Quantization:
    op, role = ops[0], layers.role_of(ops[0])
    form = plan.weight_forms[op, role.position]
    length = form.block_size or (fitted.shape[2] if form.per_channel else fitted.size)
    rows = np.ascontiguousarray(fitted).reshape(-1, length)
    scale, zero_point = weights.scales_for(*row_min_max(rows), form)
    if form.dtype == "int4":
        importance = np.broadcast_to(variances[:, None, :].astype(np.float32), fitted.shape).reshape(rows.shape)
        scale = scale * weights.best_shrinks(rows, scale, form, importance)
    for user in ops:
        if plan.precision_of(user) in STATIC:
            scale = np.minimum(scale, _MAX_MULTIPLIER * plan.encodings[user.outputs[0]].scale / plan.input_scale(user))
    return weights.as_params(scale, zero_point, form, role.axis(op), layers.weights_of(op).shape)
