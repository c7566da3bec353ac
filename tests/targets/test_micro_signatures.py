"""TFLite Micro crashes on a file in which a graph that it never reaches needs scratch memory, as a MEAN does."""

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter, OpResolverType

import qtool
from qtool.model import Signature
from tests.support.builder import Builder


@pytest.fixture
def case():
    first, second = Builder(name="first"), Builder(name="second")
    graphs = [
        first.finish(first.dense(first.input((1, 8)), 8)),
        second.finish(second.op("MEAN", [second.input((1, 4, 8)), [1]], (1, 8))),
    ]
    signatures = [Signature(graph.name, graph, {"x": graph.inputs[0]}, {"y": graph.outputs[0]}) for graph in graphs]
    return qtool.Model(graphs, signatures), {b.graph.name: {"x": b.samples(16)[0]} for b in (first, second)}


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_the_result_runs_on_tflite_micro(case, effort):
    pytest.importorskip("tflite_micro")
    model, data = case
    result = qtool.quantize(model, data, target="tflite-micro", effort=effort)

    assert result.report["proved_on"] == "tflite-micro"
    assert any("Register those two operators" in warning for warning in result.report["warnings"])
    assert qtool.compare(model, result.model, data, runtime="tflite-micro")["sqnr_db"] > 30
    assert qtool.check(result.model, "tflite-micro")["ok"]


@pytest.mark.parametrize("resolver", [OpResolverType.AUTO, OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES])
def test_litert_still_calls_each_signature(case, resolver, tmp_path):
    model, data = case
    paths = tmp_path / "float.tflite", tmp_path / "quantized.tflite"
    qtool.save(model, paths[0])
    qtool.quantize(model, data, target="tflite-micro", input_type="float32", output_type="float32", output=paths[1])
    interpreters = [Interpreter(str(path), experimental_op_resolver_type=resolver) for path in paths]

    for key in ("first", "second", "first"):
        expected, actual = (each.get_signature_runner(key)(x=data[key]["x"][:1])["y"] for each in interpreters)
        np.testing.assert_allclose(actual, expected, atol=0.05 * np.abs(expected).max())


def test_the_other_signature_takes_no_lasting_memory(case):
    model, data = case
    result = qtool.quantize(model, data, target="tflite-micro", effort="fast").model
    assert not any(tensor.is_variable for tensor in result.tensors())
    assert max(tensor.size for graph in result.graphs[2:] for tensor in graph.tensors) == 1


def test_check_warns_of_a_graph_that_is_not_reached(case):
    model, data = case
    plain = qtool.quantize(model, data, effort="fast", prefer="integer").model
    (finding,) = (each for each in qtool.check(plain, "tflite-micro")["findings"] if each["rule"] == "signatures")
    assert "can crash" in finding["message"]
