import numpy as np
import pytest

import qtool
from qtool import numerics
from tests.support import litert
from tests.support.builder import Builder
from tests.support.other_tool import digits_case, edited, quantized_case


@pytest.fixture(scope="module")
def dense(tmp_path_factory):
    b = Builder()
    model = b.model(b.dense(b.input((1, 24)), 40, "RELU", name="layer"))
    return quantized_case(tmp_path_factory.mktemp("dense"), model, b.samples(200))


def arguments(case, op=1):
    return ("run-op", "layer", case.quantized, "--op", op, "--data", case.data)


def test_the_vectors_are_those_of_the_layer(cli, dense, tmp_path):
    paths = {flag: tmp_path / f"{flag}.npy" for flag in ("inputs", "accumulators", "output")}

    outcome = cli(
        *arguments(dense), "--runtime", "litert-reference", "--json", *(f"--{f}={p}" for f, p in paths.items())
    )

    inputs, accumulators, codes = map(np.load, paths.values())
    given = outcome.report["parameters"]
    weights = qtool.load(dense.quantized).graphs[0].operators[1].inputs[1].array()
    assert (outcome.code, accumulators.dtype, codes.dtype, codes.shape) == (0, np.int32, np.int8, (200, 40))
    assert (accumulators == (inputs.astype(int) - given["input_zero_point"]) @ weights.T + given["bias"]).all()
    stage = given["scale"], given["output_zero_point"], "int8", outcome.report["rule"]
    assert (codes == numerics.requantize(accumulators, *stage, bounds=given["bounds"])).all()
    (real,) = litert.run(dense.quantized, dense.arrays, "reference")
    assert (codes == np.rint(real[:, 0] / given["output_scale"]) + given["output_zero_point"]).all()


def test_expect_names_the_rule_that_another_runtime_used(cli, dense, tmp_path):
    pytest.importorskip("tflite_micro")
    cli(*arguments(dense), "--runtime", "tflite-micro", "-o", tmp_path / "device.h")

    same = cli(*arguments(dense), "--runtime", "tflite-micro", "--expect", tmp_path / "device.h")
    other = cli(*arguments(dense), "--expect", tmp_path / "device.h", "--json")

    assert (same.code, "agrees on all 8,000 codes" in same.out) == (0, True)
    assert (other.code, other.report["agreement"]["ok"]) == (1, True)
    assert "double" in other.report["expect"]["matching"]


def test_a_runtime_that_computes_something_else_is_reported(cli, dense, tmp_path):
    """The kernels take the zero point of per-channel weights to be 0, whatever the file says."""
    pytest.importorskip("tflite_micro")

    def shift_weights(graph):
        weights = graph.operators[1].inputs[1]
        weights.quantization = weights.quantization._replace(zero_point=np.arange(40) % 2 * 9)

    shifted = dense._replace(quantized=edited(dense.quantized, tmp_path / "shifted.tflite", shift_weights))

    outcome = cli(*arguments(shifted), "--runtime", "tflite-micro")

    assert (outcome.code, "tflite-micro differs in" in outcome.out, "  sample 0 at [0, " in outcome.out) == (
        1,
        True,
        True,
    )


def test_every_layer_of_the_sample_replays_by_name(cli, tmp_path):
    digits = digits_case(tmp_path)
    layers = [
        op for op in qtool.load(digits.quantized).operators() if op.kind in ("CONV_2D", "FULLY_CONNECTED", "RSQRT")
    ]

    reports = [cli(*arguments(digits, op.name), "--samples", 5, "--json").report for op in layers]

    assert [(report["ok"], report["operator"]["type"]) for report in reports] == [(True, op.kind) for op in layers]
    assert "RSQRT" in {op.kind for op in layers}


@pytest.mark.parametrize(("op", "words"), [(0, "is a QUANTIZE"), (9, "no operator '9'"), ("lyer", "no operator")])
def test_a_wrong_operator_lists_the_right_ones(cli, dense, op, words):
    outcome = cli(*arguments(dense, op))

    assert (outcome.code, words in outcome.err, "1  FULLY_CONNECTED  layer" in outcome.err) == (2, True, True)


def test_a_float_model_is_explained(cli, dense):
    outcome = cli(*arguments(dense._replace(quantized=dense.original), 0))

    assert (outcome.code, "no integer layer" in outcome.err) == (2, True)
