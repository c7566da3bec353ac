"""Ranges cover every iteration of a loop and every step of a stream, and ports and attachments are kept."""

import numpy as np
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.evaluation.latency import estimate
from qtool.model import Operator
from qtool.targets.xnnpack import XNNPACK
from tests.accuracy.blocks import concatenate
from tests.accuracy.trials import Trial
from tests.support.builder import Builder
from tests.support.flow_models import repeat

STATE = (1, 12)


def test_loop_has_ranges_from_every_iteration(b, trial):
    condition, body = Builder(name="condition"), Builder(name="body")
    for graph in (condition, body):
        graph.input((), "int32")
        graph.input(STATE)
    shrinking = 0.6 * np.linalg.qr(b.weights(12, 12))[0]
    count, values = body.graph.inputs
    callees = {
        "cond_subgraph_index": condition.finish(condition.op("LESS", [condition.graph.inputs[0], 3], dtype="bool")),
        "body_subgraph_index": body.finish(
            body.op("ADD", [count, 1], dtype="int32"), body.dense(values, 12, weights=shrinking, bias=np.zeros(12))
        ),
    }
    results = [count.replace(name="iterations"), values.replace(name="y")]
    b.graph.operators.append(Operator("WHILE", [b.constant(0, "int32"), b.input(STATE)], results, subgraphs=callees))
    verdict = trial(results[1], callees=callees.values()).quantize(prefer="integer")
    assert verdict.sqnr > 25
    assert verdict.wide <= {"WHILE"}


def counted_loop(b, count):
    """It loses half of its values' size in each iteration."""
    rotation = 0.5 * np.linalg.qr(b.weights(12, 12))[0]
    y = repeat(b, b.input(STATE), lambda body, x: body.dense(x, 12, weights=rotation, bias=np.zeros(12)), "loop", count)
    return y, b.finish(y).with_callees()[1:]


def test_default_gives_a_loop_float_state_where_integers_lose_it(b, trial):
    y, callees = counted_loop(b, 10)
    case = trial(y, callees=callees)
    assert case.quantize(prefer="integer", allow_broken=True).sqnr < 10
    assert case.quantize().sqnr > 30


def test_estimate_counts_each_iteration():
    def nanoseconds(count):
        b = Builder()
        y, callees = counted_loop(b, count)
        return estimate(b.model(y, callees=callees), XNNPACK)

    assert 9 < nanoseconds(100) / nanoseconds(10) <= 10.001


def leaky_sum(b, x, state):
    """It settles near five times what one step adds."""
    step = b.dense(x, 12, bias=np.linspace(-1, 1, 12))
    return b.op("ADD", [step, b.op("MUL", [state, 0.8])], name="next_state")


def run_with_feedback(path, arrays):
    interpreter = Interpreter(model_path=str(path))
    interpreter.allocate_tensors()
    states = [np.zeros(STATE, np.float32)]
    for x in arrays[0]:
        for port, values in zip(interpreter.get_input_details(), (x[None], states[-1]), strict=True):
            interpreter.set_tensor(port["index"], values)
        interpreter.invoke()
        states.append(interpreter.get_tensor(interpreter.get_output_details()[0]["index"]))
    return [np.stack(states)]


def test_state_that_the_caller_feeds_back_is_calibrated_as_it_grows(b, trial):
    y = leaky_sum(b, b.input((1, 6)), b.input(STATE, name="state"))
    case = trial(y, draw=lambda count: [b.samples(count)[0], np.zeros((count, 12), "f")], run=run_with_feedback)
    assert case.quantize().sqnr < 15
    verdict = case.quantize(state={"next_state": "state"})
    assert verdict.sqnr > 29
    assert not verdict.wide


def variable(b):
    return b.op("VAR_HANDLE", [], (), "resource", shared_name="state", container="")


def test_state_in_a_variable_is_calibrated_as_it_grows(b, trial):
    start = Builder(name="start")
    start.graph.operators.append(Operator("ASSIGN_VARIABLE", [variable(start), start.constant(np.zeros(STATE))], []))
    b.graph.operators.append(Operator("CALL_ONCE", [], [], subgraphs={"init_subgraph_index": start.finish()}))
    handle = variable(b)
    y = leaky_sum(b, b.input((1, 6)), b.op("READ_VARIABLE", [handle], STATE))
    b.graph.operators.append(Operator("ASSIGN_VARIABLE", [handle, y], []))
    verdict = trial(y, callees=[start.graph]).quantize(sequence=True)
    assert verdict.sqnr > 29
    assert verdict.wide <= {"READ_VARIABLE", "ASSIGN_VARIABLE"}


def test_labelled_model_keeps_its_ports_metadata_and_labels(b, tmp_path):
    sound, motion = b.input((1, 12), name="sound"), b.input((1, 6), name="motion")
    model = b.model(b.dense(concatenate(b, sound, motion), 3, name="activity"), b.dense(motion, 2, name="posture"))
    model.metadata["licence"], model.attachments["labels.txt"] = b"CC0", b"walk\nrun\nrest\n"
    verdict = Trial(tmp_path, model, b.samples(160), b.samples(200)).quantize()
    assert verdict.sqnr > 28
    assert not verdict.wide
    written = qtool.load(verdict.path)
    ports = written.graphs[0].inputs + written.graphs[0].outputs
    assert [port.name for port in ports] == ["sound", "motion", "activity", "posture"]
    assert (written.metadata["licence"], written.attachments) == (b"CC0", model.attachments)
