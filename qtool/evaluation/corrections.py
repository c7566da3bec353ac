"""Finds outputs that are an input plus a small correction, as a forecaster's or a simulator's are.

The input is no part of what the model knows. Counted as signal, it gives 40 dB to a model that has lost it all.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qtool.model import Array, Graph, Model, Operator, Tensor
from qtool.operators import Trait, has_trait, record_of
from qtool.runtime.litert import Program, Session
from qtool.runtime.subsets import SampleId, Subset, run_subsets, sample_ids
from qtool.transforms.cut import has_opaque_operators
from qtool.transforms.masked_outputs import are_masks

_DWARFED = 10  # the rms of the sum over that of the correction


def correction_shares(model: Model, subsets: Sequence[Subset]) -> dict[int, float]:
    """For each such output of these samples' graph, the correction's rms as a share of the output's variation."""
    sums = _residual_sums(model.graphs[subsets[0].samples.graph_index])
    if not sums or has_opaque_operators(model):
        return {}
    found: dict[SampleId, dict[Tensor, Array]] = {}

    def record(session: Session, sample: SampleId, _: object) -> None:
        found[sample] = {tensor: session.read(tensor) for pair in sums.values() for tensor in pair}

    with Program(model) as program:
        run_subsets(subsets, program.observing_session, record, threads=1)
    shares = {}
    for position, tensors in sums.items():
        total, correction = (np.hstack([found[at][t].ravel() for at in sample_ids(subsets)]) for t in tensors)
        total = total[~are_masks(total)]  # a mask is added to logits too
        if 0 < _DWARFED * _rms(correction) < _rms(total):
            variation = _rms(total - total.mean())
            shares[position] = min(_rms(correction) / variation, 1) if variation else 1
    return shares


def _rms(values: Array) -> float:
    return math.sqrt(np.square(values, dtype=np.float64).mean()) if values.size else 0.0


def _residual_sums(graph: Graph) -> dict[int, tuple[Tensor, Tensor]]:
    """The sum and the correction. A picture is left out, since it is shown in 8 bits whatever its correction."""
    if not any(op.kind in ("ADD", "SUB") for op in graph.operators):
        return {}
    given, learned = set(graph.inputs), set[Tensor]()
    for op in graph.operators:
        if record_of(op).weight_positions or op.subgraphs or not learned.isdisjoint(op.operands):
            learned.update(op.outputs)
        elif not given.isdisjoint(op.operands):
            given.update(op.outputs)
    producers, sums = graph.producers(), {}
    for position, output in enumerate(graph.outputs):
        last = producers.get(output)
        while last and (source := _only_source(last)):
            last = producers.get(source)
        if last and last.kind in ("ADD", "SUB") and output.dtype == "float32" and len(output.shape) < 4:
            corrections = learned.intersection(last.operands)
            if corrections and given.intersection(last.operands):
                sums[position] = last.outputs[0], corrections.pop()
    return sums


def _only_source(op: Operator) -> Tensor | None:
    """Of an operator that at most moves, scales and shifts its values."""
    if has_trait(op, Trait.REORDERS):
        return op.operand(0)
    varying = [tensor for tensor in op.operands if not tensor.is_constant]
    return varying[0] if has_trait(op, Trait.ARITHMETIC) and len(varying) == 1 else None
