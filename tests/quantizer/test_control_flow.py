import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import qtool
from qtool.model import Model, Operator, Signature
from tests.support import devices, litert
from tests.support import flow_models as models
from tests.support.builder import Builder
from tests.support.quantizing import kinds, noise_for, trial, weight_types, written
from tests.support.reports import untimed


def tensor_named(model, name):
    return next(tensor for tensor in model.tensors() if tensor.name == name)


@pytest.mark.parametrize("effort", ["fast", "normal"])
@pytest.mark.parametrize("mode", ["int8", "int16", "dynamic", "float16"])
@pytest.mark.parametrize("build", [models.shrinking_loop, models.nested_loops, models.composite_called_twice])
def test_called_graphs_are_quantized(tmp_path, build, mode, effort):
    model = build()
    result = trial(tmp_path, model, noise_for(model), mode=mode, effort=effort)
    assert weight_types(result.model) == {"float16" if mode == "float16" else "int8"}
    assert result.sqnr > 20


def test_a_loop_has_the_ranges_of_every_iteration():
    model = models.shrinking_loop()
    (data,) = noise_for(model)
    half = next(entry for entry in qtool.calibrate(model, data)["tensors"] if entry["name"] == "half")
    assert max(half["max"]) == pytest.approx(data.max() / 2, abs=0.3)


def test_a_loop_result_that_nothing_reads_has_a_range(tmp_path):
    b = Builder()
    x = b.dense(b.input(models.ROW), 16)
    models.repeat(b, x, lambda body, value: body.op("TANH", [value]), "loop")
    counter = b.graph.operators[-1].outputs[0]
    result = trial(tmp_path, models.with_callees(b, x, counter), b.samples())
    assert result.wide == {}
    assert result.sqnr > 30


def test_a_float_clock_still_ends_its_loop(tmp_path):
    model = models.timed_loop()
    result = trial(tmp_path, model, noise_for(model, 4))
    assert result.wide["loop/count"] == "it decides when a loop ends"
    assert result.sqnr > 30


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_both_branches_are_quantized(tmp_path, effort):
    model = models.branch(0.0)
    x, switch = noise_for(model)
    result = trial(tmp_path, model, [x, np.sign(switch)], effort=effort)
    assert weight_types(result.model) == {"int8"}
    assert result.sqnr > 30


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_a_branch_never_taken_has_small_weights_and_works(tmp_path, effort):
    model = models.branch(10.0)
    x, switch = noise_for(model)
    result = trial(tmp_path, model, [x, switch], effort=effort, keep_float=["SUM", "GREATER"])
    assert result.wide["above"] == "calibration never saw its values"
    assert any("a branch that no sample takes" in warning for warning in result.report["warnings"])
    assert result.sqnr > 30
    expected, actual = (litert.run(tmp_path / name, [x, switch + 20]) for name in ("float.tflite", "quantized.tflite"))
    assert litert.sqnr(expected, actual) > 30
    assert weight_types(result.model) == {"int8"}


def test_each_call_of_a_composite_gets_its_own_ranges(tmp_path):
    model = models.composite_called_twice()
    result = trial(tmp_path, model, noise_for(model))
    assert "STABLEHLO_COMPOSITE" not in kinds(result.model)
    assert result.sqnr > 30


@pytest.mark.parametrize(("mode", "effort"), [("int8", "fast"), ("int8", "normal"), ("dynamic", "fast")])
def test_lstm(tmp_path, mode, effort):
    model = models.lstm()
    result = trial(tmp_path, model, noise_for(model), mode=mode, effort=effort)
    assert weight_types(result.model) == {"int8"}
    assert result.wide == {}
    assert result.sqnr > 28


def test_the_integer_lstm_runs_on_tflite_micro():
    model = models.lstm()
    (data,) = noise_for(model)
    result = qtool.quantize(model, data, target="tflite-micro", strict=True).model
    expected = devices.outputs(model, [data[:, None]], "litert")
    assert litert.sqnr(expected, devices.outputs(result, [data[:, None]], "tflite-micro")) > 28


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_resource_variables_are_integer(tmp_path, effort):
    model = models.with_variable()
    result = trial(tmp_path, model, noise_for(model, 64), sequence=True, effort=effort)
    assert result.wide == {}
    assert untimed(result.report)["warnings"] == []
    assert result.sqnr > 22


