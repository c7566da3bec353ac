"""Computes with channels last what an export from ONNX left with channels first, between two TRANSPOSEs.

Those take up to a quarter of such a model's time, and they keep a layer apart from its activation. Each operator that
works in either order gets the one in which the fewest values are transposed, which is a minimum cut.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Set
from dataclasses import replace

import numpy as np

from qtool.model import Graph, Operator, Tensor
from qtool.numerics.min_cut import Links, cheapest_split
from qtool.operators import record_of
from qtool.operators.pointwise import can_apply
from qtool.transforms.editing import TO_FIRST, TO_LAST, integers, permuted, prune, reordered
from qtool.transforms.layers import with_values
from qtool.transforms.statistics import Statistics

_FIRST, _LAST = "channels first", "channels last"  # the users of a tensor that have no choice
_TIE_BREAK = 0.01  # of a TRANSPOSE: an operator that could be either joins the layers, which may then fuse it


def use_channels_last(graph: Graph, stats: Statistics, keep: Set[Tensor], named: Set[str] = frozenset()) -> None:
    """It does nothing if a tensor of one of these names would go, since a stored recipe would then not apply."""
    if not any(op.kind in ("CONV_2D", "DEPTHWISE_CONV_2D") for op in graph.operators):
        return
    moves = {op: order for op in graph.operators if (order := _order_of(op)) and op.outputs[0] not in keep}
    if len(set(moves.values())) < 2:
        return
    free, links = _users(graph, moves, keep)
    turned = cheapest_split({op: _TIE_BREAK * op.outputs[0].size for op in free}, links, {_LAST})
    result = replace(graph, operators=_Turner(graph, moves, stats).run(set(turned)))
    prune(result)
    adopt_if_fewer_moves(graph, result, named)


def adopt_if_fewer_moves(graph: Graph, result: Graph, named: Set[str]) -> None:
    gone = {tensor.name for tensor in graph.tensors} - {tensor.name for tensor in result.tensors}
    if _moved_values(result) < _moved_values(graph) and named.isdisjoint(gone):
        graph.operators, graph.tensors = result.operators, result.tensors


def _moved_values(graph: Graph) -> int:
    return sum(op.outputs[0].size for op in graph.operators if _order_of(op))


def _is_image(tensor: Tensor) -> bool:
    return len(tensor.shape) == 4 and tensor.dtype == "float32" and not (tensor.is_constant or tensor.is_variable)


def _order_of(op: Operator) -> tuple[int, ...] | None:
    """TO_FIRST or TO_LAST, if that is all it does. For one pixel, converters write a RESHAPE."""
    if op.kind not in ("TRANSPOSE", "RESHAPE") or not (_is_image(x := op.operand(0)) and _is_image(op.outputs[0])):
        return None
    if op.kind == "TRANSPOSE":
        order = tuple(op.operand(1).array().tolist()) if op.operand(1).is_constant else ()
        return order if order in (TO_FIRST, TO_LAST) else None
    for order, pixels in (TO_FIRST, x.declared_shape[1:3]), (TO_LAST, x.declared_shape[2:]):
        if pixels == (1, 1) and x.shape != op.outputs[0].shape == reordered(x.shape, order):
            return order
    return None


def _works_in_either_order(op: Operator) -> bool:
    """Not a GATHER or a stride along the channels: those are many times slower with channels last."""
    computed = [tensor for tensor in op.operands if not tensor.is_constant]
    if not (computed and all(map(_is_image, computed + op.outputs))):
        return False
    if op.kind == "SELECT":  # it does not broadcast: a condition of one axis is for the batch
        return False
    if op.kind == "STRIDED_SLICE":
        is_plain = not any(op.options.get(name) for name in ("ellipsis_mask", "new_axis_mask", "shrink_axis_mask"))
        return is_plain and op.operand(3).size == 4 and bool(op.operand(3).array()[1] == 1)
    record = record_of(op)
    return can_apply(op.kind) or op.kind == "CONCATENATION" or record.axes is not None or bool(record.by_axis)


def _users(graph: Graph, moves: dict[Operator, tuple[int, ...]], keep: Set[Tensor]) -> tuple[list[Operator], Links]:
    """The operators that are free to turn, and for each tensor with channels first its size and what uses it."""
    touching: defaultdict[Tensor, list[Operator]] = defaultdict(list)
    for op in graph.operators:
        for tensor in filter(_is_image, dict.fromkeys(op.operands + op.outputs)):
            touching[tensor].append(op)

    def first_side(move: Operator) -> Tensor:
        return move.outputs[0] if moves[move] == TO_FIRST else move.operand(0)

    free: dict[Operator, None] = {}
    users: dict[Tensor, list[Hashable]] = {}
    waiting = list(map(first_side, moves))
    while waiting:
        if (tensor := waiting.pop()) in users:
            continue
        users[tensor] = [_FIRST] * (tensor in graph.inputs or tensor in graph.outputs)
        for op in touching[tensor]:
            if op in moves:
                users[tensor].append(_LAST if first_side(op) is tensor else _FIRST)
            elif keep.isdisjoint(op.outputs) and _works_in_either_order(op):
                free[op] = None
                users[tensor].append(op)
                waiting += filter(_is_image, op.operands + op.outputs)
            else:
                users[tensor].append(_FIRST)
    return list(free), [(tensor.size, members) for tensor, members in users.items()]


class _Turner:
    """Writes each tensor in both orders, and leaves it to pruning to drop what nothing reads."""

    def __init__(self, graph: Graph, moves: dict[Operator, tuple[int, ...]], stats: Statistics) -> None:
        self._graph, self._moves, self._stats = graph, moves, stats
        self._operators: list[Operator] = []
        self._last: dict[Tensor, Tensor] = {}  # the values of a tensor with channels last, once they are computed
        # The model's own tensors for them have their channels measured, and `compare` finds them in the float model.
        self._twins = {op.operand(0): op.outputs[0] for op in moves if moves[op] == TO_LAST}

    def run(self, turned: Set[Operator]) -> list[Operator]:
        substitutes: dict[Tensor, Tensor] = {}
        for op in self._graph.operators:
            order, twin = self._moves.get(op), op.replace(inputs=[x and substitutes.get(x, x) for x in op.inputs])
            known = self._last.get(op.operand(0)) if order == TO_LAST else None
            if op in turned:
                self._turn(twin)
            elif known and (known is op.outputs[0] or op.outputs[0] not in self._graph.outputs):
                substitutes[op.outputs[0]] = known
            else:
                self._operators.append(twin)
                if order == TO_FIRST:
                    self._last[op.outputs[0]] = twin.operand(0)
                elif order == TO_LAST:
                    self._last.setdefault(op.operand(0), op.outputs[0])
        return self._operators

    def _turn(self, op: Operator) -> None:
        """An axis of channels first becomes TO_FIRST[axis]."""
        results, op.outputs = op.outputs, list(map(self._twin_of, op.outputs))
        op.inputs = [x and self._turned_input(op, position, x) for position, x in enumerate(op.inputs)]
        if op.kind == "CONCATENATION":
            op.options["axis"] = TO_FIRST[op.options.get("axis", 0)]
        for name in ("begin_mask", "end_mask") if op.kind == "STRIDED_SLICE" else ():
            op.options[name] = sum((op.options.get(name, 0) >> old & 1) << new for new, old in enumerate(TO_LAST))
        self._operators.append(op)
        for result, twin in zip(results, op.outputs, strict=True):
            self._last[result] = twin
            self._transpose(twin, TO_FIRST, result)

    def _turned_input(self, op: Operator, position: int, x: Tensor) -> Tensor:
        if position == record_of(op).axes:
            return with_values(x, np.array(TO_FIRST, x.dtype)[x.array(), ...])
        if position in record_of(op).by_axis:
            return with_values(x, x.array()[list(TO_LAST)])
        if x.is_constant and (x.size == 1 or op.kind == "SPLIT_V"):
            return x
        if x not in self._last:
            if x.is_constant:
                self._last[x] = with_values(x, np.array(x.array(), ndmin=4).transpose(TO_LAST).copy())
            else:
                self._last[x] = self._twin_of(x)
                self._transpose(x, TO_LAST, self._last[x])
        return self._last[x]

    def _twin_of(self, tensor: Tensor) -> Tensor:
        if tensor not in self._twins:
            self._twins[tensor] = permuted(tensor, TO_LAST, "last")
            self._stats.set_like(tensor, self._twins[tensor], same_channels=False)
        return self._twins[tensor]

    def _transpose(self, source: Tensor, order: tuple[int, ...], result: Tensor) -> None:
        self._operators.append(Operator("TRANSPOSE", [source, integers("order", order)], [result]))
