"""What an export computes with channels first, between two TRANSPOSEs, is computed with channels last."""

import numpy as np
import pytest

import qtool
from qtool.model import Operator, Tensor
from qtool.transforms.canonicalize.channels_last import use_channels_last
from tests.support.builder import Builder
from tests.support.quantizing import kinds, noise_for
from tests.support.transforming import transformed


def transposed(b, x, order, name=None):
    return b.op("TRANSPOSE", [x, order], [x.shape[axis] for axis in order], name=name)


def first(b, x, name=None):
    return transposed(b, x, [0, 3, 1, 2], name)


def last(b, x, name=None):
    return transposed(b, x, [0, 2, 3, 1], name)


def grown(shape, *amounts):
    return tuple(np.add(shape, amounts).tolist())


def swapped_halves(b, x, kind="SPLIT"):
    half, axis = x.shape[1] // 2, b.constant(-3, "int32")
    parts = [Tensor(f"{x.name}/{at}", grown(x.shape, 0, -half, 0, 0)) for at in range(2)]
    inputs = [axis, x] if kind == "SPLIT" else [x, b.constant([half, half], "int32"), axis]
    b.graph.operators.append(Operator(kind, inputs, parts, {"num_splits": 2}))
    return b.op("CONCATENATION", parts[::-1], x.shape, axis=1)


def excited(b, x):
    channels = x.shape[1]
    mean = b.op("MEAN", [x, [-1, 2]], (1, channels, 1, 1), keep_dims=True)
    gate = b.conv(b.op("RESHAPE", [mean, [1, 1, 1, channels]], (1, 1, 1, channels)), channels, size=1)
    return b.op("MUL", [x, b.op("LOGISTIC", [b.op("RESHAPE", [gate, list(mean.shape)], mean.shape)])])


def cropped(b, x):
    limits, shape = ([0, 5, 1, 0], [1, 0, x.shape[2], -1], [1] * 4), grown(x.shape, 0, 0, -1, -1)
    return b.op("STRIDED_SLICE", [x, *limits], shape, begin_mask=0b0010, end_mask=0b0010)


IN_EITHER_ORDER = {
    "activation": lambda b, x: b.op("LEAKY_RELU", [x], alpha=0.1),
    "swish": lambda b, x: b.op("MUL", [x, b.op("LOGISTIC", [x])]),
    "slopes": lambda b, x: b.op("PRELU", [x, b.weights(x.shape[1], 1, 1)]),
    "constant rows": lambda b, x: b.op("SUB", [b.weights(x.shape[3]), x], x.shape),
    "padding": lambda b, x: b.op("PAD", [x, [[0, 0], [0, 2], [1, 0], [0, 3]]], grown(x.shape, 0, 2, 1, 3)),
    "slice": lambda b, x: b.op("SLICE", [x, [0, 0, 0, 1], [1, -1, -1, x.shape[3] - 1]], grown(x.shape, 0, 0, 0, -1)),
    "strided slice": cropped,
    "split": swapped_halves,
    "uneven split": lambda b, x: swapped_halves(b, x, "SPLIT_V"),
    "excitation": excited,
    "nothing": lambda b, x: x,
}
FIXED = {
    "reversal": lambda b, x: b.op("REVERSE_V2", [x, [3]], x.shape),
    "gather": lambda b, x: b.op("GATHER", [x, list(range(x.shape[1]))[::-1]], x.shape, axis=1),
    "layer": lambda b, x: first(b, b.conv(last(b, x), 8, size=1)),
    "layer on the other order": lambda b, x: last(b, b.conv(first(b, x), x.shape[2], size=1)),
}


def between_layers(function):
    b = Builder()
    return b.model(b.conv(last(b, function(b, first(b, b.conv(b.input((1, 9, 10, 3)), 8), "first")), "last"), 4))


def turned(model, keep=frozenset()):
    def transform(graph, stats):
        use_channels_last(graph, stats, {tensor for tensor in graph.tensors if tensor.name in keep})

    return transformed(model, transform, noise_for(model, 4))[0]


