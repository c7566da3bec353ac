"""Keeps LiteRT before 2.5 from overwriting a tensor that is still needed.

Its memory planner lets a RESHAPE share its input's buffer, and lets arithmetic work in place if both its input and the
first owner of that buffer have one reader. It overlooks the other readers of the tensors between those two.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator

from qtool.model import Graph, Operator, Tensor
from qtool.operators import Trait, has_trait, required_version
from qtool.transforms.editing import integers


def guard_shared_buffers(graph: Graph) -> None:
    """Gives each operator that would do so a copy to work on."""
    for op, position, _ in list(overwrites(graph)):
        shared = op.operand(position)
        op.inputs[position] = own = shared.replace(name=f"{shared.name}/copy", origin=None)
        begin, size = (integers(f"{own.name}/{name}", [n] * len(own.shape)) for name, n in (("begin", 0), ("size", -1)))
        copy = Operator("SLICE", [shared, begin, size], [own], version=5 if len(own.shape) > 4 else 1)
        copy.version = required_version(copy)
        graph.operators.insert(graph.operators.index(op), copy)


def overwrites(graph: Graph) -> Iterator[tuple[Operator, int, Tensor]]:
    """Each operator and input that LiteRT computes in place, with the tensor that is lost by that."""
    producers = graph.producers()
    uses = Counter([*graph.inputs, *graph.outputs, *(tensor for op in graph.operators for tensor in op.operands)])

    def reused_inputs(op: Operator | None) -> list[int]:
        if op is None or not _works_in_place(op) or op.outputs[0] in graph.outputs:
            return []
        sized = [p for p, t in enumerate(op.operands[:2]) if t.size == op.outputs[0].size and t in producers]
        return [position for position in sized if uses[op.operand(position)] == 1][:1]

    views: dict[Tensor, list[Tensor]] = {}  # a reshaped tensor's earlier forms, the latest first
    for op in graph.operators:
        if has_trait(op, Trait.RESHAPES) and op.operand(0) in producers and op.outputs[0] not in graph.outputs:
            views[op.outputs[0]] = [op.operand(0), *views.get(op.operand(0), ())]
    last_reader = {tensor: place for place, op in enumerate(graph.operators) for tensor in op.operands}
    for place, op in enumerate(graph.operators):
        for position in reused_inputs(op):
            if not (forms := views.get(op.operand(position))):
                continue
            if uses[forms[-1]] == 1 or reused_inputs(producers[forms[-1]]):
                sharers = [forms[-1], *(tensor for tensor, earlier in views.items() if earlier[-1] is forms[-1])]
                if lost := next((tensor for tensor in sharers if last_reader.get(tensor, 0) > place), None):
                    yield op, position, lost


def _works_in_place(op: Operator) -> bool:
    return has_trait(op, Trait.ARITHMETIC) or op.kind in ("DIV", "SOFTMAX", "DYNAMIC_UPDATE_SLICE")
