"""Scales the channels that a decoder's layers read, as SmoothQuant and AWQ do.

Each factor is folded into the gain of a norm, or into the layer that writes the channel. So no operator is added, but
for one MUL after the lookup in a table that the head shares.
"""

from __future__ import annotations

from collections.abc import Iterator

import numpy as np

from qtool.model import Array, Operator, Tensor
from qtool.options.settings import Settings
from qtool.plan.sections import ModelPlans, can_fit
from qtool.progress import Progress
from qtool.solvers.balance import column_factors
from qtool.targets.weight_schemes import WeightScheme
from qtool.transforms import layers
from qtool.transforms.channels.dense import dense_groups, fold_factors
from qtool.workloads.hessians.tokens import row_weights
from qtool.workloads.language.products import float_outputs, is_dense, row_slabs
from qtool.workloads.language.scoring import embedded
from qtool.workloads.language.stages import Stage, Stages

# One factor for each column needs far less to go by than the fit does.
_TOKENS, _PASSAGE_TOKENS, _WEIGHT_ROWS = 2048, 128, 256
_SINK_SHARE = 0.25  # of its passage, for the first token, to which all others attend; from 0.05 to 1 did alike
_SLAB_ROWS = 768
_FINEST_BLOCKS = WeightScheme("int4", False, True, 32)


def balance_channels(plans: ModelPlans, passages: Array, progress: Progress) -> None:
    """Edits the float decoder, which still computes the same logits, and plans it again."""
    lm, threads = plans.lm, plans.settings.threads
    channels = dense_groups(lm.model, set(_fixed_tensors(plans)))
    if channels.total == 1:
        return
    length = -(-_PASSAGE_TOKENS // lm.decoder.chunk) * lm.decoder.chunk
    stages = Stages(lm.decoder, embedded(lm, passages[: max(_TOKENS // length, 1), :length]), threads)
    factors = np.ones(channels.total, np.float32)
    for stage in stages:
        first = stage.layers[0]
        progress("Balancing channels", stages.layers.index(first), len(stages.layers))
        groups = channels.read_by(first) if is_dense(first) else None
        if groups is not None and np.isfinite(stage.inputs).all():
            factors[groups] = 1 / _column_factors(stage, plans.settings)
        for op in () if stage.is_head else stage.layers:
            stages.give(op, float_outputs(op, stage.inputs, threads))
    factors[0] = 1
    fold_factors(lm.model, channels, factors)
    plans.plan_again()


def _fixed_tensors(plans: ModelPlans) -> Iterator[Tensor]:
    """A factor would take weights off their trained grid, or coarsen a scale that other channels share."""
    for op, weights in plans.weights_of.items():
        if weights.owner is plans.main and layers.is_layer(op):
            forms = [weights.form, *[_FINEST_BLOCKS] * (weights.tensor.shape[-1] % _FINEST_BLOCKS.block_size == 0)]
            if not can_fit(weights.form) or any(map(weights.lies_on_grid, forms)):
                yield from (layers.input_of(op), op.outputs[0])


def _column_factors(stage: Stage, settings: Settings) -> Array:
    step = max(sum(map(layers.output_channels, stage.layers)) // _WEIGHT_ROWS, 1)
    weights = np.concatenate([_some_rows(op, step) for op in stage.layers])
    importance = np.square(row_weights(stage.inputs))
    importance[:, 0] *= 1 if stage.is_head else max(_SINK_SHARE * importance.shape[1], 1)
    inputs, form = stage.inputs.reshape(importance.size, -1), _expected_form(settings, weights.shape[1])
    return column_factors(weights, inputs, importance.reshape(-1), form, rounds_inputs=settings.mode == "dynamic")


def _some_rows(op: Operator, step: int) -> Array:
    return np.concatenate([slab[::step].copy() for slab in row_slabs(op.operand(1), _SLAB_ROWS)])


def _expected_form(settings: Settings, columns: int) -> WeightScheme:
    """Not each layer's own, which a search has yet to choose, and which its recipe would know from the start."""
    form = _FINEST_BLOCKS if settings.max_bytes else WeightScheme(settings.weights, True, True)
    block_size = settings.block_size or form.block_size
    return form._replace(block_size=block_size if block_size and columns % block_size == 0 else 0)