def test_a_recipe_repeats_a_float_variable():
    model, data = models.with_variable(), noise_for(models.with_variable(), 64)
    found = qtool.quantize(model, data, min_sqnr=49)
    assert "READ_VARIABLE" in {op["type"] for op in found.report["wide_operators"]}
    assert qtool.quantize(model, data, recipe=found.recipe).report["operators"] == found.report["operators"]


def test_what_a_signature_without_data_may_train_gets_no_fixed_range():
    def handle(b):
        return b.op("VAR_HANDLE", [], (), "resource", shared_name="gain")

    start, infer, train = Builder(1, "initializer"), Builder(0, "infer"), Builder(2, "train")
    start.graph.operators.append(
        Operator("ASSIGN_VARIABLE", [handle(start), start.constant(np.full((1, 8), 0.01))], [])
    )
    for b in (infer, train):
        models.call(b, "CALL_ONCE", [], [], init=start.finish())
    hidden = infer.dense(infer.input((1, 8)), 8, name="hidden")
    infer.finish(infer.op("MUL", [hidden, infer.op("READ_VARIABLE", [handle(infer)], (1, 8))], name="scaled"))
    learned = train.op("ABS", [train.input((1, 8))])
    train.graph.operators.append(Operator("ASSIGN_VARIABLE", [handle(train), learned], []))
    graphs = infer.graph, train.finish(learned)
    signatures = [Signature(g.name, g, {"x": g.inputs[0]}, {"y": g.outputs[0]}) for g in graphs]

    result = qtool.quantize(Model([*graphs, start.graph], signatures=signatures), {"infer": infer.samples()[0]})

    assert [tensor_named(result.model, name).dtype for name in ("hidden", "scaled")] == ["int8", "float32"]


def test_resource_variables_imply_a_sequence(tmp_path):
    model, data = models.with_variable(), noise_for(models.with_variable(), 64)
    assert written(tmp_path, model, data, threads=3) == written(tmp_path, model, data, sequence=True, threads=1)
    assert "--sequence" in qtool.quantize(model, data).report["warnings"][0]


@pytest.mark.parametrize("cut_at", [None, ["next"]])
def test_state_is_fed_back_and_shares_its_parameters(tmp_path, cut_at):
    model = models.fed_back()
    data, state = {"x": noise_for(model, 64)[0]}, {"next": "state"}
    options = {"input_type": "int8", "output_type": "int8", "effort": "fast", "cut_at": cut_at}
    result = qtool.quantize(model, data, state=state, **options)
    given, following = (tensor_named(result.model, name).quantization for name in ("state", "next"))
    assert given.equals(following)
    assert 255 * given.scale[0] > 8
    assert result.report["sqnr_db"] > 22
    from_ranges = written(tmp_path, model, ranges=qtool.calibrate(model, data, state=state), **options)
    assert from_ranges == written(tmp_path, model, data, state=state, **options)


def signature_sqnr(folder, key, data):
    runners = [Interpreter(str(folder / name)).get_signature_runner(key) for name in ("float.tflite", "out.tflite")]
    return litert.sqnr(*([[runner(x=row[None])["y"] for row in data]] for runner in runners))


@pytest.mark.parametrize("mode", ["int8", "dynamic", "float16"])
def test_signatures_get_their_own_data_and_still_share_weights(tmp_path, mode):
    model = models.two_signatures()
    qtool.save(model, tmp_path / "float.tflite")
    data = {"encode": noise_for(model)[0], "decode": noise_for(model)[0] * 40}
    qtool.quantize(tmp_path / "float.tflite", data, mode=mode, effort="fast", output=tmp_path / "out.tflite")
    shared = [tensor for tensor in qtool.load(tmp_path / "out.tflite").tensors() if tensor.shape == (64, 64)]
    assert len({tensor.data for tensor in shared if tensor.is_constant}) == 1
    assert min(signature_sqnr(tmp_path, key, rows) for key, rows in data.items()) > 28


@pytest.mark.parametrize("effort", ["fast", "normal"])
def test_a_signature_without_data_gets_small_weights_and_a_warning(tmp_path, effort):
    model = models.two_signatures()
    qtool.save(model, tmp_path / "float.tflite")
    (data,) = noise_for(model)
    report = qtool.quantize(model, {"decode": data}, effort=effort, output=tmp_path / "out.tflite").report
    assert report["operators"] == {"int8": 2, "dynamic": 2}
    assert "SIGNATURE=DATA" in report["warnings"][0]
    assert signature_sqnr(tmp_path, "encode", data) > 30
    assert signature_sqnr(tmp_path, "decode", data) > 28
