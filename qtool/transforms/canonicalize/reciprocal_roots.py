"""Makes a division by a root a product with RSQRT, as in each normalization that comes from ONNX.

XNNPACK and NPUs have no DIV in integers, and the passes that protect a normalization know it by its RSQRT.
"""

from __future__ import annotations

from collections.abc import Callable, Set

from qtool.model import Graph, Operator, Tensor
from qtool.transforms.editing import replace_operators, sole_readers
from qtool.transforms.layers import holds_only
from qtool.transforms.statistics import Statistics


def use_reciprocal_roots(
    graph: Graph, stats: Statistics, runs: Callable[[Operator], bool], keep: Set[Tensor], wants_integers: bool
) -> None:
    """Where float is as welcome, a quotient stays one, which rounds no factor."""
    only_reader, replacements = sole_readers(graph, keep), dict[Operator, list[Operator]]()
    for op in (op for op in graph.operators if op.kind == "SQRT" and op.outputs[0].dtype == "float32"):
        root, division = op.outputs[0], only_reader.get(op.outputs[0])
        if not division or division.kind != "DIV" or division.inputs[0] is root or division.outputs[0] in keep:
            continue
        if (extremes := stats.ranges.get(root)) and extremes[0] <= 0:
            continue  # its reciprocal would have no range
        if _is_reciprocal(division):
            steps = [Operator("RSQRT", op.inputs[:1], division.outputs)]
        elif not wants_integers or root.size >= division.outputs[0].size:
            continue
        else:
            factor = root.replace(name=f"{root.name}/reciprocal", origin=None, recorded_range=None)
            stats.set_range(factor, extremes and (1 / extremes[1], 1 / extremes[0]))
            options = {"fused_activation_function": division.activation}
            steps = [
                Operator("RSQRT", op.inputs[:1], [factor]),
                Operator("MUL", [division.operand(0), factor], division.outputs, options),
            ]
        if all(map(runs, steps)):
            replacements[division] = steps
    replace_operators(graph, replacements)


def _is_reciprocal(division: Operator) -> bool:
    (dividend, root), result = division.operands, division.outputs[0]
    is_one = holds_only(dividend, 1)
    return is_one and division.activation == "NONE" and result.declared_shape == root.declared_shape
