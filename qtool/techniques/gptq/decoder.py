"""Fits a decoder's layers in order, each to the input that the quantized layers before it produce.

Every passage goes through twice, side by side: the first copy with the float weights, and the second with the fitted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable

import numpy as np

from qtool.errors import FileError
from qtool.model import Array, Operator
from qtool.plan.sections import ModelPlans, Weights, can_fit
from qtool.plan.weights import as_params, with_codes
from qtool.progress import Progress
from qtool.solvers.hessian import Hessian, refit
from qtool.solvers.solve import Scheme, solve
from qtool.transforms import layers
from qtool.workloads.hessians.tokens import row_weights, token_hessian
from qtool.workloads.language.products import float_outputs, is_lookup, matrix_of, multiply, row_slabs
from qtool.workloads.language.scoring import embedded
from qtool.workloads.language.stages import Stage, Stages

_HEAD_ROWS = 3072  # of the vocabulary, that are in memory as floats at once


class DecoderFit:
    """`run` replaces the weights in the decoder's plan, each in the form that it has there."""

    def __init__(self, plans: ModelPlans, passages: Array) -> None:
        self._plans, self._threads = plans, plans.settings.threads
        tokens = embedded(plans.lm, np.concatenate([passages, passages]))
        self._stages = Stages(plans.lm.decoder, tokens, self._threads)
        self._exact, self._actual = slice(len(passages)), slice(len(passages), None)
        self._todo = {each for each in plans.weights if can_fit(each.form) and not each.lies_on_grid(each.form)}
        self._uses = Counter(op.operand(1).data for op in self._stages.layers)

    def run(self, progress: Progress) -> None:
        # A token is multiplied by each weight about as often as the rounding passes over it, but for the head's.
        head, done = self._stages.layers[-1], 0
        work = {op: op.operand(1).size // (4 if op is head else 1) for op in self._stages.layers if not is_lookup(op)}
        progress("Fitting weights", done, total := sum(work.values()))
        for stage in self._stages if self._todo else ():
            if is_lookup(lookup := stage.layers[0]):
                # Its errors differ from token to token, so no later layer could make up for them.
                self._stages.give(lookup, float_outputs(lookup, stage.inputs, self._threads))
            elif stage.is_head:
                self._fit_head(stage)
            else:
                self._fit_stage(stage)
            done += sum(work.get(op, 0) for op in stage.layers)
            progress("Fitting weights", done, total)
        for weights in self._todo:
            if all(is_lookup(op) for op, _ in weights.users):
                weights.round_to_nearest(weights.form, search=True)

    def _to_fit(self, ops: list[Operator]) -> dict[Weights, Operator]:
        return {weights: op for op in ops if (weights := self._plans.weights_of.get(op)) and weights in self._todo}

    def _fit_stage(self, stage: Stage) -> None:
        exact, actual = stage.inputs[self._exact], stage.inputs[self._actual]
        matrices, outputs = {op: matrix_of(op) for op in stage.layers}, {}
        for op, matrix in matrices.items():
            outputs[op] = np.empty((*stage.inputs.shape[:2], len(matrix)), np.float32)
            multiply(exact, matrix, op, self._threads, outputs[op][self._exact])
        if todo := self._to_fit(stage.layers):
            ops = list(todo.values())
            joined = np.concatenate([matrices[op] for op in ops])
            hessian = self._hessian(stage, ops, joined, outputs)
            if all(self._uses[op.operand(1).data] == 1 for op in ops):  # a later block would need their own values
                joined = refit(joined[None], hessian, self._threads)[0]
            ends = np.cumsum([len(matrices[op]) for op in ops])
            for weights, own in zip(todo, np.split(joined, ends[:-1]), strict=True):
                self._store(weights, [own], hessian)
        for op, matrix in matrices.items():
            stored = self._plans.main.plan.constants.get((op, 1))
            multiply(actual, stored.real() if stored else matrix, op, self._threads, outputs[op][self._actual])
            self._stages.give(op, outputs[op])

    def _hessian(self, stage: Stage, ops: list[Operator], joined: Array, outputs: dict[Operator, Array]) -> Hessian:
        """Of the actual input, with the error that the layers should take away."""
        exact, actual = stage.inputs[self._exact], stage.inputs[self._actual]
        if len(ops) > 1 or (residual := self._stages.residual(ops[0])) is None:
            hessian = self._checked(token_hessian(actual, self._threads, exact))
            hessian.halves = [half._replace(cross=(half.cross - half.covariance) @ joined.T) for half in hessian.halves]
            return hessian
        # What counts is the sum with the residual stream, so the layer also takes on the error that this has gathered.
        total = outputs[ops[0]][self._exact] + residual[self._exact]
        weights = row_weights(actual, total)
        total -= residual[self._actual]
        if bias := layers.bias_of(ops[0]):
            total -= bias.real()
        hessian = self._checked(token_hessian(actual, self._threads, total, weights))
        hessian.halves = [half._replace(cross=half.cross - half.covariance @ joined.T) for half in hessian.halves]
        return hessian

    def _fit_head(self, stage: Stage) -> None:
        """Not refitted: that would need all of the vocabulary at once, and a tied table must keep its values."""
        for weights in self._to_fit(stage.layers[-1:]):
            hessian = self._checked(token_hessian(stage.inputs[self._actual], self._threads))
            hessian.is_tied = any(is_lookup(op) for op, _ in weights.users)
            self._store(weights, row_slabs(weights.tensor, _HEAD_ROWS), hessian)

    def _store(self, weights: Weights, slabs: Iterable[Array], hessian: Hessian) -> None:
        form, tensor = weights.form, weights.tensor
        scheme = Scheme(form, self._plans.settings.effort.fit.scales)
        solutions = (solve(slab[None], hessian, scheme, self._threads)[:2] for slab in slabs)
        codes, scales = (np.concatenate(parts, axis=None) for parts in zip(*solutions, strict=True))
        params = as_params(scales, np.broadcast_to(np.int64(0), scales.shape), form, 0, tensor.shape)
        weights.store(with_codes(tensor, codes, form.dtype, params), form)
        self._todo.remove(weights)

    def _checked(self, hessian: Hessian) -> Hessian:
        if not all(np.isfinite(part).all() for half in hessian.halves for part in half):
            cause = "the model computes NaN or infinity on this text"
            raise FileError(self._plans.lm.path, cause, "Check that the float model works, or export it again.")
        return hessian
