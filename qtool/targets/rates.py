"""Counts the work in a kernel, and prices it by a processor's table.

A table has a rate for each form, such as "int8" or "undelegated dynamic", and each operator or class of operators.
"""

from __future__ import annotations

import functools
import json
import math
from importlib.resources import files
from typing import NamedTuple

from qtool.model import Operator
from qtool.operators import Trait, has_trait, record_of
from qtool.targets.costs import Kernel
from qtool.targets.cpus import GENERIC
from qtool.transforms.legalize.large_filters import MOST_DEPTHWISE_TAPS

Names = tuple[str, ...]  # the most specific first

MATRIX = "matrix"  # XNNPACK runs FULLY_CONNECTED and a 1x1 CONV_2D with the same kernels
GROUPED = "grouped"  # a product of matrices for each group, whose few channels leave most of a kernel's tile empty
RECURRENT = "recurrent"
_SINGLE_VALUES = "single values"  # a GATHER along the last axis
# These keep their input's scale, and yet compute.
_NOT_MOVEMENTS = ("AVERAGE_POOL_2D", "MAXIMUM", "MINIMUM")
_ALIKE = {
    "TRANSPOSE_CONV": "CONV_2D",
    "CONV_3D": "CONV_2D",
    "BATCH_MATMUL": MATRIX,
    "SUB": "ADD",
    "MINIMUM": "MAXIMUM",
    "SUM": "MEAN",
    "RELU6": "RELU",
}


class Work(NamedTuple):
    names: Names
    values: int = 0  # that it writes or, if it is no layer and reads more, that it reads
    channels: int = 1  # of those values
    taps: float = 0  # a value takes taps * depth products
    depth: int = 1
    inputs: int = 0
    rows: int = 0  # each costs a call, or the start of a loop
    weights: int = 0


class Rate(NamedTuple):
    """Nanoseconds for each. A kernel pads the depth and the channels to multiples of its tile."""

    product: float = 0
    value: float = 0
    input: float = 0
    row: float = 0
    weight: float = 0  # fetching it, which is all that matters for a single row
    tile_depth: int = 1
    tile_channels: int = 1
    hidden: float = 0  # of the time for rows and inputs, behind each product: a wide layer makes up for them

    def nanoseconds(self, work: Work) -> float:
        values = work.values / work.channels * _padded(work.channels, self.tile_channels)
        each = self.value + self.product * work.taps * _padded(work.depth, self.tile_depth)
        ahead = max(work.inputs * self.input + work.rows * self.row - self.hidden * values * work.depth, 0)
        return values * each + ahead + work.weights * self.weight


