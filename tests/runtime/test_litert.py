import numpy as np
import pytest

import qtool
from qtool.data import DataOptions, open_data
from qtool.runtime import RunError
from qtool.runtime.litert import Program
from qtool.runtime.steps import run_samples
from qtool.runtime.subgraph import extract_subgraph
from tests.support import devices, litert
from tests.support.builder import Builder
from tests.support.flow_models import fed_back, lstm, perceptron, two_signatures
from tests.support.format_models import attention, convolutional
from tests.support.quantizing import noise_for


def test_a_session_shows_any_tensor_of_any_graph():
    model, x = two_signatures(), np.ones((1, 64), np.float32)
    last = model.graphs[1].operators[1]
    with Program(model) as program:
        session = program.session(1, keep_tensors=True)
        (y,) = session.run([x])
        hidden = session.read(last.inputs[0])
    np.testing.assert_allclose(y, hidden @ last.inputs[1].real().T + last.inputs[2].real(), atol=1e-5)


def test_integer_ports_take_real_values_or_codes():
    (data,) = noise_for(perceptron())
    model = qtool.quantize(perceptron(), data, input_type="int8", output_type="int8", effort="fast").model
    codes = np.arange(-32, 32, dtype=np.int8)[None]
    with Program(model) as program:
        session = program.session()
        (from_codes,) = session.run([codes])
        (from_reals,) = session.run([model.graphs[0].inputs[0].quantization.dequantize(codes)])
    assert from_codes.dtype == np.float32
    np.testing.assert_array_equal(from_codes, from_reals)


def test_a_refusal_names_the_model():
    b = Builder()
    model = b.model(b.op("SIN", [b.input((1, 4), "int32")], dtype="int32"))
    model.path = "odd.tflite"
    with pytest.raises(RunError, match=r"odd\.tflite: LiteRT cannot load it"), Program(model) as program:
        program.session()


def test_placeholders_of_dynamic_shapes_need_not_fit_together():
    b = Builder()
    left, right = b.input((1, 2)), b.input((1, 3))
    model = b.model(b.op("ADD", [left, right], (1, 2)))
    for tensor in model.tensors():
        tensor.shape_signature = (1, -1)
    with Program(model) as program:
        assert program.session().run([np.ones((1, 5), np.float32)] * 2)[0].tolist() == [[2] * 5]


@pytest.mark.parametrize("sequence", [False, True])
def test_variable_tensors_persist_only_in_a_sequence(sequence):
    model = lstm()
    (samples,) = open_data(model, np.ones((2, 6, 8), np.float32), DataOptions(sequence=sequence))
    with Program(model) as program:
        first, second = run_samples(program.session(), samples)
    assert np.array_equal(first, second) != sequence


def test_an_output_is_fed_back():
    model = fed_back()
    (samples,) = open_data(model, {"x": np.ones((2, 16), np.float32)}, DataOptions(state=[("next", "state")]))
    with Program(model) as program:
        first, second = run_samples(program.session(), samples)
    np.testing.assert_allclose(second[1], 1.9 * first[1], rtol=1e-5)


def test_subgraphs_chain_up_to_the_whole():
    model = perceptron()
    operators, samples = model.graphs[0].operators, [noise_for(model)[0][:, None]]
    values = samples
    for part in (operators[:1], operators[1:]):
        values = devices.outputs(extract_subgraph(model, part, part[-1].outputs), values, "builtin")
    np.testing.assert_array_equal(values, devices.outputs(model, samples, "builtin"))


@pytest.mark.parametrize("build", [convolutional, attention, perceptron])
def test_simulation_makes_the_same_errors_as_the_kernels(build):
    model, data = build(), noise_for(build())
    samples, quantized = [data[0][:, None]], qtool.quantize(model, data, effort="fast").model
    exact, real = (devices.outputs(each, samples, "builtin") for each in (model, quantized))
    simulated = devices.outputs(quantized, samples, "float")
    assert litert.sqnr(exact, simulated) == pytest.approx(litert.sqnr(exact, real), abs=1)


def test_a_tensor_of_another_type_than_it_declares_is_refused():
    b = Builder()
    model = b.model(b.op("LESS", [b.input((1, 4)), 0.0], dtype="float32"))
    with Program(model) as program, pytest.raises(RunError, match="is float32, but LiteRT computes bool"):
        program.session().run([np.ones((1, 4), np.float32)])


def test_a_long_graph_of_small_operators_shows_its_tensors_too():
    b = Builder()
    y = b.input((1, 4))
    for _ in range(1500):
        y = b.op("ADD", [y, [0.25]])
    model = b.model(y)
    with Program(model) as program:
        session = program.observing_session(0)
        session.run([np.zeros((1, 4), np.float32)])
        sums = [session.read(op.outputs[0]).max() for op in model.operators()]
    assert sums == [0.25 * count for count in range(1, 1501)]
