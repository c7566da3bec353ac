"""Goes through the layers in order, and fits each to the input that the quantized layers before it produce."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence

import numpy as np

from qtool.calibration.collect import values_of
from qtool.model import Array, Graph, Model, Tensor
from qtool.quantizer.options.efforts import FitBudget
from qtool.quantizer.plan.planner import Plan, Slot
from qtool.quantizer.prepared import Prepared
from qtool.quantizer.rewrite import rewrite
from qtool.quantizer.techniques.gptq.fit import fit_layer
from qtool.quantizer.techniques.gptq.moments import LayerInputs
from qtool.quantizer.techniques.gptq.walker import Walker, live_bytes, seed_tensors
from qtool.quantizer.techniques.technique import Context, Technique
from qtool.runtime.litert import to_stored
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset, at_most, sample_ids
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import dequantized
from qtool.transforms.cut import before_opaque_operators

MEMORY_CAP = 1 << 30  # for the activations of all samples in the sweep, float and quantized together
_FREE_MEMORY = 1 << 22  # small models take more samples, up to this


def _applies(prepared: Prepared) -> bool:
    return prepared.settings.mode != "float16" and any(map(layers.is_layer, prepared.model.operators()))


def _add_biases(prepared: Prepared, _: Context) -> bool:
    layers.add_missing_biases(prepared.model)
    return True


def fit_layers(prepared: Prepared, plan: Plan, context: Context) -> dict[Slot, Tensor]:
    """New weights and biases. Layers in loops and branches keep theirs.

    After channel tuning, the float model clips where the quantized one does. Clipping that was measured to be harmless
    causes large errors in a few rows, and a fit that tried to mend those would spoil all the others.
    """
    subsets, budget, progress, fitted = context.fitting, context.budget, context.progress, {}
    saturate = prepared.clips_harmlessly
    limits = {tensor: encoding.range for tensor, encoding in plan.encodings.items() if encoding.scale and saturate}
    settings, model = prepared.settings, before_opaque_operators(prepared.model)
    rewritten = rewrite(prepared.model, plan, settings.target, "tflite")
    quantized = before_opaque_operators(rewritten.model)
    simulate = settings.target.needs_simulation(quantized)
    uses = Counter(op.operand(position).data for op, position in plan.weight_forms)
    for index in dict.fromkeys(subset.samples.graph_index for subset in subsets):
        graph, twin = model.graphs[index], quantized.graphs[index]
        todo = [op for op in graph.operators if layers.is_layer(op) and (op, 1) in plan.weight_forms]
        if not todo or not graph.inputs:
            continue
        seeds = _seeds(model, index, [subset for subset in subsets if subset.samples.graph_index == index], budget)
        twin_seeds = {
            t: [to_stored(t, x) for x in xs] for t, xs in zip(seed_tensors(twin), seeds.values(), strict=True)
        }
        live = _live_tokens(graph, seeds)
        exact, actual = (
            Walker(model, graph, seeds, settings.threads, limits=limits),
            Walker(quantized, twin, twin_seeds, settings.threads, simulate),
        )
        del seeds, twin_seeds
        for done, op in enumerate(todo, 1):
            counterpart, position = rewritten.operators[op], layers.input_position(op)
            values = exact.input_of(op, position), actual.input_of(counterpart, position)
            inputs = LayerInputs(*values, counterpart.operand(position).quantization, live)
            shared = uses[layers.weights_of(op).data] > 1  # new codes for each user would multiply its size
            for slot, tensor in fit_layer(op, plan, inputs, budget, shared, settings.threads).items():
                fitted[op, slot] = tensor
                counterpart.inputs[slot] = dequantized(tensor) if plan.precision_of(op) == "weight-only" else tensor
            del values, inputs
            progress("Refining weights", done, len(todo))
    return fitted


def _seeds(model: Model, index: int, subsets: list[Subset], budget: FitBudget) -> dict[Tensor, list[Array]]:
    graph, tensors = model.graphs[index], seed_tensors(model.graphs[index])
    first = sum(array.size for array in subsets[0].samples[0])
    each = 2 * live_bytes(graph) * max(first // max(sum(tensor.size for tensor in graph.inputs), 1), 1)
    subsets = at_most(subsets, max(min(max(budget.samples, min(_FREE_MEMORY // each, 512)), MEMORY_CAP // each), 1))
    found: Sequence[Sequence[Array]]
    if tensors == graph.inputs and not any(is_ordered(subset.samples) for subset in subsets):
        found = [samples[number] for samples, number in sample_ids(subsets)]
    else:  # state comes from the float model, so that the steps can be taken in any order
        found = values_of(model, tensors, subsets, threads=1)
    return {tensor: [arrays[position] for arrays in found] for position, tensor in enumerate(tensors)}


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


GPTQ = Technique("sweep", _applies, edit=_add_biases, fit=fit_layers)
