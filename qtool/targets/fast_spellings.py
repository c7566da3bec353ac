"""Respells, in a finished graph, what LiteRT runs far slower than an equivalent. No code or scale changes."""

from __future__ import annotations

from collections.abc import Callable

from qtool.model import Graph, Operator
from qtool.targets.costs import is_noticeable, kernels_of
from qtool.targets.litert_versions import weights_code
from qtool.targets.view import Operands
from qtool.targets.xnnpack import DELEGATED, MOST_CONCATENATED, XNNPACK
from qtool.transforms.editing import replace_operators
from qtool.transforms.legalize.channel_gathers import gather_planes, gathers_channels
from qtool.transforms.legalize.channel_scales import pointwise_as_dense
from qtool.transforms.legalize.fast_pads import speed_up_pads
from qtool.transforms.legalize.large_filters import parts_of, split_filters
from qtool.transforms.legalize.mirror_pads import mirror_with_slices
from qtool.transforms.legalize.vector_products import multiply_whole_matrices

_MOVED, _FLOAT = tuple(DELEGATED["CONCATENATION"]), ("float32", "weight-only")


def use_fast_spellings(graph: Graph) -> None:
    if pads := _slow(graph, lambda op: op.kind == "MIRROR_PAD", _MOVED):
        mirror_with_slices(graph, pads, MOST_CONCATENATED)
    if gathers := _slow(graph, gathers_channels, _MOVED):
        gather_planes(graph, gathers)
    if layers := _slow(graph, lambda op: bool(parts_of(op)), _FLOAT):
        split_filters(graph, layers)
    multiply_whole_matrices(graph)
    speed_up_pads(graph, MOST_CONCATENATED)


def int4_pointwise_as_dense(graph: Graph) -> None:
    """XNNPACK takes int4 only in a FULLY_CONNECTED.

    Before LiteRT 2.4 that is wrong without XNNPACK, so a graph gets more of them only if it has one already.
    """
    layers = [op for op in graph.operators if weights_code(op) in ("4c", "4b") and Operands(op).precision == "dynamic"]
    if any(op.kind == "FULLY_CONNECTED" for op in layers):
        replace_operators(graph, {op: [dense] for op in layers if (dense := pointwise_as_dense(op))})


def _slow(graph: Graph, is_one: Callable[[Operator], bool], precisions: tuple[str, ...]) -> list[Operator]:
    """Such operators, if together they take a noticeable time. Their other spellings take more bytes."""
    if not any(map(is_one, graph.operators)):
        return []
    found = [kernel for kernel in kernels_of(graph) if is_one(kernel.op) and kernel.precision in precisions]
    is_slow = is_noticeable(sum(map(XNNPACK.nanoseconds, found)), XNNPACK.total(graph), graph)
    return [kernel.op for kernel in found] if is_slow else []
