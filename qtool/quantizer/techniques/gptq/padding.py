"""Finds the tokens that are only padding, so that no layer is fitted to them."""

from __future__ import annotations

import numpy as np

from qtool.evaluation.sensitivity import Overwriting, SensitivityProbe
from qtool.evaluation.sqnr import decibels, energies
from qtool.model import Array, Model, Tensor
from qtool.runtime.litert import Program
from qtool.transforms import layers

_UNCHANGED_DB = 60.0  # far below any error of quantization, and far above that of float32


def live_tokens(model: Model, index: int, seeds: dict[Tensor, list[Array]]) -> list[Array] | None:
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
        if not masks[emptiest].all() and _ignores_rows(model, index, sample, ~masks[emptiest]):
            return masks
    return None


def _ignores_rows(model: Model, index: int, sample: list[Array], rows: Array) -> bool:
    """Whether the outputs stay the same with these rows negated in the input of every dense layer."""
    dense = (op for op in model.graphs[index].operators if op.kind == "FULLY_CONNECTED" and layers.is_layer(op))
    tensors = list(dict.fromkeys(op.operand(0) for op in dense if layers.reads_channels(op)))
    with Program(model) as program:
        session = program.session(index, "builtin", keep_tensors=True)
        expected = session.run(sample)
        values = {tensor: session.read(tensor) for tensor in tensors}
    by_token = {tensor: each for tensor, each in values.items() if each.size == rows.size * each.shape[-1]}
    if not by_token:
        return False
    for each in by_token.values():
        each.reshape(rows.size, -1)[rows] *= -1
    with SensitivityProbe(model, index, list(by_token)) as probe:
        session = probe.program.session(index, "builtin")
        actual = Overwriting(session, [list(by_token.values())], range(len(by_token))).run(sample)
    return all(decibels(*energies(*pair)) > _UNCHANGED_DB for pair in zip(expected, actual, strict=True))
