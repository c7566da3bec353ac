"""What can be shown on the installed LiteRT. test_old_wheels.py runs the old ones."""

import json

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

import qtool
from qtool.errors import GateError, UsageError
from qtool.formats.builtins import kind_of
from qtool.targets.litert_releases import ADDITIONS, RELEASES, release_named
from qtool.targets.litert_versions import FAULTS
from tests.support.builder import Builder
from tests.support.devices import outputs
from tests.support.layer_cases import LAYERS, dense, lookup, uneven
from tests.support.litert import sqnr
from tests.support.operator_cases import build
from tests.support.quantizing import kinds

NEWEST = RELEASES[-1]


def quantized(case, mode="dynamic", **options):
    model, arrays = build(case)
    data = arrays if mode.startswith("int") else None
    return qtool.quantize(model, data, mode=mode, effort="fast", **options)


def listed_codes(path):
    codes = schema.ModelT.InitFromPackedBuf(path.read_bytes()).operatorCodes
    return {(kind_of(code.builtinCode), code.version) for code in codes}


@pytest.mark.parametrize("runtime", ["litert", "builtin"])
@pytest.mark.parametrize(("case", "mode"), LAYERS)
def test_another_spelling_computes_the_same(case, mode, runtime):
    old, new = (quantized(case, mode, oldest_runtime=name) for name in (RELEASES[0], NEWEST))
    arrays = build(case)[1]

    assert old.report["oldest_runtime"] == RELEASES[0]
    assert kinds(old.model) != kinds(new.model)
    assert sqnr(outputs(new.model, arrays, "litert"), outputs(old.model, arrays, runtime)) > 50


@pytest.mark.parametrize("mode", ["dynamic", "int8"])
def test_a_legalized_layer_keeps_its_open_batch(mode, tmp_path):
    b = Builder()
    model = b.model(b.dense(b.input((1, 4, 64)), 32))
    for tensor in (*model.graphs[0].inputs, *model.graphs[0].outputs):
        tensor.shape_signature = (-1, *tensor.shape[1:])
    (samples,) = b.samples(8)
    result = qtool.quantize(model, samples, mode=mode, oldest_runtime="tflite-2.7", effort="fast").model

    assert sqnr(*(outputs(each, [samples[None]], "litert") for each in (model, result))) > 30


def test_a_table_that_is_also_a_layer_is_stored_once():
    b = Builder()
    table = b.constant(uneven(b, 256, 64))
    rows = b.op("GATHER", [table, b.input((1, 5), "int32")], (1, 5, 64))
    result = qtool.quantize(b.model(b.dense(rows, 256, weights=table)))

    assert result.report["oldest_runtime"] == "tflite-2.7"
    assert len({tensor.data for tensor in result.model.tensors() if tensor.is_constant and tensor.dtype == "int8"}) == 1


def test_an_operator_that_the_release_lacks_stays_float_unless_that_is_forbidden():
    (wide,) = quantized("DIV", "int8").report["wide_operators"]
    assert wide["reason"] == "tflite-2.14 cannot run this DIV in int8; --oldest-runtime litert-2.2 can"
    for options in ({"oldest_runtime": "litert-2.2"}, {"strict": True}, {"prefer": "integer"}):
        report = quantized("DIV", "int8", **options).report
        assert (report["wide_operators"], report["oldest_runtime"]) == ([], "litert-2.2")
    with pytest.raises(GateError, match=r"tflite-2\.14 cannot run this DIV"):
        quantized("DIV", "int8", strict=True, oldest_runtime="tflite-2.14")


def test_the_default_is_no_older_than_the_float_model_needs():
    model, _ = build(dense)
    model.graphs[0].operators[0].version = 12
    result = qtool.quantize(model)
    assert (kinds(result.model), result.report["oldest_runtime"]) == (["FULLY_CONNECTED"], "litert-1.0")


def test_a_release_that_cannot_run_the_model_is_an_error(tmp_path):
    with pytest.raises(GateError, match=r"tflite-2\.9 cannot run the RELU_0_TO_1 .* --oldest-runtime tflite-2\.10"):
        quantized("RELU_0_TO_1", "int8", oldest_runtime="tflite-2.9", output=tmp_path / "out.tflite")
    assert not list(tmp_path.iterdir())


def test_int4_raises_the_default_but_not_a_release_that_is_given():
    assert quantized(dense, weights="int4").report["oldest_runtime"] == "litert-1.0"
    assert quantized(dense, weights="int4", block_size=32).report["oldest_runtime"] == "litert-2.1"
    with pytest.raises(UsageError, match=r"cannot run --block-size .* --oldest-runtime litert-2\.1"):
        quantized(dense, weights="int4", block_size=32, oldest_runtime="litert-1.2")
    report = quantized(dense, "int8", weights="int4", oldest_runtime="tflite-2.14").report
    assert report["int4_operators"] == []  # rather than int4 with one scale, which that release has


def test_a_size_may_choose_int4_only_where_the_release_has_it():
    b = Builder()
    model = b.model(b.dense(b.dense(b.input((1, 128)), 128), 128))
    report = qtool.quantize(model, max_bytes=30_000).report
    assert report["int4_operators"]
    assert report["oldest_runtime"].startswith("litert")
    with pytest.raises(GateError, match="out of reach"):
        qtool.quantize(model, max_bytes=30_000, oldest_runtime="tflite-2.14")


