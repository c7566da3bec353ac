"""Asks the real XNNPACK delegate what it took. LiteRT has no public call for that."""

from qtool.runtime.litert import Program


def undelegated(model):
    """The operators that run on LiteRT's own kernels."""
    graph = model.graphs[0]
    with Program(model) as program:
        # LiteRT lists the graph's operators, then a node for each part that the delegate took.
        parts = program.session()._interpreter._get_ops_details()[len(graph.operators) :]
    sources = {graph.tensors[i]: [graph.tensors[j] for j in part["inputs"]] for part in parts for i in part["outputs"]}
    needed, left = set(graph.outputs), []
    for op in reversed(graph.operators):
        for tensor in needed.intersection(op.outputs):
            needed.update(sources.get(tensor, op.operands))
            if tensor not in sources and op not in left:
                left.insert(0, op)
    return left
