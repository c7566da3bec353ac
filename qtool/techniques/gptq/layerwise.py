"""Goes through the layers in order, and fits each to the input that the quantized layers before it produce.

Layers that share weights are fitted together, on the sum of their statistics, and all get the same codes.
"""

from __future__ import annotations

from collections import Counter, deque
from collections.abc import Mapping, Sequence

from qtool.model import Buffer, Model, Operator, Tensor
from qtool.options.efforts import FitBudget
from qtool.plan.front_end import spectrogram_operators
from qtool.plan.planner import Plan, Slot
from qtool.plan.prepared import Prepared
from qtool.plan.rewrite import rewrite
from qtool.solvers.hessian import Hessian
from qtool.targets.modes import STATIC
from qtool.techniques.gptq import fit
from qtool.techniques.gptq.inputs import MEMORY_CAP, GraphInputs, choose_samples
from qtool.techniques.technique import Context, Technique
from qtool.transforms import layers
from qtool.transforms.canonicalize.fold_constants import dequantized
from qtool.transforms.cut import before_opaque_operators
from qtool.transforms.legalize.gates import is_gate
from qtool.transforms.weight_groups import weight_groups
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.moments import LayerInputs, Moments, measure, pooled

_BIAS_BYTES, _SAVED_BYTES = 8, 3  # for each output channel, and on each weight


def _applies(prepared: Prepared) -> bool:
    return prepared.settings.mode != "float16" and any(map(layers.is_layer, prepared.model.operators()))


def _add_biases(prepared: Prepared, _: Context) -> bool:
    """Not to the steps of an unrolled loop, if their own biases and scales would take all that int8 weights save."""
    gains_much = prepared.settings.weights == "int4" or prepared.settings.mode == "int16"  # 2 to 3 dB
    for group in weight_groups(prepared.model):
        columns = patches.grouped_shape(group.layers[0])[2]
        if gains_much or _BIAS_BYTES * (len(group.layers) - 1) <= _SAVED_BYTES * columns:
            layers.add_missing_biases(group.layers)
    return True


def fit_layers(prepared: Prepared, plan: Plan, context: Context) -> dict[Slot, Tensor]:
    """New weights and biases. Layers in loops and branches keep theirs, unless they share them with others."""
    behind_pooling = _behind_pooling(prepared.model)
    in_float = _run_in_float(plan, behind_pooling)
    if any(decision.precision in STATIC for decision in plan.decisions.values()):
        return _Pass(prepared, plan, context, behind_pooling, in_float).run()
    ops = list(prepared.model.operators())
    key = tuple((op.kind, op in in_float, _planned_data(plan, op)) for op in ops)
    if key not in context.float_fits:
        fitted = _Pass(prepared, plan, context, behind_pooling, in_float).run()
        numbers = {op: number for number, op in enumerate(ops)}
        context.float_fits[key] = {(numbers[op], position): tensor for (op, position), tensor in fitted.items()}
    return {(ops[number], position): tensor for (number, position), tensor in context.float_fits[key].items()}


def _planned_data(plan: Plan, op: Operator) -> Buffer | None:
    return plan.constants[op, 1].data if (op, 1) in plan.constants else None


