"""Short names, and the flags that take them."""

import numpy as np
import pytest

import qtool
from qtool.model.names import abbreviated, short_names
from tests.support.builder import Builder

BLOCK = "nets.Net/torch.nn.modules.container.Sequential_blocks/nets.blocks.Residual_{}"
LINEAR, NORM = BLOCK + "/torch.nn.modules.linear.Linear_fc;", BLOCK + "/nets.layers.BatchNormAct2d_bn;"


def network(names):
    b = Builder()
    tensors = [b.input((1, 16))]
    for name in names:
        tensors.append(b.dense(tensors[-1], 16))
        tensors[-1].name = name
    return b.model(b.dense(tensors[-1], 4)), tensors[1:], b.samples(8)


@pytest.mark.parametrize(
    ("name", "short"),
    [
        (f"{NORM.format(3)};{LINEAR.format(3)}12", "blocks.3.fc"),
        ("model/head/dense/BiasAdd;model/stem/dense_9/MatMul;model/head/dense/MatMul", "head/dense"),
        ("model_6/tf.math.add_42/Add;model_6/tf.nn.convolution_30/convolution", "convolution_30"),
    ],
)
def test_a_layer_is_named_for_its_weights(name, short):
    assert abbreviated(name, is_layer=True) == short


@pytest.mark.parametrize("names", [[LINEAR.format(1) + end for end in ("", "1", "2")], ["", "", ""], ["a", "a", "7"]])
def test_each_short_name_picks_its_own_layer(names):
    model, layers, _ = network(names)
    short = short_names(model)

    assert len(set(short.values())) == len(short)
    for position, layer in enumerate(layers):
        result = qtool.quantize(model, mode="float16", keep_float=[short[layer]])
        assert [op["short_name"] for op in result.report["wide_operators"]] == [short[layer]]
        dense = [op for op in result.model.operators() if op.kind == "FULLY_CONNECTED"]
        assert [op.operand(1).is_constant for op in dense] == [at == position for at in range(4)]


@pytest.mark.parametrize("spelling", ["full", "short", "index"])
def test_flags_take_each_spelling(spelling):
    model, (first, second, _), data = network([LINEAR.format(block) for block in range(3)])

    def word(tensor):
        index = model.graphs[0].tensors.index(tensor)
        return {"full": tensor.name, "short": short_names(model)[tensor], "index": str(index)}[spelling]

    result = qtool.quantize(model, data, effort="fast", cut_at=[word(second)], set_range={word(first): (-51, 51)})

    layers = [op for op in result.model.operators() if op.kind == "FULLY_CONNECTED"]
    assert len(layers) == 2
    np.testing.assert_allclose(layers[0].outputs[0].quantization.scale, 0.4, rtol=0.01)


def test_a_glob_reads_short_names_only_if_it_matches_no_full_one():
    model, *_ = network([LINEAR.format(1), LINEAR.format(2), "blocks.own"])

    def kept(glob):
        report = qtool.quantize(model, keep_float=[glob], mode="dynamic").report
        return [op["short_name"] for op in report["wide_operators"]]

    assert kept("blocks.?.fc") == ["blocks.1.fc", "blocks.2.fc"]
    assert kept("blocks.*") == ["blocks.own"]
