"""Fits a decoder's layers in order, each to the input that the quantized layers before it produce.

Every passage goes through twice, side by side: the first copy with the float weights, and the second with the fitted.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from functools import cache

import numpy as np

from qtool.errors import FileError
from qtool.language.products import float_outputs, is_lookup, matrix_of, multiply, row_slabs
from qtool.language.scoring import embedded
from qtool.language.walk import Stage, Walk
from qtool.model import Array, Buffer, Operator
from qtool.progress import Progress
from qtool.quantizer.language import codes
from qtool.quantizer.language.budgets import TextBudget
from qtool.quantizer.language.drafts import Drafts, Weights
from qtool.quantizer.language.statistics import damped_covariance, half_products, row_weights
from qtool.quantizer.techniques.gptq.moments import Products
from qtool.quantizer.techniques.gptq.rounding import Feedback, feedback_for, refit
from qtool.transforms import layers


def fit_decoder(drafts: Drafts, passages: Array, budget: TextBudget, progress: Progress) -> None:
    """Replaces the weights in the decoder's plan, each in the form that it has there."""
    _Fit(drafts, passages, budget).run(progress)


class _Fit:
    def __init__(self, drafts: Drafts, passages: Array, budget: TextBudget) -> None:
        self._drafts, self._budget, self._threads = drafts, budget, drafts.settings.threads
        tokens, package = embedded(drafts.package, passages), drafts.package
        self._walk = Walk(package.model, package.decoder, np.concatenate([tokens, tokens]), self._threads)
        self._exact, self._actual = slice(len(passages)), slice(len(passages), None)
        self._done: set[Buffer | None] = set()
        self._uses = Counter(op.operand(1).data for op in self._walk.layers)

    def run(self, progress: Progress) -> None:
        # A token is multiplied by each weight about as often as the rounding passes over it, but for the head's.
        head, done = self._walk.layers[-1], 0
        work = {op: op.operand(1).size // (4 if op is head else 1) for op in self._walk.layers if not is_lookup(op)}
        progress("Fitting weights", done, total := sum(work.values()))
        for stage in self._walk.stages():
            if is_lookup(lookup := stage.layers[0]):
                # Its errors differ from token to token, so no later layer could make up for them.
                self._walk.give(lookup, float_outputs(lookup, stage.inputs, self._threads))
            elif stage.is_head:
                self._fit_head(stage)
            else:
                self._fit_stage(stage)
            done += sum(work.get(op, 0) for op in stage.layers)
            progress("Fitting weights", done, total)
        for buffer, weights in self._drafts.weights.items():
            if buffer not in self._done and all(is_lookup(op) for op, _ in weights.users):
                weights.store(codes.nearest(weights.tensor, weights.form), weights.form)

    def _to_fit(self, op: Operator) -> Weights | None:
        weights = self._drafts.weights_of(op)
        return weights if weights and codes.can_fit(weights.form) and weights.tensor.data not in self._done else None

    def _fit_stage(self, stage: Stage) -> None:
        exact, actual = stage.inputs[self._exact], stage.inputs[self._actual]
        matrices, outputs = {op: matrix_of(op) for op in stage.layers}, {}
        for op, matrix in matrices.items():
            outputs[op] = np.empty((*stage.inputs.shape[:2], len(matrix)), np.float32)
            multiply(exact, matrix, op, self._threads, outputs[op][self._exact])
        if todo := {op: weights for op in stage.layers if (weights := self._to_fit(op))}:
            joined = np.concatenate([matrices[op] for op in todo])
            halves = self._statistics(stage, list(todo), joined, outputs)
            rows, is_reused = actual[..., 0].size, any(self._uses[op.operand(1).data] > 1 for op in todo)
            if not is_reused:  # a later block that shares these weights needs their own values
                joined = self._refit(joined, halves, rows)
            damped = damped_covariance(halves, rows, is_tied=False)
            feedback = cache(lambda block_size: feedback_for(damped, block_size))
            aims = np.split(joined, np.cumsum([len(matrices[op]) for op in todo])[:-1])
            for weights, aim in zip(todo.values(), aims, strict=True):
                slabs = (aim[start : start + codes.SLAB_ROWS] for start in range(0, len(aim), codes.SLAB_ROWS))
                self._store(weights, slabs, damped, feedback(weights.form.block_size))
        for op, matrix in matrices.items():
            stored = self._drafts.main.plan.constants.get((op, 1))
            multiply(actual, stored.real() if stored else matrix, op, self._threads, outputs[op][self._actual])
            self._walk.give(op, outputs[op])

    def _statistics(
        self, stage: Stage, ops: list[Operator], joined: Array, outputs: dict[Operator, Array]
    ) -> list[Products]:
        """The covariance of the actual input, and its product with the error that the layers should take away."""
        exact, actual = stage.inputs[self._exact], stage.inputs[self._actual]
        residual = self._walk.residual(ops[0]) if len(ops) == 1 else None
        if residual is None:
            halves = half_products(actual, exact, row_weights(actual), self._threads)
            return self._checked([half._replace(cross=(half.cross - half.covariance) @ joined.T) for half in halves])
        # What counts is the sum with the residual stream, so the layer also takes on the error that this has gathered.
        total = outputs[ops[0]][self._exact] + residual[self._exact]
        weights = row_weights(actual, total)
        total -= residual[self._actual]
        if bias := layers.bias_of(ops[0]):
            total -= bias.real()
        halves = half_products(actual, total, weights, self._threads)
        return self._checked([half._replace(cross=half.cross - half.covariance @ joined.T) for half in halves])

    def _refit(self, matrix: Array, halves: list[Products], rows: int) -> Array:
        """With every channel brought to the same variance, or the ridge that suits a huge one would freeze the rest."""
        variances = sum(np.diagonal(half.covariance[0]) for half in halves)
        sizes = np.sqrt(np.maximum(variances, np.median(variances)) + 1e-20)
        scaled = [Products(half.covariance / np.outer(sizes, sizes), half.cross / sizes[:, None]) for half in halves]
        return np.asarray(refit((matrix * sizes)[None], scaled, rows, self._threads)[0] / sizes)

    def _fit_head(self, stage: Stage) -> None:
        """Not refitted: that would need all of the vocabulary at once, and a tied table must keep its values."""
        actual = stage.inputs[self._actual]
        if weights := self._to_fit(stage.layers[-1]):
            halves = self._checked(half_products(actual, None, row_weights(actual), self._threads))
            is_tied = any(is_lookup(op) for op, _ in weights.users)
            damped = damped_covariance(halves, actual[..., 0].size, is_tied)
            slabs = row_slabs(weights.tensor, codes.SLAB_ROWS)
            self._store(weights, slabs, damped, feedback_for(damped, weights.form.block_size))

    def _store(self, weights: Weights, slabs: Iterable[Array], damped: Array, feedback: Feedback) -> None:
        form = weights.form
        weights.store(codes.fitted(weights.tensor, slabs, form, damped, feedback, self._budget, self._threads), form)
        self._done.add(weights.tensor.data)

    def _checked(self, halves: list[Products]) -> list[Products]:
        if not all(np.isfinite(part).all() for half in halves for part in half):
            cause = "the model computes NaN or infinity on this text"
            raise FileError(self._drafts.package.path, cause, "Check that the float model works, or export it again.")
        return halves
