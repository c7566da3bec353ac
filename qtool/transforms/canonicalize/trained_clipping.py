"""A trained range also clips. 8-bit codes do that by themselves, and any wider type needs operators for it."""

from __future__ import annotations

from collections.abc import Callable, Iterator

from qtool.model import Model, Operator, Tensor, constant
from qtool.model.dtypes import STEPS_OF_8_BITS
from qtool.operators import EVERYTHING, Range, Trait, has_trait
from qtool.transforms.canonicalize.trained_ranges import simulations
from qtool.transforms.statistics import Statistics
from qtool.transforms.useful_ranges import possible_outputs


def keep_trained_clipping(
    model: Model, stats: Statistics, precision_of: Callable[[Tensor], str]
) -> dict[Operator, Tensor]:
    """Puts it ahead of each simulation, to outlast `take_trained_ranges`. Returns what each new operator clips."""
    clips = {}
    for graph, found in simulations(model).items():
        writers, readers = graph.producers(), graph.consumers()
        for simulation in found:
            source, first, limits = simulation.source, simulation.operators[0], simulation.range
            is_shared, writer = len(readers[source]) > 1 or source in graph.outputs, writers.get(source)
            reach = possible_outputs(writer) if writer else EVERYTHING
            fuses = writer and not is_shared and has_trait(writer, Trait.FUSES_ACTIVATION) and reach == EVERYTHING
            for kind, limit in _clips(limits, reach, precision_of(source), bool(fuses)):
                if source not in stats.ranges and not is_shared:
                    stats.set_range(source, limits)
                clipped = source.replace(name=f"{source.name}/{kind}", origin=None)
                bounds = [] if kind == "RELU" else [constant(f"{clipped.name}/limit", limit)]
                op = Operator(kind, [first.operand(0), *bounds], [clipped])
                graph.operators.insert(graph.operators.index(first), op)
                first.inputs[0], clips[op] = clipped, source
                stats.set_range(clipped, limits)
        graph.list_new_tensors()
    return clips


def _clips(limits: Range, reach: Range, precision: str, fuses: bool) -> Iterator[tuple[str, float]]:
    low, high = limits
    slack = 1.5 * (high - low) / STEPS_OF_8_BITS  # a range of -128 to 127 steps counts as symmetric
    if precision in ("int8", "uint8"):
        kept = limits
    elif precision == "int16":
        kept = min(low, -high), max(high, -low)
    else:
        kept = EVERYTHING
    # Exporters drop a ReLU that the range makes redundant. Fused, it is free, and holds if a search widens the layer.
    if max(kept[0], reach[0]) < low - slack or (fuses and low == 0):
        yield ("RELU" if low == 0 else "MAXIMUM"), low
    if min(kept[1], reach[1]) > high + slack:
        yield "MINIMUM", high
