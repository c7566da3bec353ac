"""What each layer of a graph gets as its input in the quantized model, and should make of it, for many samples."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from functools import partial

from qtool.calibration.collect import values_of
from qtool.evaluation.focus import Focus
from qtool.evaluation.importance import by_position, importance
from qtool.model import Array, Model, Operator, Tensor
from qtool.quantizer.options.efforts import FitBudget
from qtool.quantizer.techniques.gptq.aims import find_aims
from qtool.quantizer.techniques.gptq.moments import LayerInputs
from qtool.quantizer.techniques.gptq.padding import live_tokens
from qtool.quantizer.techniques.gptq.rows import RowChoice, row_budget
from qtool.quantizer.techniques.gptq.walker import Walker, live_bytes, seed_tensors
from qtool.quantizer.techniques.technique import Context
from qtool.runtime.litert import Program, to_stored
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset, at_most, sample_ids
from qtool.transforms import layers
from qtool.workers import map_in_order

MEMORY_CAP = 1 << 30  # for the activations of all samples and graphs, float and quantized together
_FREE_MEMORY, _FREE_SAMPLES = 1 << 22, 512  # small models take more samples than the budget says, up to these


class GraphInputs:
    def __init__(
        self,
        models: tuple[Model, Model],
        index: int,
        ops: Sequence[Operator],
        seeds: dict[Tensor, list[Array]],
        context: Context,
        simulate: bool,
        threads: int,
    ) -> None:
        """`models` are the float and the quantized one."""
        model, quantized = models
        graph, twin, focus = model.graphs[index], quantized.graphs[index], context.focuses.get(index)
        stored = {t: [to_stored(t, x) for x in xs] for t, xs in zip(seed_tensors(twin), seeds.values(), strict=True)}
        live = live_tokens(model, index, seeds)
        weights = _importance(model, index, seeds, focus) if focus else None

        def choose_rows(op: Operator) -> RowChoice:
            own = live if op.kind == "FULLY_CONNECTED" else None
            if weights:
                own = [maps[op] for maps in weights] if op in weights[0] else None
            return RowChoice(row_budget(op, context.budget), len(seeds[graph.inputs[0]]), own)

        self._find_aims = partial(find_aims, model, graph, seeds, choose_rows, threads)
        self._aims = self._find_aims(ops)
        self._float_walker = partial(Walker, model, graph, seeds, threads)
        self._actual = Walker(quantized, twin, stored, threads, simulate)

    def of_next(self, counterpart: Operator) -> LayerInputs:
        """For each of the layers in turn, given its operator in the quantized model."""
        position = layers.input_position(counterpart)
        actual = self._actual.input_of(counterpart, position)
        return LayerInputs(actual, counterpart.operand(position).quantization, next(self._aims))

    def float_preview(self, ops: Sequence[Operator]) -> Iterator[LayerInputs]:
        """The float model's inputs to some of the layers."""
        walker = self._float_walker()
        for op, aims in zip(ops, self._find_aims(ops), strict=True):
            yield LayerInputs(walker.input_of(op, layers.input_position(op)), None, aims)


def _importance(
    model: Model, index: int, seeds: dict[Tensor, list[Array]], focus: Focus
) -> list[dict[Operator, Array]]:
    """For each sample, the weight of each output position of each layer."""
    graph, found = model.graphs[index], []
    ops = list(filter(layers.is_layer, graph.operators))
    with Program(model) as program:
        session = program.session(index)
        for sample in zip(*(seeds[tensor] for tensor in graph.inputs), strict=True):
            maps = importance(graph, focus, session.run(sample))
            found.append({op: rows for op in ops if (rows := by_position(maps, op.outputs[0])) is not None})
    return found


def choose_seeds(
    model: Model, index: int, subsets: list[Subset], budget: FitBudget, memory: int, threads: int
) -> dict[Tensor, list[Array]]:
    """The values that a walk starts from, for as many samples as the budget and the memory allow."""
    graph, tensors = model.graphs[index], seed_tensors(model.graphs[index])
    first = sum(array.size for array in subsets[0].samples[0])
    each = 2 * live_bytes(graph) * max(first // max(sum(tensor.size for tensor in graph.inputs), 1), 1)
    subsets = at_most(
        subsets, max(min(max(budget.samples, min(_FREE_MEMORY // each, _FREE_SAMPLES)), memory // each), 1)
    )
    found: Sequence[Sequence[Array]]
    if tensors == graph.inputs and not any(is_ordered(subset.samples) for subset in subsets):
        found = map_in_order(lambda sample: sample[0][sample[1]], sample_ids(subsets), threads)
    else:  # state comes from the float model, so that the steps can be taken in any order
        found = values_of(model, tensors, subsets, threads=1)
    return {tensor: [arrays[position] for arrays in found] for position, tensor in enumerate(tensors)}
