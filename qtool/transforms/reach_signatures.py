"""Makes every signature's graph a callee of the first, in a branch that is never taken.

TFLite Micro prepares all the graphs of a file, but plans memory only for those that the first one can reach. A kernel
that needs scratch memory in any other graph then crashes it as it loads.
"""

from __future__ import annotations

import numpy as np

from qtool.model import ArrayBuffer, Graph, Model, Operator, Tensor, constant


def unreachable_signatures(model: Model) -> list[Graph]:
    reached = model.graphs[0].with_callees()
    return [graph for graph in model.entry_graphs() if graph not in reached]


def reach_signatures(model: Model) -> None:
    calls = Graph("other signatures", [], [], list(map(_call, unreachable_signatures(model))))
    # LiteRT takes a graph's inputs away from its signature once it prepares an IF that calls it. What lies behind a
    # CALL_ONCE it prepares only as that runs.
    barrier = Graph("never run", [], [], [Operator("CALL_ONCE", [], [], subgraphs={"init_subgraph_index": calls})])
    # At the start only the inputs are alive, so the other graphs take the memory that later operators do.
    model.graphs[0].operators.insert(0, _call(barrier))
    model.graphs += [graph for graph in model.graphs[0].with_callees() if graph not in model.graphs]
    for graph in model.graphs:
        graph.list_new_tensors()


def _call(graph: Graph) -> Operator:
    """An IF that takes an empty branch instead. Only the number of its ports must fit, so they are single values."""

    def stand_ins(ports: list[Tensor]) -> list[Tensor]:
        return [Tensor("unused", (1,), port.dtype, quantization=port.quantization) for port in ports]

    def zeros(ports: list[Tensor]) -> list[Tensor]:
        return [each.replace(data=ArrayBuffer(np.zeros(1, each.dtype))) for each in stand_ins(ports)]

    empty = Graph("nothing", stand_ins(graph.inputs), zeros(graph.outputs), [])
    inputs: list[Tensor | None] = [constant("never", False, "bool"), *zeros(graph.inputs)]
    branches = {"then_subgraph_index": graph, "else_subgraph_index": empty}
    return Operator("IF", inputs, stand_ins(graph.outputs), subgraphs=branches)
