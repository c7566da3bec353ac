"""Makes every signature's graph a callee of the first, in a branch that is never taken.

TFLite Micro prepares all the graphs of a file, but plans memory only for those that the first one can reach. A kernel
that needs scratch memory in any other graph then crashes it as it loads.
"""

from __future__ import annotations

from qtool.model import Graph, Model, Operator, Tensor, constant
from qtool.model.origins import store_origins


def unreachable_signatures(model: Model) -> list[Graph]:
    reached = model.graphs[0].with_callees()
    return [graph for graph in model.entry_graphs() if graph not in reached]


def reach_signatures(model: Model) -> None:
    others = unreachable_signatures(model)
    # The branches of an IF must have the same ports, so the calls stand in a graph that has none.
    calls, nothing = Graph("other signatures", [], [], list(map(_call, others))), Graph("nothing", [], [], [])
    # LiteRT takes a graph's inputs away from its signature once it prepares an IF that calls it. What lies behind a
    # CALL_ONCE it prepares only as that runs.
    barrier = Graph("never run", [], [], [Operator("CALL_ONCE", [], [], subgraphs={"init_subgraph_index": calls})])
    # At the start only the inputs are alive, so the other graphs take the memory that later operators do.
    model.graphs[0].operators.insert(0, _if(barrier, nothing, [], []))
    model.graphs += [barrier, calls, nothing]
    for graph in (model.graphs[0], calls):
        graph.list_new_tensors()
    store_origins(model)


def _call(graph: Graph) -> Operator:
    """Its inputs are variables, since those need nothing to write them."""
    inputs = [tensor.replace(origin=None, is_variable=True) for tensor in graph.inputs]
    return _if(graph, graph, inputs, [tensor.replace(origin=None, data=None) for tensor in graph.outputs])


def _if(then: Graph, otherwise: Graph, inputs: list[Tensor], outputs: list[Tensor]) -> Operator:
    branches = {"then_subgraph_index": then, "else_subgraph_index": otherwise}
    return Operator("IF", [constant("never", False, "bool"), *inputs], outputs, subgraphs=branches)
