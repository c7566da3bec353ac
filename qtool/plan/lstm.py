"""The full-integer UNIDIRECTIONAL_SEQUENCE_LSTM: int8 input, weights and output, and an int16 cell."""

from __future__ import annotations

import math

from qtool.model import Operator, Quantization, Tensor
from qtool.transforms.layers import is_float_constant

KIND = "UNIDIRECTIONAL_SEQUENCE_LSTM"
OUTPUT_STATE, CELL_STATE = 18, 19
GATE_BIASES = {12: 1, 13: 2, 14: 3, 15: 4}  # each with the input weights whose products it is added to

_PEEPHOLES_PROJECTION_AND_NORMS = (9, 10, 11, 16, 17, 20, 21, 22, 23)
_GATE_SCALE = 2.0**-12  # what the kernel assumes without layer normalization
_MAX_CELL = 64  # the kernel needs at least nine bits of fraction


def misfit(op: Operator) -> str | None:
    if any(map(op.input, _PEEPHOLES_PROJECTION_AND_NORMS)) or op.options.get("diagonal_recurrent_tensors"):
        return "qtool has no full-integer LSTM with peepholes, projection or layer normalization"
    if op.activation != "TANH":
        return "the integer LSTM kernel only has the tanh activation"
    if not all(tensor is None or is_float_constant(tensor) for tensor in op.inputs[1:16]):
        return "its weights are computed at run time"
    return None


def cell_scale(op: Operator, last_peak: float) -> float:
    """A run shows only the last step's cell. But each step adds less than 1, which bounds all the others."""
    steps = op.operand(0).shape[0 if op.options.get("time_major") else 1]
    dynamic = -1 in op.operand(0).declared_shape[1:]
    reach = _MAX_CELL if dynamic else min(max(steps, 2 * last_peak, 8), _MAX_CELL)
    return float(2.0 ** (math.ceil(math.log2(reach)) - 15))


def intermediates(op: Operator) -> list[Tensor]:
    """Tensors that only carry scales: one for each gate, and the hidden state's, which is the output's."""
    gates = [
        Tensor(f"{op.name}/{gate}_gate", (0,), "int16", quantization=Quantization.per_tensor(_GATE_SCALE))
        for gate in ("input", "forget", "cell", "output")
    ]
    return [*gates, Tensor(f"{op.name}/hidden", (0,), op.outputs[0].dtype, quantization=op.outputs[0].quantization)]
