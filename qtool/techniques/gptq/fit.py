"""Puts a layer of the plan to the solver, and turns its answer into weights and a bias."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from qtool.model import Operator, Quantization, Tensor
from qtool.options.efforts import FitBudget
from qtool.plan import weights
from qtool.plan.encodings import FLOAT
from qtool.plan.planner import Plan, Slot, with_room_for_biases
from qtool.solvers.hessian import Hessian, refit
from qtool.solvers.solve import Scheme, solve
from qtool.targets.modes import STATIC
from qtool.transforms import layers
from qtool.workers import map_in_order, threads_for
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.moments import LayerInputs, Moments

_MIN_SPREAD = 4  # codes, as a standard deviation
_COARSE = 10**-3.6  # a quarter of the default's margin; where rounding cost less, a fit mostly gained under a decibel
_GLIMPSED_OUTPUTS = 64
_MAX_MULTIPLIER = 200  # XNNPACK refuses 256, and a scale may yet be stretched


def can_refit(plan: Plan, users: Sequence[Slot], budget: FitBudget) -> bool:
    """Whether these shared weights may get new codes and scales. If not, only the biases are corrected."""
    shapes = {patches.grouped_shape(op) for op, _ in users if layers.is_layer(op)}
    # Such as an LSTM, whose other constants follow from these scales.
    is_tied_to_scales = any(plan.precision_of(op) in STATIC and not layers.is_layer(op) for op, _ in users)
    if len(shapes) != 1 or shapes.pop()[2] > budget.columns or is_tied_to_scales:
        return False
    op, position = next(slot for slot in users if layers.is_layer(slot[0]))
    return (
        weights.trained_grid(op.operand(position), plan.weight_schemes[op, position], layers.role_of(op).axis(op))
        is None
    )


def rounds_coarsely(op: Operator, planned: Tensor, inputs: LayerInputs) -> bool:
    """For a layer with one row a sample. Its bias will take the mean error, so only what varies counts."""
    exact = layers.by_output_channel(op)
    if any(values.size != exact.shape[1] for values in inputs.actual):
        return False
    rows = np.reshape(inputs.actual, (-1, exact.shape[1]))
    some = slice(None, None, -(-len(exact) // _GLIMPSED_OUTPUTS))
    missed = layers.by_output_channel(op, planned.real())[some] - exact[some]
    with np.errstate(all="ignore"):
        signal, noise = ((rows @ weights.T).var(axis=0).sum() for weights in (exact[some], missed))
    return bool(noise > _COARSE * signal)


def corrected_bias(op: Operator, plan: Plan, stored: Tensor, moments: Moments | None) -> Tensor:
    """The bias to go with the `stored` weights, less the mean error if that was measured."""
    bias, precision = layers.bias_of(op), plan.precision_of(op)
    assert bias is not None
    values = bias.real()
    if moments:
        shift = moments.reference_mean - (patches.grouped(op, stored.real()) @ moments.mean[:, :, None])[:, :, 0]
        rows = moments.hessian.rows
        values = values + shift.reshape(-1) * rows / (rows + 1)  # from a few rows, it is mostly noise
    if precision in STATIC and stored.quantization:
        return weights.quantized_bias(bias, values, plan.input_scale(op), stored.quantization, precision)
    return layers.with_values(bias, values)


def fit_weights(plan: Plan, users: Sequence[Slot], hessian: Hessian, budget: FitBudget, threads: int) -> Tensor:
    """New codes and scales for these shared weights. They also correct earlier layers' errors, if those are known."""
    ops = [op for op, _ in users if layers.is_layer(op)]
    op, role, hessian = ops[0], layers.role_of(ops[0]), replace(hessian, is_tied=len(ops) < len(users))
    tensor, form = layers.weights_of(op), plan.weight_schemes[op, role.position]
    matrices = patches.grouped(op, tensor.real())
    step = min(plan.reads.get((each, layers.input_position(each)), FLOAT).scale for each in ops)
    # An input that spreads less has its range from a rare event, which a fit to the rest would shrink.
    if not hessian.is_tied and hessian.variances.max() >= (_MIN_SPREAD * step) ** 2:
        jobs: list[Callable[[], Any]] = [
            partial(refit, matrices, hessian, threads),
            partial(hessian.factor, form.block_size),  # meanwhile, for the solver
        ]
        macs = len(matrices) * matrices.shape[2] ** 3 / 2
        matrices = map_in_order(operator.call, jobs, threads_for(macs, threads))[0]
    zeros = np.zeros(layers.output_channels(op) if form.per_channel else 1, np.float32)
    lowest = with_room_for_biases(plan, users, Quantization(zeros, zeros.astype(np.int64))).scale
    static = [each for each in ops if plan.precision_of(each) in STATIC]
    ratio = min((plan.encodings[each.outputs[0]].scale / plan.input_scale(each) for each in static), default=np.inf)
    scheme = Scheme(form, budget.scales, lowest, _MAX_MULTIPLIER * ratio)
    codes, scales, zero_points = solve(matrices, hessian, scheme, threads)
    params = weights.as_params(scales, zero_points, form, role.axis(op), tensor.shape)
    return weights.with_codes(tensor, patches.ungrouped(op, codes), form.dtype, params)