def test_only_litert_has_releases():
    assert quantized(dense, "int8", target="npu").report["oldest_runtime"] is None
    with pytest.raises(UsageError, match="--oldest-runtime names a release of LiteRT"):
        quantized(dense, "int8", target="npu", oldest_runtime="tflite-2.14")


def test_the_file_lists_a_version_that_miscomputing_releases_refuse_and_no_operator_uses_it(cli, tmp_path):
    first, copy = tmp_path / "first.tflite", tmp_path / "copy.tflite"
    result = quantized(dense, "int8", output=first)
    assert cli("convert", first, "-o", copy).code == 0

    for path in (first, copy):
        assert {("FULLY_CONNECTED", 4), ("FULLY_CONNECTED", 10)} <= listed_codes(path)
        assert qtool.load(path).metadata["min_runtime_version"].rstrip(b"\0") == b"2.13.0"
    assert result.report["oldest_runtime"] == "tflite-2.13"
    assert max(op.version for op in result.model.operators()) == 4


def test_an_edit_drops_the_requirements(tmp_path):
    model = quantized(dense, "int8").model
    model.graphs[0].outputs[0].name = "edited"
    qtool.save(model, tmp_path / "edited.tflite")
    assert ("FULLY_CONNECTED", 10) not in listed_codes(tmp_path / "edited.tflite")
    assert "min_runtime_version" not in qtool.load(tmp_path / "edited.tflite").metadata


@pytest.mark.parametrize("entry", [b"", b"\xff", b"NOTHING:3", b"GRU:1", b"ADD:99999999999"])
def test_a_damaged_requirement_is_ignored(entry, tmp_path):
    model, _ = build("RELU")
    model.metadata["qtool.requires"] = entry
    qtool.save(model, tmp_path / "m.tflite")
    assert listed_codes(tmp_path / "m.tflite") == {("RELU", 1)}


def test_a_file_can_tell_each_release_that_mends_a_fault_from_the_one_before():
    telling = {release for added in ADDITIONS.values() for release in added.values()}
    assert {release_named(fault.fixed_in) for fault in FAULTS if not fault.since} <= telling


def test_each_command_names_the_oldest_runtime(cli, tmp_path):
    model, out, recipe = tmp_path / "m.tflite", tmp_path / "q.tflite", tmp_path / "recipe.json"
    qtool.save(build(lookup)[0], model)
    commands = [
        ("quantize", model, "-o", out, "--oldest-runtime", "LiteRT-1.4", "--save-recipe", recipe),
        ("quantize", model, "-o", out, "--recipe", recipe),
        ("check", out),
        ("inspect", out),
    ]
    for command in commands:
        assert "LiteRT 1.0 or later" in cli(*command).out
        assert cli(*command, "--json").report["oldest_runtime"] == "litert-1.0"
    assert json.loads(recipe.read_text())["oldest_runtime"] == "litert-1.4"


def test_later_releases_with_a_fault_are_named():
    report = quantized(lambda b: b.op("BATCH_MATMUL", [b.x((2, 4, 8)), b.y((2, 8, 4))], (2, 4, 4)), "int8").report
    assert (report["oldest_runtime"], report["faulty_runtimes"]) == ("tflite-2.7", ["litert-2.0", "litert-2.1"])


def test_blame_sees_the_weights_behind_a_legalized_layer(tmp_path):
    b = Builder()
    weights = b.weights(16, 64)
    weights[:, 0] = 50  # on an input that is always zero
    model, (samples,) = b.model(b.dense(b.input((1, 64)), 16, weights=weights * np.arange(1, 17)[:, None])), b.samples()
    samples[:, 0] = 0
    qtool.save(model, tmp_path / "m.tflite")
    assert "MUL" in kinds(qtool.quantize(model, output=tmp_path / "q.tflite").model)

    (blamed,) = qtool.compare(tmp_path / "m.tflite", tmp_path / "q.tflite", samples)["blame"]

    assert blamed["cause"] == "weights"
    assert "--granularity" not in blamed["flags"]


def test_run_op_replays_a_legalized_layer_by_its_name(cli, tmp_path):
    model, (samples,) = build(lambda b: b.op("TANH", [dense(b)]))
    np.save(tmp_path / "x.npy", samples[:, 0])
    options = {"oldest_runtime": "tflite-2.9", "effort": "fast", "output": tmp_path / "q.tflite"}
    assert "CONV_2D" in kinds(qtool.quantize(model, [samples], **options).model)

    outcome = cli("run-op", "layer", tmp_path / "q.tflite", "--op", "layer", "--data", tmp_path / "x.npy")

    assert outcome.code == 0, outcome.err


def test_a_long_sum_that_is_left_as_it_is_names_the_releases_that_overflow():
    b = Builder()
    model, data = b.model(b.op("MEAN", [b.input((1, 2, 9000)), [2]], (1, 2))), b.samples(4)
    respelled, left = (
        qtool.quantize(model, data, prefer="integer", effort="fast", oldest_runtime=name)
        for name in ("tflite-2.14", "litert-2.5")
    )
    assert respelled.report["faulty_runtimes"] == []
    assert respelled.report["sqnr_db"] == left.report["sqnr_db"]
    assert {"litert-1.1", "litert-2.4"} <= set(left.report["faulty_runtimes"])
    assert "Before LiteRT 2.5, a MEAN of this shape" in str(qtool.check(left.model))
