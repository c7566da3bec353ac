"""Measures how much divergence the rounding of each layer causes.

One passage goes through the float model many times over. In each copy, one layer's output gets as much noise as its
fitted weights would add. Divergence grows in step with noise, so one probe serves for every form of those weights.
"""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from qtool.evaluation.tasks.language import divergence, log_probabilities
from qtool.model import Array, Operator
from qtool.plan.sections import ModelPlans, Weights
from qtool.progress import Progress
from qtool.solvers.scales import scales_for
from qtool.targets.weight_schemes import WeightScheme
from qtool.workloads.hessians.tokens import column_parts, row_weights, token_hessian
from qtool.workloads.language.products import float_outputs, head_outputs, is_lookup, row_slabs
from qtool.workloads.language.scoring import embedded
from qtool.workloads.language.stages import Stage, Stages

Forms = Mapping[Weights, Sequence[WeightScheme]]

# Layers differ in harm by a factor of a hundred, which a short probe is enough to tell.
_PROBE_TOKENS = 64
# All probes together take about half as long as the fit. Beyond this, like layers of neighbouring blocks share one.
_MOST_PROBE_TOKENS = 14_000
_COVARIANCE_TOKENS = 3072
_SLAB_ROWS = 768


def layer_sensitivity(plans: ModelPlans, forms: Forms, passages: Array, progress: Progress) -> dict[Weights, Array]:
    """The divergence, in nats for each token, that is expected of each matrix in each of its forms."""
    return _Probes(plans, forms, passages).run(progress)


class _Probes:
    def __init__(self, plans: ModelPlans, forms: Forms, passages: Array) -> None:
        lm, self._threads = plans.lm, plans.settings.threads
        decoder, self._plans, self._forms = lm.decoder, plans, forms
        length = min(-(-_PROBE_TOKENS // decoder.chunk) * decoder.chunk, passages.shape[1])
        plain = passages[: max(_COVARIANCE_TOKENS // length, 1), :length]
        self._layers = Stages(decoder, embedded(lm, plain[:1]), self._threads).layers
        probed = [op for op in self._layers if plans.weights_of.get(op) in forms]
        tables = {
            op.operand(1).data: (role, op)
            for role, embedder in lm.embedders.items()
            for op in embedder.operators()
            if is_lookup(op) and plans.weights_of.get(op) in forms
        }
        groups = [*_in_groups(probed, _MOST_PROBE_TOKENS // length), *([op] for _, op in tables.values())]
        self._plain, self._groups = slice(len(plain)), dict(enumerate(groups, len(plain)))
        self._copy_of = {op: copy for copy, group in self._groups.items() for op in group}
        self._random = np.random.default_rng(0)
        self._shares: dict[Operator, Array] = {}  # of the probe's noise that each form would add
        tokens = embedded(lm, np.concatenate([plain, np.repeat(plain[:1], len(groups), axis=0)]))
        for role, op in tables.values():
            self._disturb_lookup(op, tokens[role][self._copy_of[op]])
        self._stages = Stages(decoder, tokens, self._threads)

    def run(self, progress: Progress) -> dict[Weights, Array]:
        for stage in self._stages:
            progress("Weighing layers", self._layers.index(stage.layers[0]), len(self._layers))
            noises = {} if is_lookup(stage.layers[0]) else self._noises(stage)
            for op in () if stage.is_head else stage.layers:
                outputs = float_outputs(op, stage.inputs, self._threads)
                if op in noises:
                    outputs[self._copy_of[op]] += noises[op]
                elif op in self._copy_of:
                    self._disturb_lookup(op, outputs[self._copy_of[op]])
                self._stages.give(op, outputs)
        return self._divergences(stage.inputs, noises)

    def _noises(self, stage: Stage) -> dict[Operator, Array]:
        """For each probed layer, what to add to its output in its own copy."""
        plain, noises = stage.inputs[self._plain], {}
        parts = (token_hessian(plain[..., part], self._threads) for part in column_parts(plain.shape[2], 1))
        costs = np.concatenate([hessian.factor().column_costs[0] for hessian in parts])
        lengths = np.linalg.norm(plain * row_weights(plain), axis=2, keepdims=True)
        relative = lengths[0] / (np.sqrt(np.square(lengths).mean()) + 1e-20)
        relative[0] = 0  # the fit leaves next to no error in the first token
        for op in stage.layers:
            if op in self._copy_of:
                deviations = np.sqrt(self._variances(op, costs)).astype(np.float32)
                noises[op] = (
                    relative * deviations * self._random.standard_normal((len(relative), len(deviations)), np.float32)
                )
        return noises

    def _disturb_lookup(self, op: Operator, outputs: Array) -> None:
        """Relative to each row's size, since a model may scale what it has looked up."""
        table = op.operand(1)
        noise = self._variances(op, np.ones(table.shape[1])).sum()
        signal = sum(float(np.square(slab).sum()) for slab in row_slabs(table, _SLAB_ROWS)) + 1e-20
        sizes = np.sqrt(np.square(outputs).mean(axis=-1, keepdims=True) * noise / signal)
        outputs += sizes * self._random.standard_normal(outputs.shape)

    def _variances(self, op: Operator, costs: Array) -> Array:
        """Of each output, in the finest int4. The noise of int8 would be lost in float32's own."""
        weights = self._plans.weights_of[op]
        forms, slabs = self._forms[weights], row_slabs(op.operand(1), _SLAB_ROWS)
        variances = np.concatenate([[_rounding_noise(slab, form, costs) for form in forms] for slab in slabs], axis=1)
        is_rounded = [not weights.lies_on_grid(form) for form in forms]
        self._shares[op] = variances.sum(axis=1) * is_rounded / (variances[-2].sum() + 1e-30)
        return np.asarray(variances[-2])

    def _divergences(self, hidden: Array, noises: Mapping[Operator, Array]) -> dict[Weights, Array]:
        head, stages = self._layers[-1], self._stages
        found: dict[Weights, Array] = {weights: np.zeros(len(forms)) for weights, forms in self._forms.items()}
        for run in stages.token_runs(length := hidden.shape[1]):
            wanted = log_probabilities(stages.logits(head_outputs(head, hidden[0, run])))
            for copy, group in self._groups.items():
                outputs = head_outputs(head, hidden[copy, run])
                got = log_probabilities(stages.logits(outputs + noises[head][run] if head in group else outputs))
                each = divergence(wanted, got) / length / len(group)
                for op in group:
                    found[self._plans.weights_of[op]] += each * self._shares[op]
        return found


def _rounding_noise(matrix: Array, form: WeightScheme, costs: Array) -> Array:
    """The variance that rounding should add to each output. A uniform error has a twelfth of its step squared."""
    blocks = matrix.reshape(len(matrix), -1, form.block_size or matrix.shape[1])
    scales = scales_for(blocks.min(axis=2), blocks.max(axis=2), form)[0]
    return np.asarray(np.square(scales) @ costs.reshape(scales.shape[1], -1).sum(axis=1) / 12)


def _in_groups(layers: list[Operator], most: int) -> list[list[Operator]]:
    """About `most` groups. Like layers have one shape, and one place among those that share their input."""
    places: Counter[object] = Counter()
    alike: defaultdict[object, list[Operator]] = defaultdict(list)
    for op in layers:
        places[op.operand(0)] += 1
        alike[op.kind, op.operand(1).shape, places[op.operand(0)]].append(op)
    size = max(-(-len(layers) // max(most, 1)), 1)
    return [ops[start : start + size] for ops in alike.values() for start in range(0, len(ops), size)]
