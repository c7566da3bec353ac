"""Finds the tokens that are only padding, so that no layer is fitted to them."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from qtool.evaluation.sensitivity import Overwriting, SensitivityProbe
from qtool.evaluation.sqnr import decibels, energies
from qtool.model import Array, Model, Tensor
from qtool.runtime.litert import Program
from qtool.runtime.subsets import SampleId
from qtool.transforms import layers
from qtool.transforms.editing import has_fixed_shape

_UNCHANGED_DB = 60.0  # far below any error of quantization, and far above that of float32


def live_tokens(
    model: Model, index: int, seeds: dict[Tensor, list[Array]], ids: Sequence[SampleId]
) -> list[Array] | None:
    """For each sample, which rows of a dense layer's input can reach the outputs.

    Any input of zeros and ones may be a mask. It is one if the rows at its zeros are measured not to matter.
    """
    graph = model.graphs[index]
    for tensor in graph.inputs:
        if not all(((values == 0) | (values == 1)).all() and values.any() for values in seeds[tensor]):
            continue
        masks = [values.reshape(-1) != 0 for values in seeds[tensor]]
        emptiest = int(np.argmin([mask.mean() for mask in masks]))
        sample = [seeds[port][emptiest] for port in graph.inputs]
        if not masks[emptiest].all() and _ignores_rows(model, index, sample, ids[emptiest], ~masks[emptiest]):
            return masks
    return None


def _ignores_rows(model: Model, index: int, sample: list[Array], sample_id: SampleId, rows: Array) -> bool:
    """Whether the outputs that are read stay the same with these rows negated in the input of every dense layer."""
    dense = (op for op in model.graphs[index].operators if op.kind == "FULLY_CONNECTED" and layers.is_layer(op))
    tensors = list(dict.fromkeys(op.operand(0) for op in dense if layers.reads_channels(op)))
    shapes = _shapes(model, index, sample, tensors)
    by_token = {tensor: shape for tensor, shape in shapes.items() if math.prod(shape[:-1]) == rows.size}
    if not by_token:
        return False
    probe = SensitivityProbe(model, index, list(by_token))
    with probe.program as program:
        session = program.observing_session(index)
        expected = Overwriting(session, [[np.zeros(shape, np.float32) for shape in by_token.values()]], ()).run(sample)
        values = list(map(session.read, probe.computed))
        for each in values:
            each.reshape(rows.size, -1)[rows] *= -1
        actual = Overwriting(session, [values], range(len(values))).run(sample)
    expected, actual = sample_id[0].without_padding(sample_id[1], expected, actual)
    return all(decibels(*energies(*pair)) > _UNCHANGED_DB for pair in zip(expected, actual, strict=True))


def _shapes(model: Model, index: int, sample: list[Array], tensors: list[Tensor]) -> dict[Tensor, tuple[int, ...]]:
    """Only open ones need a run, for which a large model must be written out once more."""
    if all(map(has_fixed_shape, tensors)) and [x.shape for x in sample] == [
        t.shape for t in model.graphs[index].inputs
    ]:
        return {tensor: tensor.shape for tensor in tensors}
    with Program(model) as program:
        session = program.session(index, "builtin", keep_tensors=True)
        session.invoke(sample)
        return {tensor: session.read(tensor).shape for tensor in tensors}
