"""Small float models with loops, branches, composites, state and signatures."""

import numpy as np
from flatbuffers import flexbuffers

from qtool.model import Model, Operator, Signature, Tensor
from tests.support.builder import Builder

ROW = (1, 16)


def perceptron():
    b = Builder()
    hidden = b.dense(b.input((1, 64), name="x"), 32, "RELU", name="hidden")
    return b.model(b.dense(b.op("TANH", [b.dense(hidden, 32, name="middle")], name="squashed"), 8, name="y"))


def call(b, kind, inputs, like, **subgraphs):
    """Adds an operator that calls graphs, with an output like each of the given tensors."""
    prefix = f"{b.graph.name}/{kind.lower()}{len(b.graph.operators)}"
    outputs = [Tensor(f"{prefix}:{i}", tensor.shape, tensor.dtype) for i, tensor in enumerate(like)]
    graphs = {f"{role}_subgraph_index": graph for role, graph in subgraphs.items()}
    b.graph.operators.append(Operator(kind, inputs, outputs, subgraphs=graphs))
    return outputs


def repeat(b, x, step, name, limit=3, increment=1):
    """Adds a loop over `step(builder, x)`. Its counter has the type of `increment`."""
    dtype = "int32" if isinstance(increment, int) else "float32"
    condition, body = Builder(1, f"{name}/condition"), Builder(2, f"{name}/body")
    counter, _ = condition.input((), dtype), condition.input(x.shape)
    condition.finish(condition.op("LESS", [counter, condition.constant(limit, dtype)], dtype="bool"))
    counter, value = body.input((), dtype), body.input(x.shape)
    body.finish(body.op("ADD", [counter, increment], dtype=dtype, name=f"{name}/count"), step(body, value))
    start = [b.constant(0, dtype), x]
    return call(b, "WHILE", start, start, cond=condition.graph, body=body.graph)[1]


def with_callees(b, *outputs):
    return Model(b.finish(*outputs).with_callees())


def shrinking_loop():
    """The last iteration alone would give ranges a quarter as wide as the first needs."""
    b = Builder()
    halved = repeat(b, b.input(ROW), lambda body, x: body.dense(x, 16, weights=np.eye(16) / 2, name="half"), "loop")
    return with_callees(b, b.dense(halved, 4))


def nested_loops():
    def outer(body, x):
        return repeat(body, body.dense(x, 16), lambda inner, y: inner.op("TANH", [inner.dense(y, 16)]), "inner", 2)

    b = Builder()
    return with_callees(b, repeat(b, b.input(ROW), outer, "outer", 2))


def timed_loop():
    """Its float clock advances by less than half an int8 step."""
    b = Builder()
    x = repeat(b, b.dense(b.input(ROW), 16), lambda body, x: body.op("RELU", [x]), "loop", 1, 1 / 600)
    return with_callees(b, x)


def branch(threshold):
    """Takes `above` when the sum of the input passes the threshold, and `below` otherwise."""

    def arm(name, seed):
        b = Builder(seed, name)
        return b.finish(b.dense(b.input(ROW), 16, name=name))

    b = Builder()
    x = b.input(ROW)
    test = b.op("GREATER", [b.op("SUM", [b.input((1, 1)), [0, 1]], ()), threshold], dtype="bool")
    (y,) = call(b, "IF", [test, x], [x], **{"then": arm("above", 1), "else": arm("below", 2)})
    return with_callees(b, y)


def composite_called_twice():
    """The second call sees values fifty times as large as the first."""
    inner, b = Builder(1, "decomposition"), Builder()
    inner.finish(inner.dense(inner.dense(inner.input(ROW), 16, "RELU"), 16))
    x = b.input(ROW)
    results = []
    for source in (x, b.op("MUL", [x, 50.0])):
        results += call(b, "STABLEHLO_COMPOSITE", [source], [x], decomposition=inner.graph)
        b.graph.operators[-1].options = {"name": "test.block", "composite_attributes": bytes(flexbuffers.Dumps({}))}
    return with_callees(b, *results)


def lstm():
    b = Builder()
    return b.model(b.dense(b.lstm(b.input((1, 6, 8)), 16), 4))


def _leaky_sum(b, state, x):
    return b.op("ADD", [b.op("MUL", [state, 0.9]), b.op("ABS", [b.dense(x, 16)])], name="next")


def fed_back():
    """Its output `next` is meant to be its input `state`, and grows to ten times the first step's."""
    b = Builder()
    x, state = b.input(ROW, name="x"), b.input(ROW, name="state")
    following = _leaky_sum(b, state, x)
    return b.model(b.dense(following, 4, name="y"), following)


def with_variable():
    """As `fed_back`, with the state in a resource variable."""

    def handle(b):
        return b.op("VAR_HANDLE", [], (), "resource", shared_name="state")

    start, b = Builder(1, "initializer"), Builder()
    start.graph.operators.append(Operator("ASSIGN_VARIABLE", [handle(start), start.constant(np.zeros(ROW))], []))
    call(b, "CALL_ONCE", [], [], init=start.finish())
    variable = handle(b)
    following = _leaky_sum(b, b.op("READ_VARIABLE", [variable], ROW), b.input(ROW))
    b.graph.operators.append(Operator("ASSIGN_VARIABLE", [variable, following], []))
    return with_callees(b, b.dense(following, 4))


def two_signatures():
    """`encode` and `decode` share the weights of their first layer."""
    shared = Builder().constant(Builder().weights(64, 64))
    graphs = []
    for seed, name in enumerate(("encode", "decode")):
        b = Builder(seed, name)
        hidden = b.dense(b.input((1, 64), name=f"{name}_x"), 64, "RELU", weights=shared.replace())
        graphs.append(b.finish(b.dense(hidden, 4, name=f"{name}_y")))
    return Model(graphs, [Signature(g.name, g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for g in graphs])
