"""Which dense layers read their input through a Hadamard rotation.

Dynamic range gives each token one scale, and a transformer's normalized tokens have a few channels that are tens of
times the rest. Turning them needs no data, and does little where there are none: a row of noise stays one.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from qtool.model import Operator
from qtool.options.rules import Choice
from qtool.plan.precision import decide
from qtool.plan.prepared import Prepared
from qtool.plan.speed import kernel_for, with_float_activations
from qtool.targets.costs import Kernel
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import real_slabs
from qtool.transforms.channels.rotate import normalized_tensors, rotate, turnable, turning
from qtool.transforms.editing import has_fixed_shape, has_open_length

# The most that they may add to the time, which the costs tell no finer, and to the weights' bytes.
_TIME_SHARE, _BYTES_SHARE = 0.07, 0.02
_BYTES_EACH = 600  # three operators and their tensors
_PRUNED_SHARE = 0.25  # weights that were once rounded to int4 have fewer zeros


def may_rotate_normalized(prepared: Prepared) -> bool:
    settings = prepared.settings
    has_dynamic_layers = settings.mode == "dynamic" or (
        settings.may_widen_layers and not prepared.has_integer_activations
    )
    return has_dynamic_layers and settings.costs is not None and settings.effort.refines and settings.allows_float


def rotate_normalized(prepared: Prepared) -> bool:
    """Weight-only layers too, so that forms which are compared with each other round the same weights."""
    normalized = {
        tensor
        for graph in prepared.model.graphs
        for tensor in normalized_tensors(graph)
        if not (has_open_length(graph) and has_fixed_shape(tensor))  # some files mark only their inputs as open
    }
    if not (candidates := turnable(prepared.model, lambda op: op.operand(0) in normalized and not _is_pruned(op))):
        return False
    on_grid, decisions = prepared.layers_on_grid(), decide(prepared)
    wanted = {op for op in candidates if op not in on_grid and decisions[op].precision in ("dynamic", "weight-only")}
    chosen = turnable(prepared.model, wanted.__contains__)
    if not _cost_little(prepared, chosen, list(decisions)):
        return False
    for op in chosen:  # their new inputs have no ranges, by which they could be decided again
        precision, reason, _, measured, for_speed = decisions[op]
        decided = Choice(precision, reason, measured=measured, for_speed=for_speed)
        prepared.choices[op.outputs[0]] = prepared.choice_for(op).updated(decided)
    return rotate_layers(prepared, chosen)


def rotate_layers(prepared: Prepared, chosen: Sequence[Operator]) -> bool:
    for op in rotate(prepared.model, chosen):
        prepared.choices[op.outputs[0]] = Choice(
            "float32", "it was added by the Hadamard rotation, to spread outlier channels"
        )
    return bool(chosen)


def _is_pruned(layer: Operator) -> bool:
    """Its zeros are exact in any form and compress well, and a rotation would fill them in. Some rows tell."""
    _, rows = next(real_slabs(layers.weights_of(layer)))
    return bool(np.mean(rows[::16] == 0) >= _PRUNED_SHARE)


def _cost_little(prepared: Prepared, chosen: Sequence[Operator], operators: Sequence[Operator]) -> bool:
    """Beside the model in dynamic range, whatever form it has."""
    costs = prepared.settings.costs
    assert costs is not None
    rotations = [turning(source)[1] for source in dict.fromkeys(op.operand(0) for op in chosen)]
    added_time = sum(costs.nanoseconds(Kernel(op, "float32")) for op in rotations)
    time = sum(costs.nanoseconds(kernel_for(prepared, op, with_float_activations(prepared, op))) for op in operators)
    added_bytes = _BYTES_EACH * len(rotations) + 4 * max((op.operand(1).size for op in rotations), default=0)
    weights = {op.operand(1).data: op.operand(1).size for op in operators if layers.is_layer(op)}
    return added_time <= _TIME_SHARE * time and added_bytes <= _BYTES_SHARE * sum(weights.values())