def _padded(count: int, tile: int) -> int:
    return -(-count // tile) * tile


@functools.cache
def _table(cpu: str) -> dict[str, dict[str, Rate]]:
    rates = json.loads(files("qtool.targets.cpus").joinpath(f"{cpu}.json").read_bytes())["rates"]
    return {form: {name: Rate(**rate) for name, rate in named.items()} for form, named in rates.items()}


@functools.cache
def rate_for(cpu: str, forms: Names, names: Names) -> tuple[Rate, float]:
    """With its factor. What was not measured takes the generic rate, scaled as float convolutions are."""
    for name in names:
        for source in (cpu, GENERIC):
            for form in forms:
                if rate := _table(source).get(form, {}).get(name):
                    return rate, _float_product(cpu) / _float_product(source)
    raise KeyError((forms, names))


def _float_product(cpu: str) -> float:
    rates = _table(cpu)["float32"]
    return (rates.get("CONV_2D") or rates["layer"]).product


def forms_of(kernel: Kernel, work: Work, is_delegated: bool, arithmetic: str) -> Names:
    precision, weights, kind_of_work = kernel.precision, kernel.weights, work.names[-1]
    is_layer, is_int4 = kind_of_work == "layer", bool(weights and weights.dtype == "int4")
    if kind_of_work == RECURRENT:  # never delegated
        return (f"undelegated {precision}", "float32") if precision in ("int8", "dynamic") else ("float32",)
    if precision in ("weight-only", "float32", "float16") or (precision == "dynamic" and not is_layer):
        if not is_delegated:
            return ("undelegated float32",) if is_layer and precision != "float16" else ("float32",)
        return (arithmetic, "float32")
    if not is_delegated and kind_of_work != "movement":
        if precision == "dynamic" and GROUPED in work.names and work.channels > 1:
            return ("undelegated int8",)  # with a depth multiplier, its kernel is as slow as that
        unpacks = ("undelegated int4",) if is_int4 and precision != "int16" else ()  # on each run
        return (*unpacks, f"undelegated {precision}", "undelegated int8")
    narrow: Names = ()
    if weights and is_int4:
        narrow = (f"{precision} int4 blocks" if weights.block_size else f"{precision} int4",)
    half = ("dynamic float16",) if (precision, arithmetic) == ("dynamic", "float16") else ()
    return (*narrow, *half, precision, "int8")


def work_of(op: Operator) -> Work | None:
    """None if it only renames memory."""
    record = record_of(op)
    if any(tensor and tensor.sample_shape for tensor in op.inputs):
        op = op.replace(inputs=[t and t.as_sampled() for t in op.inputs], outputs=[t.as_sampled() for t in op.outputs])
    if has_trait(op, Trait.RESHAPES) or op.kind == "SHAPE" or not op.outputs:
        return None
    if has_trait(op, Trait.CONVERTS):
        return Work(("conversion",), op.outputs[0].size)
    if record.matrices:  # each is applied once a step
        matrices = sum(tensor.size for tensor in map(op.input, record.matrices) if tensor)
        return Work((RECURRENT,), math.prod(op.operand(0).shape[:-1]), taps=matrices, rows=op.outputs[0].size)
    names = tuple(filter(None, (op.kind, _ALIKE.get(op.kind))))
    if op.kind == "GATHER" and op.options.get("axis", 0) in (-1, len(op.operand(0).shape) - 1):
        names = (_SINGLE_VALUES, *names)
    has_weights = (record.is_layer or op.kind == "CONV_3D") and op.operand(1).shape and op.operand(1).size
    if (op.kind == "BATCH_MATMUL" or has_weights) and op.outputs[0].size:
        return _of_layer(op, names)
    only_moves = record.scale_rule == "same" and op.kind not in _NOT_MOVEMENTS
    largest = max(op.outputs if only_moves else op.outputs + op.operands, key=lambda tensor: tensor.size)
    is_flat = all(tensor.size in (1, largest.size) for tensor in op.operands + op.outputs)
    return Work(
        (*names, "movement" if only_moves else "arithmetic"),
        largest.size,
        inputs=sum(tensor.size for tensor in op.operands[:1]),
        rows=0 if is_flat else math.prod(op.outputs[0].shape[:-1]),
    )


def _of_layer(op: Operator, names: Names) -> Work:
    result, weights, role = op.outputs[0], op.operand(1), record_of(op).weights
    data = op.operand(2 if op.kind == "TRANSPOSE_CONV" else 0)
    channels = math.prod(result.shape[-1:])
    if op.kind == "BATCH_MATMUL":
        taps, depth = 1.0, math.prod(data.shape[-2 if op.options.get("adj_x") else -1 :][:1])
    elif op.kind == "CONV_3D":
        taps, depth = math.prod(weights.shape[:-2]), weights.shape[-2]
    elif op.kind == "TRANSPOSE_CONV":
        depth = weights.shape[-1]
        taps = data.size * weights.size / depth**2 / result.size
    else:
        assert role is not None
        depth = 1 if op.kind == "DEPTHWISE_CONV_2D" else weights.shape[-1]
        taps = weights.size / weights.shape[role.axis(op)] / depth
    is_dense = op.kind == "FULLY_CONNECTED" or (op.kind == "BATCH_MATMUL" and weights.is_constant)
    if (op.kind == "CONV_2D" or is_dense) and taps == 1:
        names = (MATRIX, *names)
    if op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") and (groups := math.prod(data.shape[-1:]) // depth) > 1:
        each = max(channels // groups, 1)
        if op.kind == "CONV_2D" or each > 1 or taps > MOST_DEPTHWISE_TAPS:  # it has no depthwise kernel for those
            names, channels = (GROUPED, *(name for name in names if name != MATRIX)), each
    return Work((*names, "layer"), result.size, channels, taps, depth, data.size, result.size // channels, weights.size)
