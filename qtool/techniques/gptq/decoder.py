"""Fits a decoder's layers in order, each to the input that the quantized layers before it produce.

Every passage goes through twice, side by side: the first copy with the float weights, and the second with the fitted.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from qtool.errors import FileError
from qtool.model import Array, Operator
from qtool.plan.sections import ModelPlans, Weights, can_fit
from qtool.plan.weights import as_params, weight_params, with_codes
from qtool.progress import Progress
from qtool.solvers.hessian import Hessian, refit
from qtool.solvers.solve import Scheme, Solution, solve
from qtool.transforms import layers
from qtool.workloads.hessians.tokens import column_parts, row_weights, token_hessian
from qtool.workloads.language.products import float_outputs, is_lookup, matrix_of, multiply, product, row_slabs
from qtool.workloads.language.scoring import embedded
from qtool.workloads.language.stages import Stage, Stages

_HEAD_ROWS = 3072  # of the vocabulary, that are in memory as floats at once
_SWEEPS = 2  # they take 3% from a layer's error, and two more take 0.5%

_Layers = Mapping[Weights, Operator]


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
                for share in self._fit_head(stage):
                    progress("Fitting weights", done + int(share * work[head]), total)
            else:
                self._fit_stage(stage)
            done += sum(work.get(op, 0) for op in stage.layers)
            progress("Fitting weights", done, total)
            del stage  # its inputs need not outlast the making of the next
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
            joined = np.concatenate([matrices[op] for op in todo.values()])
            parts = column_parts(joined.shape[1], math.lcm(*(weights.form.block_size or 1 for weights in todo)))
            if len(parts) == 1:
                self._fit_whole(stage, todo, joined, outputs)
            else:
                self._fit_in_parts(stage, todo, joined, outputs, parts)
        for op, matrix in matrices.items():
            stored = self._plans.main.plan.constants.get((op, 1))
            multiply(actual, stored.real() if stored else matrix, op, self._threads, outputs[op][self._actual])
            self._stages.give(op, outputs[op])

    def _fit_whole(self, stage: Stage, todo: _Layers, joined: Array, outputs: Mapping[Operator, Array]) -> None:
        exact, actual = stage.inputs[self._exact], stage.inputs[self._actual]
        if len(joined) > joined.shape[1] and self._residual(todo) is None:  # the narrower side is the quicker
            hessian = self._checked(token_hessian(actual, self._threads, exact))
            hessian.halves = [half._replace(cross=(half.cross - half.covariance) @ joined.T) for half in hessian.halves]
        else:
            hessian = self._checked(token_hessian(actual, self._threads, *self._targets(stage, todo, outputs)))
            hessian.halves = [half._replace(cross=half.cross - half.covariance @ joined.T) for half in hessian.halves]
        for weights, own in zip(todo, self._refitted(todo, joined, hessian), strict=True):
            self._store(weights, [solve(own[None], hessian, self._scheme(weights), self._threads)], axis=0)

    def _fit_in_parts(
        self, stage: Stage, todo: _Layers, joined: Array, outputs: Mapping[Operator, Array], parts: list[slice]
    ) -> None:
        """A wide layer, some columns at a time. Each part is refitted to what those before it have left."""
        actual, (errors, rows) = stage.inputs[self._actual], self._targets(stage, todo, outputs)
        errors -= product(actual, joined, self._threads)
        schemes = {weights: self._scheme(weights, is_in_parts=True) for weights in todo}
        solutions: dict[Weights, list[Solution]] = {weights: [] for weights in todo}
        for part in parts:
            hessian = self._checked(token_hessian(actual[..., part], self._threads, errors, rows))
            for weights, own in zip(todo, self._refitted(todo, joined[:, part], hessian), strict=True):
                solutions[weights].append(solve(own[None], hessian, schemes[weights], self._threads))
            if part is not parts[-1]:
                stored = np.concatenate([_values(found[-1]) for found in solutions.values()])
                errors -= product(actual[..., part], stored - joined[:, part], self._threads)
        for weights, found in solutions.items():
            self._store(weights, found, axis=1)

    def _residual(self, todo: _Layers) -> Array | None:
        first, *others = todo.values()
        return None if others else self._stages.residual(first)

    def _targets(self, stage: Stage, todo: _Layers, outputs: Mapping[Operator, Array]) -> tuple[Array, Array]:
        """What the products of the actual input should be, and how much each row counts."""
        actual, wanted = stage.inputs[self._actual], [outputs[op][self._exact] for op in todo.values()]
        targets = np.concatenate(wanted, axis=2)
        if (residual := self._residual(todo)) is None:
            rows = row_weights(actual)
        else:  # what counts is the sum with the residual stream, so the layer also takes on the error that this has
            targets += residual[self._exact]
            rows = row_weights(actual, targets)
            targets -= residual[self._actual]
        biases = ((layers.bias_of(op), layers.output_channels(op)) for op in todo.values())
        targets -= np.concatenate([bias.real() if bias else np.zeros(size, np.float32) for bias, size in biases])
        return targets, rows

    def _refitted(self, todo: _Layers, joined: Array, hessian: Hessian) -> list[Array]:
        if all(self._uses[op.operand(1).data] == 1 for op in todo.values()):  # a later block needs their own values
            joined = refit(joined[None], hessian, self._threads)[0]
        return np.split(joined, np.cumsum([weights.tensor.shape[0] for weights in todo])[:-1])

    def _fit_head(self, stage: Stage) -> Iterator[float]:
        """Yields the share that is done. It is not refitted: that needs all of it, and a tied table its values."""
        for weights in self._to_fit(stage.layers[-1:]):
            hessian = self._checked(token_hessian(stage.inputs[self._actual], self._threads))
            hessian.is_tied, solutions = any(is_lookup(op) for op, _ in weights.users), list[Solution]()
            for slab in row_slabs(weights.tensor, _HEAD_ROWS):
                yield len(solutions) * _HEAD_ROWS / weights.tensor.shape[0]
                solutions.append(solve(slab[None], hessian, self._scheme(weights), self._threads))
            self._store(weights, solutions, axis=0)

    def _scheme(self, weights: Weights, is_in_parts: bool = False) -> Scheme:
        """The parts of a channel must agree on its scale, so that is chosen ahead."""
        form = weights.form
        if form.block_size or not is_in_parts:
            return Scheme(form, self._plans.settings.effort.fit.scales, sweeps=_SWEEPS)
        params = weight_params(weights.tensor, form, 0, search=form.dtype == "int4")
        assert params is not None, "the plan has refused weights that are not finite"
        return Scheme(form, 1, params.scale, params.scale)

    def _store(self, weights: Weights, solutions: Sequence[Solution], axis: int) -> None:
        """The solutions are for runs of its rows (axis 0) or of its columns."""
        form, tensor = weights.form, weights.tensor
        codes = np.concatenate([each.codes[0] for each in solutions], axis)
        scales = np.concatenate([each.scales.reshape(each.codes.shape[1], -1) for each in solutions], axis)
        scales = (scales if form.block_size else scales[:, 0]).reshape(-1)
        params = as_params(scales, np.broadcast_to(np.int64(0), scales.shape), form, 0, tensor.shape)
        weights.store(with_codes(tensor, codes.reshape(-1), form.dtype, params), form)
        self._todo.remove(weights)

    def _checked(self, hessian: Hessian) -> Hessian:
        if not all(np.isfinite(part).all() for half in hessian.halves for part in half):
            cause = "the model computes NaN or infinity on this text"
            raise FileError(self._plans.lm.path, cause, "Check that the float model works, or export it again.")
        return hessian


def _values(solution: Solution) -> Array:
    _, outputs, columns = solution.codes.shape
    scales = solution.scales.reshape(outputs, -1, 1)
    return np.asarray(solution.codes.reshape(outputs, scales.shape[1], -1) * scales).reshape(outputs, columns)
