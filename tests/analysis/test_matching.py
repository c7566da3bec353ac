import numpy as np
import pytest

import qtool
from qtool.model import Signature
from qtool.model.origins import mark_origins, store_origins
from tests.support.builder import Builder
from tests.support.other_tool import edited, quantized_case


@pytest.fixture
def case(tmp_path):
    """Two inputs and two outputs of equal shapes, and twin branches that only their weights tell apart."""
    b = Builder()
    x, y = b.input((1, 16)), b.input((1, 16))
    mixed = b.op("SUB", [b.dense(x, 16), b.dense(x, 16)])
    model = b.model(b.dense(mixed, 16), b.op("MUL", [mixed, b.dense(y, 16)]))
    return quantized_case(tmp_path, model, b.samples(16))


def figures(report):
    return [(tensor["name"], tensor["sqnr_db"], tensor["effect_db"]) for tensor in report["tensors"]]


def test_every_activation_is_matched_by_name_and_structure(case):
    report = qtool.compare(*case)

    assert report["traces"][0]["matching"] == "structure"
    assert len(report["tensors"]) == 8
    assert all(25 < tensor["sqnr_db"] < 60 for tensor in report["tensors"])


@pytest.mark.parametrize("rename", [lambda names: [""] * len(names), lambda names: names[1:] + names[:1]])
def test_names_that_are_lost_or_reused_do_not_mislead(case, tmp_path, rename):
    def edit(graph):
        for tensor, name in zip(graph.tensors, rename([tensor.name for tensor in graph.tensors]), strict=True):
            tensor.name = name

    renamed = edited(case.quantized, tmp_path / "renamed.tflite", edit)

    assert figures(qtool.compare(case.original, renamed, case.data)) == figures(qtool.compare(*case))


def test_ports_in_another_order_are_found_by_name(case, tmp_path):
    def reverse(graph):
        graph.inputs.reverse()
        graph.outputs.reverse()

    report = qtool.compare(case.original, edited(case.quantized, tmp_path / "reversed.tflite", reverse), case.data)

    assert report["outputs"] == qtool.compare(*case)["outputs"]


def test_signature_names_win_over_tensor_names(case):
    models = [qtool.load(path) for path in case[:2]]
    for model in models:
        graph = model.graphs[0]
        ports = [dict(zip("ab", side, strict=True)) for side in (graph.inputs, graph.outputs)]
        model.signatures = [Signature("serve", graph, *ports)]
    first, second = graph.outputs
    first.name, second.name = second.name, first.name

    assert qtool.compare(*models, case.data)["sqnr_db"] > 25


def test_equalized_tensors_are_matched_through_their_recorded_factors():
    b = Builder()
    hidden = b.dense(b.input((1, 8)), 4, "RELU", name="hidden")
    original = b.model(b.dense(hidden, 8))
    equalized = original.copy()
    mark_origins(equalized)
    factors = np.float32([0.25, 1, 3, 40])
    first, second = equalized.graphs[0].operators
    for tensor, by in (
        (first.inputs[1], factors[:, None]),
        (first.inputs[2], factors),
        (second.inputs[1], 1 / factors),
    ):
        tensor.data = b.constant(tensor.array() * by).data
    first.outputs[0].origin = first.outputs[0].origin._replace(factors=factors)
    store_origins(equalized)

    report = qtool.compare(original, equalized, b.samples(8))

    assert report["traces"][0]["matching"] == "origins"
    assert [tensor["sqnr_db"] > 100 for tensor in report["tensors"]] == [True] * 3


def test_origins_recorded_for_another_file_give_way_to_structure(case):
    quantized = qtool.load(case.quantized)
    mark_origins(quantized)
    store_origins(quantized)

    assert figures(qtool.compare(case.original, quantized, case.data)) == figures(qtool.compare(*case))
