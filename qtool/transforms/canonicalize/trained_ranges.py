"""Takes the ranges of activations from the operators that simulate quantization in training, and removes those."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from qtool.model import Graph, Model, Operator, Quantization, Tensor
from qtool.model.dtypes import code_range
from qtool.operators import Range, Trait, has_trait, record_of
from qtool.transforms.editing import redirect_readers
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import clamp, keeps_values, passed_on, possible_outputs


class Simulation(NamedTuple):
    """A FAKE_QUANT, or a QUANTIZE and the DEQUANTIZE operators that are its only readers."""

    operators: list[Operator]

    @property
    def source(self) -> Tensor:
        return self.operators[0].operand(0)

    @property
    def results(self) -> list[Tensor]:
        return [op.outputs[0] for op in self.operators if op.kind != "QUANTIZE"]

    @property
    def range(self) -> Range:
        first = self.operators[0]
        if first.kind == "FAKE_QUANT":
            params, (_, last) = fake_grid(first)
            codes = 0, last  # a narrow range keeps its step by gaining the lowest code
        else:
            assert first.outputs[0].quantization is not None
            params, codes = first.outputs[0].quantization, code_range(first.outputs[0].dtype)
        scale, zero_point = params.scale.astype(float), params.zero_point
        return float(((codes[0] - zero_point) * scale).min()), float(((codes[1] - zero_point) * scale).max())


def fake_grid(op: Operator) -> tuple[Quantization, tuple[int, int]]:
    """The parameters of a FAKE_QUANT, moved so that zero has a code, and its first and last code."""
    first, last = int(op.options.get("narrow_range", False)), (1 << op.options.get("num_bits", 0)) - 1
    low, high = op.options.get("min", 0.0), op.options.get("max", 0.0)
    scale = (high - low) / (last - first)
    return Quantization.per_tensor(scale, min(max(math.floor(first - low / scale + 0.5), first), last)), (first, last)


def simulations(model: Model) -> dict[Graph, list[Simulation]]:
    """Of weights and activations, for the graphs that have any. A model that has integer layers is past that stage."""
    if any(record_of(op).is_layer and op.outputs[0].quantization for op in model.operators()):
        return {}
    return {graph: found for graph in model.graphs if (found := list(_simulations(graph)))}


def has_trained_ranges(model: Model) -> bool:
    return any(not each.source.is_constant for found in simulations(model).values() for each in found)


def _simulations(graph: Graph) -> Iterator[Simulation]:
    starts = [
        op for op in graph.operators if op.kind in ("QUANTIZE", "FAKE_QUANT") and op.operand(0).dtype == "float32"
    ]
    readers = graph.consumers() if starts else {}
    for op in starts:
        options, codes = op.options, op.outputs[0]
        if op.kind == "FAKE_QUANT":
            if 2 <= options.get("num_bits", 0) <= 16 and 0 < options.get("max", 0) - options.get("min", 0) < math.inf:
                yield Simulation([op])
        elif codes.quantization and codes not in graph.outputs and {r.kind for r in readers[codes]} == {"DEQUANTIZE"}:
            yield Simulation([op, *readers[codes]])


def take_trained_ranges(model: Model, stats: Statistics) -> dict[Tensor, Range]:
    """Returns the tensors that must get exactly these ranges. `stats` also gains those that follow from them."""
    trained: dict[Tensor, Range] = {}
    for graph, found in simulations(model).items():
        readers = graph.consumers()
        for simulation in found:
            source = simulation.source
            is_shared = len(readers[source]) > 1 or source in trained or source in graph.outputs
            if is_shared and source in stats.ranges:  # or it would share the narrower range of its copy
                trained.setdefault(source, stats.ranges[source])
            for tensor in _remove(graph, simulation, is_shared):
                trained[tensor] = simulation.range
                stats.set_range(tensor, simulation.range)
        graph.tidy()
        _fill_gaps(graph, stats, graph.consumers())
    return trained


def _remove(graph: Graph, simulation: Simulation, is_shared: bool) -> list[Tensor]:
    """Returns the tensors that take its place."""
    source, results = simulation.source, simulation.results
    outputs = [tensor for tensor in results if tensor in graph.outputs]
    writer = graph.producers().get(source) if outputs else None
    if is_shared or len(outputs) > 1 or (outputs and not writer):
        # Others need the source as it is. A copy whose two sides differ in range becomes a conversion.
        place = graph.operators.index(simulation.operators[0])
        graph.operators[place:place] = [Operator("CONCATENATION", [source], [result]) for result in results]
        heirs = results
    else:
        heirs = outputs or [source]
        if writer:
            writer.outputs[writer.outputs.index(source)] = heirs[0]
        redirect_readers(graph, dict.fromkeys(results, heirs[0]))
    graph.operators = [op for op in graph.operators if op not in simulation.operators]
    return heirs


def _fill_gaps(graph: Graph, stats: Statistics, readers: Mapping[Tensor, list[Operator]]) -> None:
    """Training leaves out the tensors whose range follows from a neighbour's."""
    for op in graph.operators:
        if keeps_values(op):
            reach = passed_on(op, stats)
        elif op.kind == "MEAN" or has_trait(op, Trait.CLAMPS):
            reach = clamp(stats.range_of(op.operand(0)) or (-math.inf, math.inf), possible_outputs(op))
        else:
            reach = possible_outputs(op)
        for tensor in op.outputs:
            if tensor.dtype == "float32" and tensor not in stats.ranges and all(map(math.isfinite, reach)):
                stats.set_range(tensor, reach)
    for op in reversed(graph.operators):
        # What these pass on is clipped at the next range anyway.
        if (keeps_values(op) and not has_trait(op, Trait.AVERAGES)) or has_trait(op, Trait.CLAMPS):
            for tensor in map(op.operand, record_of(op).data_inputs(op)):
                if tensor.dtype == "float32" and stats.range_of(tensor) is None and readers[tensor] == [op]:
                    stats.set_range(tensor, stats.ranges.get(op.outputs[0]) if len(op.outputs) == 1 else None)
