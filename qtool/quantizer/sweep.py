"""Goes through the layers in order, and fits each to the input that the quantized layers before it produce."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Quantization, Tensor
from qtool.numerics.statistics import row_min_max
from qtool.quantizer import patches, rounding, weights
from qtool.quantizer.choices import STATIC
from qtool.quantizer.draft import Draft, Progress
from qtool.quantizer.forms import FLOAT
from qtool.quantizer.judge import needs_simulation
from qtool.quantizer.moments import LayerInputs, Moments, measure
from qtool.quantizer.plan import Plan
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.selection import Pick, SampleId, at_most, run_picks, sample_ids
from qtool.quantizer.walker import Walker, live_bytes, seed_tensors
from qtool.runtime.litert import Program, Session, to_stored
from qtool.runtime.steps import is_ordered
from qtool.transforms import layers
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.fold_constants import dequantized

MEMORY_CAP = 1 << 30  # for the activations of all samples in the sweep, float and quantized together
_FREE_MEMORY = 1 << 22  # small models take more samples, up to this
_MIN_SPREAD = 4  # codes, as a standard deviation
_MAX_MULTIPLIER = 250  # XNNPACK refuses 256


class Budget(NamedTuple):
    samples: int
    rows: int  # the most that a layer's statistics use
    rows_per_column: int
    columns: int  # a wider layer only has its bias corrected


BUDGETS = {"normal": Budget(84, 12_000, 24, 3072), "best": Budget(512, 60_000, 200, 6144)}


def sweep(draft: Draft, plan: Plan, picks: Sequence[Pick], budget: Budget, ridge: float, progress: Progress) -> None:
    """Replaces the plan's weights and biases. Layers in loops and branches keep theirs."""
    settings, model = draft.settings, before_opaque_operators(draft.model)
    rewritten = rewrite(draft.model, plan, settings.target, "tflite")
    quantized = before_opaque_operators(rewritten.model)
    simulate = needs_simulation(quantized, settings)
    uses = Counter(op.operand(position).data for op, position in plan.weight_forms)
    for index in dict.fromkeys(pick.samples.graph_index for pick in picks):
        graph, twin = model.graphs[index], quantized.graphs[index]
        todo = [op for op in graph.operators if layers.is_layer(op) and (op, 1) in plan.weight_forms]
        if not todo or not graph.inputs:
            continue
        seeds = _seeds(model, index, [pick for pick in picks if pick.samples.graph_index == index], budget)
        twin_seeds = {
            t: [to_stored(t, x) for x in xs] for t, xs in zip(seed_tensors(twin), seeds.values(), strict=True)
        }
        live = _live_tokens(graph, seeds)
        exact, actual = (
            Walker(model, graph, seeds, settings.threads),
            Walker(quantized, twin, twin_seeds, settings.threads, simulate),
        )
        del seeds, twin_seeds
        for done, op in enumerate(todo, 1):
            counterpart, position = rewritten.operators[op], layers.input_position(op)
            values = exact.input_of(op, position), actual.input_of(counterpart, position)
            inputs = LayerInputs(*values, counterpart.operand(position).quantization, live)
            shared = uses[layers.weights_of(op).data] > 1  # new codes for each user would multiply its size
            for slot, tensor in _fit(op, plan, inputs, budget, ridge, shared, settings.threads).items():
                plan.constants[op, slot] = tensor
                counterpart.inputs[slot] = dequantized(tensor) if plan.precision_of(op) == "weight-only" else tensor
            del values, inputs
            progress("Refining weights", done, len(todo))


def _seeds(model: Model, index: int, picks: list[Pick], budget: Budget) -> dict[Tensor, list[Array]]:
    graph, tensors = model.graphs[index], seed_tensors(model.graphs[index])
    first = sum(array.size for array in picks[0].samples[0])
    each = 2 * live_bytes(graph) * max(first // max(sum(tensor.size for tensor in graph.inputs), 1), 1)
    picks = at_most(picks, max(min(max(budget.samples, min(_FREE_MEMORY // each, 512)), MEMORY_CAP // each), 1))
    found: dict[SampleId, Sequence[Array]] = {}
    if tensors == graph.inputs and not any(is_ordered(pick.samples) for pick in picks):
        found = {(samples, number): samples[number] for samples, number in sample_ids(picks)}
    else:  # state comes from the float model, so that the steps can be taken in any order

        def record(session: Session, sample: SampleId, _: object) -> None:
            found[sample] = [session.read(tensor) for tensor in tensors]

        with Program(model) as program:
            run_picks(picks, lambda number: program.session(number, keep_tensors=True), record, threads=1)
    return {tensor: [arrays[position] for arrays in found.values()] for position, tensor in enumerate(tensors)}


def _live_tokens(graph: Graph, seeds: dict[Tensor, list[Array]]) -> list[Array] | None:
    """Finds an attention mask: ones for the text, then zeros for the padding, or the other way round on the left."""
    for tensor in graph.inputs:
        masks = [values.reshape(-1, values.shape[-1]) for values in seeds[tensor] if values.ndim and values.size]
        if len(masks) < len(seeds[tensor]) or not all(((mask == 0) | (mask == 1)).all() for mask in masks):
            continue
        one_run = all(np.count_nonzero(np.diff(mask != 0)) <= len(mask) for mask in masks)
        anchored = all(mask[:, 0].all() for mask in masks) or all(mask[:, -1].all() for mask in masks)
        per_token_output = any(tensor.shape[-1] in output.shape[:-1] for output in graph.outputs)
        if one_run and anchored and not all(mask.all() for mask in masks) and not per_token_output:
            return [mask.reshape(-1) != 0 for mask in masks]
    return None


def _fit(
    op: Operator, plan: Plan, inputs: LayerInputs, budget: Budget, ridge: float, shared: bool, threads: int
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
    stored = _fitted_weights(op, plan, original, moments, ridge) if full else plan.constants[op, role.position]
    shift = ((original - patches.grouped(op, stored.real())) @ moments.mean[:, :, None])[:, :, 0] + moments.error_mean
    # From a few rows, the mean is mostly their own noise.
    corrected = bias.real() + shift.reshape(-1) * moments.rows / (moments.rows + 1)
    if precision in STATIC and stored.quantization:
        input_scale = plan.reads[op, layers.input_position(op)].scale
        new_bias = weights.quantized_bias(bias, corrected, input_scale, stored.quantization, precision)
    else:
        new_bias = layers.with_values(bias, corrected)
    return {role.position: stored, role.bias: new_bias}


def _fitted_weights(op: Operator, plan: Plan, original: Array, moments: Moments, ridge: float) -> Tensor:
    covariance = np.sum([half.covariance for half in moments.halves], axis=0)
    tensor, form = layers.weights_of(op), plan.weight_forms[op, layers.role_of(op).position]
    # An input that spans only a few codes has its range from a rare event, which a fit to the rest would shrink.
    step = plan.reads.get((op, layers.input_position(op)), FLOAT).scale
    buried = np.einsum("gii->gi", covariance).max() < (_MIN_SPREAD * step) ** 2
    fitted = original if buried else rounding.refit(original, moments.halves, moments.rows, ridge)
    params = _params(op, plan, fitted, np.einsum("gii->gi", covariance))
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
    scale = np.minimum(scale, _MAX_MULTIPLIER * plan.forms[op.outputs[0]].scale / input_scale)
    params = weights.as_params(scale, zero_point, form, role.axis(op), layers.weights_of(op).shape)
    return weights.with_room_for_bias(params, bias.real(), input_scale, precision)