class _Pass:
    def __init__(
        self, prepared: Prepared, plan: Plan, context: Context, behind_pooling: set[Operator], in_float: set[Operator]
    ) -> None:
        self._plan, self._context, self._threads = plan, context, prepared.settings.threads
        self._fitted: dict[Slot, Tensor] = {}
        self._users = plan.weight_users()
        self._behind_pooling, self._in_float = behind_pooling, in_float

        target, model = prepared.settings.target, before_opaque_operators(prepared.model)
        rewritten = rewrite(prepared.model, plan, target, "tflite")
        quantized, self._counterparts = before_opaque_operators(rewritten.model), rewritten.operators
        indices = dict.fromkeys(subset.samples.graph_index for subset in context.fitting)
        unbiased = {weights for weights, users in self._users.items() if any(_lacks_bias(op) for op, _ in users)}
        self._queues: dict[GraphInputs, list[Operator]] = {}
        for index in indices:
            graph = model.graphs[index]
            todo = [op for op in graph.operators if layers.is_layer(op) and (op, 1) in plan.weight_schemes]
            todo = [op for op in todo if plan.constants[op, 1] not in unbiased]
            todo = [op for op in todo if not is_gate(op, prepared.stats)]  # its one weight for each channel is exact
            # A fit would serve the loud sounds, and push quiet ones below zero ahead of the logarithm.
            spectrogram = spectrogram_operators(graph)
            todo = [op for op in todo if op not in spectrogram and not self._multiplies_biases(op)]
            if todo and graph.inputs:
                subsets = [subset for subset in context.fitting if subset.samples.graph_index == index]
                budget = _budget_for(todo, plan, context.budget)
                subsets = choose_samples(graph, subsets, budget, MEMORY_CAP // len(indices))
                simulate = target.needs_simulation(quantized)
                pairs = {op: self._counterparts[op] for op in todo}
                for op in todo:
                    self._run_with((op, 1), plan.constants[op, 1])
                inputs = GraphInputs((model, quantized), index, pairs, subsets, context, simulate, self._threads)
                self._queues[inputs] = todo

    def run(self) -> dict[Slot, Tensor]:
        weights = {op: self._plan.constants[op, 1] for todo in self._queues.values() for op in todo}
        inputs = {op: graph for graph, todo in self._queues.items() for op in todo}
        rounds = _in_rounds(list(self._queues.values()), weights)
        first_rounds = {weights[ops[0]]: ops for ops in reversed(rounds)}
        ahead = self._preview({op for op in weights if op not in first_rounds[weights[op]]})
        for done, ops in enumerate(rounds, 1):
            planned, found = weights[ops[0]], {op: inputs[op].of_next(op) for op in ops}
            refits = ops is first_rounds[planned] and self._refits(planned, found)
            measured = {op: moments for op in ops if (moments := measure(op, found.pop(op), refits, self._threads))}
            if refits and measured:
                hessians = [*(each.hessian for each in measured.values()), *ahead.pop(planned, [])]
                self._fit_weights(self._users[planned], pooled(hessians))
            for op, moments in measured.items():
                self._set_bias(op, moments)
            self._context.progress("Refining weights", done, len(rounds))
        return self._fitted

    def _multiplies_biases(self, op: Operator) -> bool:
        """Each step of an unrolled loop would get a float bias of its own, and together they outweigh the weights."""
        copies = len(self._users[self._plan.constants[op, 1]]) - 1
        return _is_mild(op, self._plan) and 4 * copies > patches.grouped_shape(op)[2]

    def _may_refit(self, planned: Tensor) -> bool:
        return fit.can_refit(self._plan, self._users[planned], self._context.budget)

    def _refits(self, planned: Tensor, found: Mapping[Operator, LayerInputs]) -> bool:
        """One row a sample tells little about many columns, so it serves only where their rounding does real harm."""
        users, budget = self._users[planned], self._context.budget
        if not self._may_refit(planned):
            return False
        if planned.dtype != "int8" or not all(op in self._behind_pooling for op, _ in users):
            return True
        return any(
            patches.grouped_shape(op)[2] <= budget.pooled_columns or fit.rounds_coarsely(op, planned, inputs)
            for op, inputs in found.items()
        )

    def _preview(self, late: set[Operator]) -> dict[Tensor, list[Hessian]]:
        """A later user's input depends on the very weights that are to be fitted, so the float model's stands in."""
        ahead: dict[Tensor, list[Hessian]] = {}
        for graph, todo in self._queues.items():
            ops = [op for op in todo if op in late and self._may_refit(self._plan.constants[op, 1])]
            for op, found in zip(ops, graph.float_preview(ops), strict=True):
                if moments := measure(op, found, True, self._threads):
                    planned = self._plan.constants[op, 1]
                    ahead[planned] = [pooled([*ahead.get(planned, []), moments.hessian])]
        return ahead

    def _fit_weights(self, users: list[Slot], hessian: Hessian) -> None:
        stored = fit.fit_weights(self._plan, users, hessian, self._context.budget, self._threads)
        for slot in users:
            self._set(slot, stored)
            if layers.is_layer(slot[0]):  # the scale of an integer bias follows that of the weights
                self._set_bias(slot[0], None)

    def _set_bias(self, op: Operator, moments: Moments | None) -> None:
        stored = self._fitted.get((op, 1), self._plan.constants[op, 1])
        position = layers.role_of(op).bias
        assert position is not None
        self._set((op, position), fit.corrected_bias(op, self._plan, stored, moments))

    def _set(self, slot: Slot, tensor: Tensor) -> None:
        self._fitted[slot] = tensor
        self._run_with(slot, tensor)

    def _run_with(self, slot: Slot, tensor: Tensor) -> None:
        op, position = slot
        self._counterparts[op].inputs[position] = dequantized(tensor) if op in self._in_float else tensor.replace()


def _lacks_bias(op: Operator) -> bool:
    """A fit counts on a bias to correct, and `_add_biases` gave this layer none."""
    return layers.is_layer(op) and layers.bias_of(op) is None


def _is_mild(op: Operator, plan: Plan) -> bool:
    """With float activations and 8-bit weights there is little to correct."""
    return plan.precision_of(op) not in STATIC and plan.weight_schemes[op, 1].dtype == "int8"


def _budget_for(ops: Sequence[Operator], plan: Plan, budget: FitBudget) -> FitBudget:
    """Half the samples are enough for mild layers."""
    return budget._replace(samples=budget.samples // 2) if all(_is_mild(op, plan) for op in ops) else budget


def _behind_pooling(model: Model) -> set[Operator]:
    """The layers of a convolutional model that get one row a sample, such as a classifier or a squeeze-excitation."""
    ops = list(filter(layers.is_layer, model.operators()))
    single = {op for op in ops if op.outputs[0].size == layers.output_channels(op)}
    return single if any(op.kind != "FULLY_CONNECTED" and op not in single for op in ops) else set()


def _run_in_float(plan: Plan, behind_pooling: set[Operator]) -> set[Operator]:
    """A fit shrinks the weights that read the noise of dynamic range. That serves a dense model, by up to 8 dB.

    In a convolutional one, pooling averages that noise away and the shrinking stays, so there the fit does not see it.
    """
    return {
        op
        for op, (precision, *_) in plan.decisions.items()
        if precision == "weight-only"
        or (precision == "dynamic" and layers.is_layer(op) and (op.kind != "FULLY_CONNECTED" or op in behind_pooling))
    }


def _in_rounds(graphs: Sequence[Sequence[Operator]], weights: Mapping[Operator, Tensor]) -> list[list[Operator]]:
    """Merges the graphs' orders. Each round takes the next layer of every graph that has the same weights next."""
    queues, pending, rounds = list(map(deque, graphs)), Counter(weights.values()), []
    while queues := [queue for queue in queues if queue]:
        ready = Counter(weights[queue[0]] for queue in queues)
        chosen = next((each for each in ready if ready[each] == pending[each]), next(iter(ready)))
        rounds.append([queue.popleft() for queue in queues if weights[queue[0]] is chosen])
        pending[chosen] -= ready[chosen]
    return rounds


GPTQ = Technique("sweep", _applies, edit=_add_biases, fit=fit_layers)
