"""Keeps the codes that quantization-aware training gave a model's weights.

The weights become float constants on their trained grid. Their `recorded_range` holds the grid: 127 steps to each side.
"""

from __future__ import annotations

import numpy as np

from qtool.model import ArrayBuffer, Model, Operator, Quantization, Tensor
from qtool.model.dtypes import code_range
from qtool.transforms.canonicalize.fold_constants import fold_constants, fold_reordered_constants
from qtool.transforms.canonicalize.trained_ranges import fake_grid, simulations
from qtool.transforms.layers import is_float_constant

_STEPS = 127


def fold_trained_weights(model: Model) -> None:
    if not simulations(model):
        return
    for graph in model.graphs:
        fold_reordered_constants(graph)
        graph.operators = [step for op in graph.operators for step in _with_codes(op)]
        graph.tidy()
    for tensor in model.tensors():
        if tensor.is_constant and tensor.quantization and not tensor.quantization.block_size:
            reach = _STEPS * tensor.quantization.scale.astype(np.float64)
            tensor.recorded_range = -reach, reach
    fold_constants(model)
    for graph in model.graphs:
        fold_reordered_constants(graph)
        graph.tidy()


def trained_scales(weights: Tensor, axis: int, codes: tuple[int, int]) -> Quantization | None:
    """If the weights still lie on their trained grid, and it fits symmetric codes within these bounds."""
    if weights.recorded_range is None or weights.recorded_range[1].size not in (1, weights.shape[axis]):
        return None
    scale = (weights.recorded_range[1] / _STEPS).astype(np.float32)
    if not (scale > 0).all():
        return None
    params = Quantization(scale, np.zeros(scale.size, np.int64), axis if scale.size > 1 else 0)
    steps = weights.real() / params.spread(weights.shape)[0]
    whole = np.rint(steps)
    # A QUANTIZE cannot say that training left out the lowest code, so a clipped weight may stand one below it.
    lowest = -128 if codes[0] == -_STEPS else codes[0]
    return params if lowest <= whole.min() and whole.max() <= codes[1] and np.abs(steps - whole).max() < 1e-3 else None


def _with_codes(op: Operator) -> list[Operator]:
    if op.kind not in ("QUANTIZE", "FAKE_QUANT") or not is_float_constant(op.input(0)):
        return [op]
    weights, result = op.operand(0), op.outputs[0]
    if op.kind == "FAKE_QUANT":
        params, limits = fake_grid(op)
        codes = _round_into(Tensor(f"{result.name}/codes", (), "int32", quantization=params), weights, limits)
        return [Operator("DEQUANTIZE", [codes], [result])]
    if not result.quantization or result.dtype not in ("int8", "uint8", "int16"):
        return [op]
    _round_into(result, weights, code_range(result.dtype))
    return []


def _round_into(result: Tensor, weights: Tensor, limits: tuple[int, int]) -> Tensor:
    assert result.quantization is not None
    scale, zero_point = result.quantization.spread(weights.shape)
    steps = (weights.real() / scale).astype(np.float64)
    codes = np.clip(np.trunc(steps + np.copysign(0.5, steps)) + zero_point, *limits)  # halves round away from zero
    result.shape, result.data = weights.shape, ArrayBuffer(codes.astype(result.dtype))
    return result
