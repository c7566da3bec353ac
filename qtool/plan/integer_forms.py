"""Legalizes a float graph for integer activations, where that is sure to pay."""

from __future__ import annotations

import numpy as np

from qtool.model import Model, Operator
from qtool.options.rules import Matches
from qtool.options.settings import Settings
from qtool.plan.heads import keeps_masks
from qtool.targets.costs import Kernel
from qtool.transforms.legalize.gates import gate_hard_swishes, note_flat_swishes
from qtool.transforms.legalize.input_scaling import fold_input_scaling
from qtool.transforms.legalize.normalizations import normalizations_as_layers
from qtool.transforms.masked_outputs import masked_outputs
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import depth_at


def use_integer_forms(model: Model, settings: Settings, stats: Statistics, matches: Matches) -> None:
    target, mode = settings.target, settings.mode

    def is_lacking_or_slow(op: Operator) -> bool:
        """Where float is allowed for speed, that is faster than a gate."""
        if op.outputs[0] in matches.choices or settings.costs:
            return False
        return bool(target.refusal(op, mode) or (target.costs and not target.costs.is_delegated(Kernel(op, mode))))

    def is_exact(layer: Operator) -> bool:
        """One weight for each channel is, if it has a scale of its own."""
        if layer.outputs[0] in matches.choices or not target.accelerates(layer, mode):
            return False
        form = target.weight_scheme(layer, mode, settings.weights, settings.granularity, 0)
        return bool(form and form.per_channel)

    for graph in model.graphs:
        normalizations_as_layers(graph, is_exact, matches.keep)
    fold_input_scaling(model, stats, matches.keep)
    for graph in model.entry_graphs():
        for position, function in settings.task.postprocessing(graph).functions.items():
            if function == "sigmoid":
                stats.saturating[graph.outputs[position]] = -depth_at(mode), depth_at(mode)
        for masking, lowest_logit in () if keeps_masks(settings) else masked_outputs(graph, stats):
            stats.flat_below[masking.outputs[0]] = np.full(masking.outputs[0].shape[-1:], lowest_logit - depth_at(mode))
    note_flat_swishes(model, stats, mode)
    gate_hard_swishes(model, stats, matches.keep, is_lacking_or_slow)
