"""Qwen3.5's `gated_delta_update` in builtin operators. LiteRT-LM has a kernel for it, and LiteRT has none.

For each token, the state S decays by exp(g) and gains the outer product of k and u = beta (v - k S). The output is q S.
Here all tokens of a call are taken at once: their u solve a triangular system.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from qtool.model import Array, Graph, Operator, Tensor, constant
from qtool.transforms.legalize.steps import Steps
from qtool.transforms.statistics import Statistics


def spell_out_delta_rule(graph: Graph) -> None:
    graph.operators = [step for op in graph.operators for step in (_spelled(op) if _is_delta_rule(op) else [op])]
    graph.list_new_tensors()


def _is_delta_rule(op: Operator) -> bool:
    if op.custom_code != "gated_delta_update":
        return False
    return [len(tensor.shape) for tensor in op.operands + op.outputs] == [4, 4, 4, 3, 3, 4, 4, 4]


class _Algebra(Steps):
    """On stacks of matrices, [1, heads, rows, columns]."""

    def matrix(self, values: Array) -> Tensor:
        return constant(f"{self.op.name}/matrix_{len(self.operators)}", values[None, None])

    def product(self, left: Tensor, right: Tensor, **options: Any) -> Tensor:
        shape = *left.shape[:3], right.shape[2 if options.get("adj_y") else 3]
        return self.add("BATCH_MATMUL", [left, right], shape, None, **options)

    def flipped(self, x: Tensor) -> Tensor:
        return self.transpose(x, (0, 1, 3, 2))

    def solved(self, lower: Tensor, targets: Tensor) -> Tensor:
        """(I + the part of `lower` below its diagonal)^-1 targets. The inverted blocks double in size at each step."""
        index, inverse = np.arange(count := lower.shape[2]), None
        for size in (1 << step for step in range((count - 1).bit_length())):
            block = index // size
            corners = self.each("MUL", lower, self.matrix((block[:, None] == block + 1) & (block % 2 == 0)))
            change = self.product(self.product(inverse, corners), inverse) if inverse else corners
            inverse = self.each("SUB", inverse or self.matrix(np.eye(count)), change)
        return self.product(inverse, targets) if inverse else targets


def _spelled(op: Operator) -> list[Operator]:
    steps = _Algebra(op, Statistics())
    each, product = steps.each, steps.product
    q, k, v, beta, g, state = op.operands
    _, heads, count, _ = v.shape
    served = steps.integers(np.arange(heads) // (heads // k.shape[1]))
    q, k = (steps.add("GATHER", [x, served], (1, heads, *x.shape[2:]), None, axis=1) for x in (q, k))
    beta, g_row = steps.reshape(beta, (1, heads, count, 1)), steps.reshape(g, (1, heads, 1, count))
    causal = np.tri(count)

    # Each span of g is summed on its own, since a difference of two long sums would lose its digits.
    g_so_far = each("MUL", g_row, steps.matrix(causal))
    since_start = each("EXP", product(g_so_far, steps.matrix(np.ones((count, 1)))))
    between = each("MUL", each("EXP", product(g_so_far, steps.matrix(np.tri(count, k=-1)))), steps.matrix(causal))

    missed = each("MUL", beta, each("SUB", v, each("MUL", since_start, product(k, state))))
    u = steps.solved(each("MUL", beta, each("MUL", between, product(k, k, adj_y=True))), missed)
    recalled = each("MUL", since_start, product(q, state))
    output = each("ADD", recalled, product(each("MUL", between, product(q, k, adj_y=True)), u))

    last = {2: range(count - 1, count)}
    gained = product(each("MUL", steps.flipped(k), steps.cut(between, last)), u)
    return steps.finish(output, each("ADD", each("MUL", state, steps.cut(since_start, last)), gained))
