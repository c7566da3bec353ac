"""Finds outputs that take their level or their size from an input, as a forecaster's or a simulator's do.

The input is no part of what the model knows. Counted as signal, it gives 40 dB to a model that has lost it all.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.runtime.litert import Program, Session
from qtool.runtime.subsets import SampleId, Subset, run_subsets, sample_ids
from qtool.transforms.cut import has_opaque_operators

_DWARFED = 10  # the rms of the sum over that of the correction


class _Sum(NamedTuple):
    total: Tensor
    given: Tensor
    correction: Tensor


def rescaled_outputs(graph: Graph) -> set[int]:
    """Those that are multiplied by a statistic of their input, so that a few large samples hide all the others."""
    if not any(has_trait(op, Trait.SUMMARIZES) for op in graph.operators):
        return set()
    given, learned = _given_and_learned(graph, {tensor for tensor in graph.inputs if tensor.dtype == "float32"})
    statistics = set[Tensor]()
    for op in graph.operators:
        is_statistic = has_trait(op, Trait.SUMMARIZES) or not statistics.isdisjoint(op.operands)
        if is_statistic and not given.isdisjoint(op.outputs):
            statistics.update(op.outputs)
    producers, found = graph.producers(), set()
    for position, output in enumerate(graph.outputs):
        # One value does not show its sample's size, since it may be near zero by chance.
        last = _last_join(output, producers) if output.size > 1 else None
        if last and last.kind == "ADD" and len(scaled := learned.intersection(last.operands)) == 1:
            last = _last_join(scaled.pop(), producers)
        if last and last.kind == "MUL" and all(not side.isdisjoint(last.operands) for side in (statistics, learned)):
            found.add(position)
    return found


def correction_shares(model: Model, subsets: Sequence[Subset]) -> dict[int, Array]:
    """For each output that is an input plus a small correction: by column, the correction's rms over its spread."""
    graph = model.graphs[subsets[0].samples.graph_index]
    if not (sums := _residual_sums(graph)) or has_opaque_operators(model):
        return {}
    found: dict[SampleId, dict[int, Sequence[Array]]] = {}

    def record(session: Session, sample: SampleId, _: object) -> None:
        found[sample] = {at: np.broadcast_arrays(*map(session.read, tensors)) for at, tensors in sums.items()}

    with Program(model) as program:
        run_subsets(subsets, program.observing_session, record, threads=1)
    shares = {}
    for position in sums:
        width = max([1, *graph.outputs[position].declared_shape[-1:]])
        rows = [np.reshape(found[at][position], (len(_Sum._fields), -1, width)) for at in sample_ids(subsets)]
        total, given, correction = np.concatenate(rows, axis=1, dtype=np.float64)
        is_dwarfed = 0 < _DWARFED**2 * np.square(correction).sum() < np.square(total).sum() < np.inf
        if is_dwarfed and not _is_mask(given):
            sizes, spreads = np.sqrt(np.square(correction).mean(axis=0)), total.std(axis=0)
            shares[position] = np.divide(sizes, spreads, out=np.ones(width), where=(sizes > 0) & (sizes < spreads))
    return shares


def _is_mask(values: Array) -> bool:
    """One is added to logits too, and is zero or one other number."""
    return len(np.unique(values[values != 0])) <= 1


def _residual_sums(graph: Graph) -> dict[int, _Sum]:
    if not any(op.kind in ("ADD", "SUB") for op in graph.operators):
        return {}
    given, learned = _given_and_learned(graph, set(graph.inputs))
    producers, sums = graph.producers(), {}
    for position, output in enumerate(graph.outputs):
        if (last := _last_join(output, producers)) and last.kind in ("ADD", "SUB"):
            inputs, corrections = given.intersection(last.operands), learned.intersection(last.operands)
            if inputs and corrections:
                sums[position] = _Sum(last.outputs[0], inputs.pop(), corrections.pop())
    return sums


def _given_and_learned(graph: Graph, inputs: set[Tensor]) -> tuple[set[Tensor], set[Tensor]]:
    """The tensors that follow from these inputs without any weights, and those that weights have a part in."""
    given, learned = set(inputs), set[Tensor]()
    for op in graph.operators:
        if record_of(op).weight_positions or op.subgraphs or not learned.isdisjoint(op.operands):
            learned.update(op.outputs)
        elif not given.isdisjoint(op.operands):
            given.update(op.outputs)
    return given, learned


def _last_join(tensor: Tensor, producers: Mapping[Tensor, Operator]) -> Operator | None:
    """A picture is left out, since it is shown in 8 bits however it was made."""
    last = producers.get(tensor) if tensor.dtype == "float32" and len(tensor.shape) < 4 else None
    while last and (source := _only_source(last)):
        last = producers.get(source)
    return last


def _only_source(op: Operator) -> Tensor | None:
    """Of an operator that at most reshapes, scales and shifts its values."""
    if has_trait(op, Trait.RESHAPES):
        return op.operand(0)
    varying = [tensor for tensor in op.operands if not tensor.is_constant]
    return varying[0] if has_trait(op, Trait.ARITHMETIC) and len(varying) == 1 else None
