"""Keeps LOG, RSQRT and DIV finite on a GPU, which gives them zeros that the float model never has.

Float16 rounds small values to zero. And channels are stored in fours, filled up with zeros: an infinity there is
multiplied by a weight of zero in the next sum over the channels, which makes that sum NaN.
"""

from __future__ import annotations

from collections.abc import Iterator

from qtool.model import Graph, Operator, Tensor, constant
from qtool.operators import record_of
from qtool.transforms.editing import has_fixed_shape, reduced_axes, replace_operators
from qtool.transforms.legalize.arithmetic import log_softmax_in_steps
from qtool.transforms.legalize.float16_limits import SMALLEST_NORMAL
from qtool.transforms.legalize.gpu_layout import LANES, four_axes, is_number, with_full_lanes
from qtool.transforms.legalize.steps import MOST_AXES, Steps
from qtool.transforms.statistics import Statistics

_SMALLEST = 2.0**-24  # of float16; with the smallest normal number, two keyword models lost one answer in eleven


def guard_poles(graph: Graph, stats: Statistics) -> None:
    logarithms = (op for op in graph.operators if op.kind == "LOG" and op.outputs[0].dtype == "float32")
    producers = graph.producers()
    bare = [op for op in logarithms if _epsilon(producers.get(op.operand(0))) < _SMALLEST]
    replace_operators(graph, {op: _finite(Steps(op, stats), op, producers.get(op.operand(0))) for op in bare})
    replace_operators(graph, {op: _on_full_lanes(Steps(op, stats), op) for op in spoiling_poles(graph)})


def spoiling_poles(graph: Graph) -> Iterator[Operator]:
    """Those whose spare lanes may reach a sum over the channels."""
    producers = graph.producers()
    for position, op in enumerate(graph.operators):
        pole, result = record_of(op).pole, next(iter(op.outputs), None)
        if pole is None or not (result and result.dtype == "float32" and result.shape and has_fixed_shape(result)):
            continue
        channels, operand = result.shape[-1:], op.operand(pole)
        is_guarded = is_number(operand) or _epsilon(producers.get(operand)) >= SMALLEST_NORMAL
        has_spare_lanes = channels[0] % LANES and len(result.shape) <= MOST_AXES and operand.shape[-1:] == channels
        if has_spare_lanes and not is_guarded and _reaches_a_sum(result, graph.operators[position + 1 :]):
            yield op


def _reaches_a_sum(result: Tensor, later: list[Operator]) -> bool:
    """Over its channels, through tensors that have as many."""
    spoiled = {result}
    for reader in later:
        if spoiled.isdisjoint(reader.operands):
            continue
        if _sums_channels(reader):
            return True
        spoiled.update(tensor for tensor in reader.outputs if tensor.shape[-1:] == result.shape[-1:])
    return False


def _epsilon(op: Operator | None) -> float:
    """What it makes of a zero, if it adds a number or takes the larger."""
    numbers = filter(is_number, op.operands) if op and op.kind in ("ADD", "MAXIMUM") else ()
    return next((float(number.real().item()) for number in numbers), 0.0)


def _sums_channels(op: Operator) -> bool:
    if op.kind in ("MEAN", "SUM"):
        return len(op.operand(0).shape) - 1 in reduced_axes(op)
    return record_of(op).weights is not None and op.kind != "DEPTHWISE_CONV_2D"


def _finite(steps: Steps, op: Operator, source: Operator | None) -> list[Operator]:
    if source and source.kind == "SOFTMAX" and source.options.get("beta") == 1:  # which needs no floor
        return log_softmax_in_steps(steps, op.replace(inputs=source.inputs))
    x = op.operand(0)
    floored = steps.add("MAXIMUM", [x, constant(f"{op.name}/floor", _SMALLEST)], x.shape, x)
    return steps.finish(steps.again([floored], op.outputs[0].shape))


def _on_full_lanes(steps: Steps, op: Operator) -> list[Operator]:
    """Ones fill the spare lanes, and are cut off afterwards."""
    shape = four_axes(op.outputs[0].shape)

    def filled(x: Tensor) -> Tensor:
        if is_number(x):
            return x
        return with_full_lanes(steps, x, 1) if x.shape[-1:] == shape[-1:] else steps.reshape(x, four_axes(x.shape))

    wide = steps.again(list(map(filled, op.operands)), (*shape[:-1], shape[-1] + -shape[-1] % LANES))
    return steps.finish(steps.cut(wide, {len(shape) - 1: range(shape[-1])}))
