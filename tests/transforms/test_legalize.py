import pytest

from qtool.transforms.editing import splice
from qtool.transforms.legalize.gather_as_lookup import gather_as_lookup
from qtool.transforms.legalize.pieces import plain_slice
from qtool.transforms.legalize.spellings import flatten_dense, legalize
from qtool.transforms.legalize.steps import Steps
from tests.support.builder import Builder
from tests.support.quantizing import kinds
from tests.support.transforming import transformed

IMAGE = (1, 4, 4, 3)
POOL = {"padding": "VALID", "stride_w": 1, "stride_h": 1, "filter_width": 4, "filter_height": 4}

SPELLINGS = {
    "pool": (lambda b, x: b.op("AVERAGE_POOL_2D", [x], (1, 1, 1, 3), **POOL), "MEAN"),
    "matmul": (lambda b, x: b.op("BATCH_MATMUL", [x, b.weights(3, 5)], (1, 4, 4, 5)), "FULLY_CONNECTED"),
    "adjoint": (lambda b, x: b.op("BATCH_MATMUL", [x, b.weights(1, 3, 3)], IMAGE, adj_y=True), "FULLY_CONNECTED"),
    "divide": (lambda b, x: b.op("DIV", [x, [2.0, -3.0, 0.5]], fused_activation_function="RELU"), "MUL"),
    "sum": (lambda b, x: b.op("ADD_N", [x, b.input(IMAGE), b.input(IMAGE)]), "ADD ADD"),
    "expand": (lambda b, x: b.op("EXPAND_DIMS", [x, 1], (1, *IMAGE)), "RESHAPE"),
    "squeeze": (lambda b, x: b.op("SQUEEZE", [x], IMAGE[1:]), "RESHAPE"),
    "mean": (lambda b, x: b.op("MEAN", [x, [-1]], IMAGE[:3]), "MEAN RESHAPE"),
    "negate": (lambda b, x: b.op("NEG", [x]), "MUL"),
    "power": (lambda b, x: b.op("POW", [x, 2.0]), "MUL"),
    "first power": (lambda b, x: b.op("POW", [x, 1.0]), "RESHAPE"),
    "root": (lambda b, x: b.op("POW", [b.op("EXP", [x]), -0.5]), "EXP RSQRT"),
    "square": (lambda b, x: b.op("SQUARE", [x]), "MUL"),
    "distance": (lambda b, x: b.op("SQUARED_DIFFERENCE", [x, b.input(IMAGE)]), "SUB MUL"),
    "lookup": (lambda b, _: b.op("EMBEDDING_LOOKUP", [b.input((1,), "int32"), b.weights(16, 4)], (1, 4)), "GATHER"),
}


@pytest.mark.parametrize(("build", "expected"), SPELLINGS.values(), ids=SPELLINGS)
def test_spellings(build, expected):
    def refusing_the_last(graph, stats):
        last = graph.operators[-1]
        legalize(graph, stats, lambda op: op is not last)

    b = Builder()
    result, stats = transformed(b.model(build(b, b.input(IMAGE))), refusing_the_last)
    assert kinds(result) == expected.split()
    assert all(op.outputs[0] in stats.ranges for op in result.operators())


def test_a_spelling_that_the_target_refuses_is_not_used():
    b = Builder()
    model = b.model(b.op("SQUARE", [b.input(IMAGE)]))
    assert kinds(transformed(model, lambda graph, stats: legalize(graph, stats, lambda _: False))[0]) == ["SQUARE"]


def test_flatten_dense():
    b = Builder()
    result, _ = transformed(b.model(b.dense(b.input(IMAGE), 5)), flatten_dense)
    assert [op.outputs[0].shape for op in result.operators()] == [(16, 5), (1, 4, 4, 5)]


@pytest.mark.parametrize("dtype", ["int32", "int64"])
def test_gather_as_lookup(dtype):
    b = Builder()
    model = b.model(b.op("GATHER", [b.weights(16, 4), b.input((1, 2, 3), dtype)], (1, 2, 3, 4)))
    result, _ = transformed(model, lambda graph, _: gather_as_lookup(graph))
    assert kinds(result)[-3:] == ["RESHAPE", "EMBEDDING_LOOKUP", "RESHAPE"]


@pytest.mark.parametrize("new_axis_mask", [0, 0b1, 0b100], ids=["none", "under the ellipsis", "past the end"])
def test_an_ellipsis_spans_the_axes_that_no_entry_names(new_axis_mask):
    b = Builder()
    inputs = [b.input(IMAGE), [0, 1], [0, 3], [1, 1]]
    model = b.model(b.op("STRIDED_SLICE", inputs, (1, 4, 4, 2), ellipsis_mask=1, new_axis_mask=new_axis_mask))
    result, _ = transformed(model, lambda graph, stats: splice(graph, lambda op: plain_slice(Steps(op, stats), op)))
    assert [op.operand(1).array().tolist() for op in result.operators()] == [[0, 0, 0, 1]]
