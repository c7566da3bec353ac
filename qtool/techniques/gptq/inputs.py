"""What each layer of a graph gets as its input in the quantized model, and should make of it, for many samples."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from qtool.evaluation.importance import by_position, importance
from qtool.evaluation.saliency import OutputSaliency, Rows
from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.options.efforts import FitBudget
from qtool.runtime.litert import to_stored
from qtool.runtime.steps import is_ordered
from qtool.runtime.subsets import Subset, at_most, sample_ids
from qtool.techniques.technique import Context
from qtool.transforms import layers
from qtool.workers import map_in_order
from qtool.workloads.calibration.collect import values_of
from qtool.workloads.executor import Calls, Dataflow, LayerwiseExecutor, live_bytes, seed_tensors
from qtool.workloads.hessians import patches
from qtool.workloads.hessians.moments import LayerInputs
from qtool.workloads.hessians.padding import live_tokens
from qtool.workloads.hessians.reference_outputs import positions_alone, reference_outputs
from qtool.workloads.hessians.rows import RowChoice

MEMORY_CAP = 1 << 30  # for the activations of all samples and graphs, float and quantized together
_FREE_MEMORY, _FREE_SAMPLES = 1 << 22, 512  # small models take more samples than the budget says, up to these
_FEWEST_COLUMNS = (512, 192)  # short filters get as many rows as these would: without groups, and with


class GraphInputs:
    def __init__(
        self,
        models: tuple[Model, Model],
        index: int,
        counterparts: Mapping[Operator, Operator],
        subsets: Sequence[Subset],
        context: Context,
        simulate: bool,
        threads: int,
    ) -> None:
        """`models` are the float and the quantized one, and `counterparts` pairs their layers, in order."""
        model, quantized = models
        graph, twin, saliency = model.graphs[index], quantized.graphs[index], context.saliencies.get(index)
        seeds = _seeds(model, graph, subsets, threads)
        stored = {t: [to_stored(t, x) for x in xs] for t, xs in zip(seed_tensors(twin), seeds.values(), strict=True)}
        live = live_tokens(model, index, seeds, sample_ids(subsets))
        weights = None
        if saliency and context.row_weights:
            weights = map_in_order(partial(_importance, graph, saliency), context.row_weights(subsets), threads)

        def choose_rows(op: Operator) -> RowChoice:
            own = live if op.kind == "FULLY_CONNECTED" else None
            if weights:
                own = [maps[op] for maps in weights] if op in weights[0] else None
            return RowChoice(_row_budget(op, context.budget), len(seeds[graph.inputs[0]]), own)

        self._corrects_earlier_layers = context.corrects_earlier_layers
        self._choose_rows = choose_rows
        self._find_references = partial(reference_outputs, model, graph, seeds, choose_rows, threads)
        self._references = self._find_references(list(counterparts))
        self._float_executor = partial(LayerwiseExecutor, model, Dataflow([Calls(graph)]), seeds, threads=threads)
        self._inputs = {op: layers.input_of(counterpart) for op, counterpart in counterparts.items()}
        flow, wanted = Dataflow([Calls(twin)]), self._inputs.values()
        self._actual = LayerwiseExecutor(quantized, flow, stored, wanted, threads, simulate=simulate)

    def of_next(self, op: Operator) -> LayerInputs:
        """For each of the layers in turn."""
        actual, params = self._actual.take(self._inputs[op]), self._inputs[op].quantization
        if self._corrects_earlier_layers:
            return LayerInputs(actual, params, next(self._references))
        return LayerInputs(actual, params, positions_alone(op, actual, self._choose_rows(op)))

    def float_preview(self, ops: Sequence[Operator]) -> Iterator[LayerInputs]:
        """The float model's inputs to some of the layers."""
        executor = self._float_executor(map(layers.input_of, ops))
        for op, references in zip(ops, self._find_references(ops), strict=True):
            yield LayerInputs(executor.take(layers.input_of(op)), None, references)


def _row_budget(op: Operator, budget: FitBudget) -> int:
    groups, _, columns = patches.grouped_shape(op)
    return min(budget.rows_per_column * max(columns, _FEWEST_COLUMNS[groups > 1]), budget.rows)


def _importance(graph: Graph, saliency: OutputSaliency, rows: Rows) -> dict[Operator, Array]:
    """For one sample, the weight of each output position of each layer."""
    maps, ops = importance(graph, saliency, rows), filter(layers.is_layer, graph.operators)
    return {op: weights for op in ops if (weights := by_position(maps, op.outputs[0])) is not None}


def choose_samples(graph: Graph, subsets: list[Subset], budget: FitBudget, memory: int) -> list[Subset]:
    """As many as the budget and the memory allow."""
    first = sum(array.size for array in subsets[0].samples[0])
    each = 2 * live_bytes(graph) * max(first // max(sum(tensor.size for tensor in graph.inputs), 1), 1)
    return at_most(subsets, max(min(max(budget.samples, min(_FREE_MEMORY // each, _FREE_SAMPLES)), memory // each), 1))


def _seeds(model: Model, graph: Graph, subsets: Sequence[Subset], threads: int) -> dict[Tensor, list[Array]]:
    """The values that an executor starts from."""
    tensors = seed_tensors(graph)
    found: Sequence[Sequence[Array]]
    if tensors == graph.inputs and not any(is_ordered(subset.samples) for subset in subsets):
        found = map_in_order(lambda sample: sample[0][sample[1]], sample_ids(subsets), threads)
    else:  # state comes from the float model, so that the steps can be taken in any order
        found = values_of(model, tensors, subsets)
    return {tensor: [arrays[position] for arrays in found] for position, tensor in enumerate(tensors)}