@pytest.mark.parametrize("name", IN_EITHER_ORDER)
def test_no_transpose_is_left(name):
    assert {"TRANSPOSE", "RESHAPE"}.isdisjoint(kinds(turned(between_layers(IN_EITHER_ORDER[name]))))


@pytest.mark.parametrize("name", ["reversal", "gather"])
def test_what_needs_channels_first_keeps_them(name):
    model = between_layers(FIXED[name])
    assert kinds(turned(model)) == kinds(model)


@pytest.mark.parametrize("seed", range(40))
def test_any_graph_computes_the_same_with_no_more_transposed(seed):
    b, steps = Builder(seed), [*IN_EITHER_ORDER.values(), *FIXED.values(), *[FIXED["layer"]] * 3]
    tensors = [FIXED["layer"](b, b.input((1, 4, 12, 13)))]
    for _ in range(9):
        x = steps[b.random.integers(len(steps))](b, tensors[-1])
        other = tensors[b.random.integers(len(tensors))]
        tensors.append(b.op("ADD", [x, other]) if other.shape == x.shape and b.random.random() < 0.4 else x)
    model = b.model(
        *dict.fromkeys([tensors[-1], tensors[b.random.integers(9)]]), last(b, tensors[b.random.integers(9)])
    )
    before, after = (
        sum(op.outputs[0].size for op in each.operators() if op.kind in ("TRANSPOSE", "RESHAPE"))
        for each in (model, turned(model))
    )
    assert after <= before


def test_two_outputs_that_transpose_one_tensor_are_each_written_once():
    b = Builder()
    y = b.op("TANH", [first(b, b.conv(b.input((1, 8, 8, 4)), 4))])
    y = b.op("TANH", [first(b, b.conv(last(b, y), 4))])
    written = [op.name for op in turned(b.model(last(b, y, "a"), last(b, y, "b"))).operators()]
    assert (written.count("a"), written.count("b")) == (1, 1)


def test_a_select_along_the_batch_stays():
    b = Builder()
    y = first(b, b.conv(b.input((2, 6, 5, 4)), 4))
    y = b.op("SELECT", [[True, False], y, b.op("TANH", [y])], y.shape)
    model, batches = b.model(b.conv(last(b, y), 4)), b.random.normal(size=(4, 2, 6, 5, 4)).astype("f")
    assert qtool.quantize(model, batches, mode="float16").report["sqnr_db"] > 50


def test_a_tensor_that_a_rule_names_stays():
    result = turned(between_layers(IN_EITHER_ORDER["swish"]), keep={"first"})
    assert "first" in [tensor.name for tensor in result.tensors()]


def test_a_stored_recipe_that_names_a_transpose_still_applies():
    model, rule = between_layers(IN_EITHER_ORDER["swish"]), {"tensor": "first", "precision": "float32", "found": True}
    report = qtool.quantize(model, noise_for(model), recipe={"version": 1, "rules": [rule]}).report
    assert "first" in [op["name"] for op in report["wide_operators"]]


def test_a_saved_recipe_gives_the_same_model():
    model = between_layers(IN_EITHER_ORDER["swish"])
    found = qtool.quantize(model, arrays := noise_for(model), mode="int8", min_sqnr=38)
    again = qtool.quantize(model, arrays, recipe=found.recipe)
    assert found.recipe["rules"]
    assert "TRANSPOSE" not in kinds(found.model)
    assert (kinds(again.model), again.report["sqnr_db"]) == (kinds(found.model), found.report["sqnr_db"])


def test_compare_pairs_the_turned_tensors_with_their_like():
    model = between_layers(IN_EITHER_ORDER["swish"])
    result = qtool.quantize(model, arrays := noise_for(model), mode="int8").model
    rows = {row["name"]: row["sqnr_db"] for row in qtool.compare(model, result, arrays)["tensors"]}
    assert "last" in rows
    assert min(rows.values()) > 25
