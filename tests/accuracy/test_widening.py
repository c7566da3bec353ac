"""Operators without weights are widened where int8 is measured to destroy the result, and nowhere else."""

import numpy as np
import pytest

import qtool
from tests.accuracy.blocks import along_rows, concatenate, layer_norm, log_energies, reshape, softmax, transpose
from tests.accuracy.trials import wide_operators
from tests.support.litert import sqnr


def detections(b, image_size):
    features = b.input((1, 10, 24))
    boxes = b.op("MUL", [b.op("LOGISTIC", [b.dense(features, 4)]), image_size])
    return concatenate(b, boxes, b.op("LOGISTIC", [b.dense(features, 5)]))


@pytest.mark.parametrize("transposed", [False, True])
def test_scores_survive_beside_boxes(b, trial, transposed):
    joined = detections(b, 416.0)
    verdict = trial(transpose(b, joined, 0, 2, 1) if transposed else joined).quantize()
    scores = np.s_[:, :, 4:] if transposed else np.s_[..., 4:]
    assert sqnr([verdict.expected[0][scores]], [verdict.actual[0][scores]]) > 38
    assert verdict.wide <= {"CONCATENATION", "TRANSPOSE", "MUL", "LOGISTIC"}


def test_one_tensor_feeds_two_concatenations_of_unlike_ranges(b, trial):
    x = b.input((1, 20))
    small, large = (b.dense(x, 6, weights=gain * b.weights(6, 20)) for gain in (1, 80))
    common = b.dense(x, 6)
    verdict = trial(concatenate(b, common, small), concatenate(b, large, common)).quantize()
    assert verdict.sqnr > 32
    assert verdict.wide <= {"CONCATENATION"}


def test_logarithm_keeps_quiet_sounds(b, trial):
    y, draw = log_energies(b)
    verdict = trial(y, draw=draw).quantize(prefer="integer")
    assert verdict.sqnr > 35
    assert verdict.wide == {"MUL", "ADD", "LOG"}
    assert {op["name"] for op in verdict.report["wide_operators"]} == set(wide_operators(verdict.path))
    assert all("logarithm" in op["reason"] and " dB" in op["reason"] for op in verdict.report["wide_operators"])


def test_log_softmax_keeps_its_tail(b, trial):
    case = trial(b.op("LOG_SOFTMAX", [b.dense(b.input((1, 12)), 40, weights=8 * b.weights(40, 12))]))
    assert case.quantize().actual[0].min() < -40
    verdict = case.quantize(prefer="integer")
    assert verdict.actual[0].min() < -40  # the int8 kernel ends at -16
    assert verdict.sqnr > 30
    assert verdict.wide == {"LOG_SOFTMAX"}


def long_softmax(b):
    return b.dense(softmax(b, b.input((1, 800))), 10, bias=np.zeros(10))


def test_long_softmax_keeps_its_small_probabilities(b, trial):
    verdict = trial(long_softmax(b)).quantize(prefer="integer")
    assert verdict.sqnr > 23
    assert verdict.wide == {"SOFTMAX"}


def test_layer_norm_survives_rows_of_zeros(b, trial):
    y = b.dense(layer_norm(b, b.input((1, 6, 24))), 12)
    verdict = trial(y, draw=lambda count: [b.samples(count)[0] * (b.random.random((count, 6, 1)) > 0.1)]).quantize()
    assert verdict.sqnr > 31
    assert "FULLY_CONNECTED" not in verdict.wide


@pytest.mark.parametrize(("reshaped", "options"), [(False, {}), (True, {"keep_float": "DIV"})])
def test_division_by_a_sum_survives_silence_that_calibration_never_saw(b, trial, reshaped, options):
    energies = b.op("RELU", [b.input((1, 24))])
    total = b.op("ADD", [along_rows(b, "SUM", energies), 1e-7])
    shares = b.op("DIV", [energies, reshape(b, total, 1) if reshaped else total])
    (fresh,) = b.samples(200)
    fresh[::5] = 0
    verdict = trial(b.dense(shares, 6), fresh=[fresh]).quantize(**options)
    assert verdict.sqnr > 30
    assert "FULLY_CONNECTED" not in verdict.wide


def test_division_is_widened_for_quiet_samples_that_were_not_held_back(b, trial):
    energies = b.input((1, 8))
    y = b.dense(b.op("DIV", [energies, b.op("ADD", [along_rows(b, "SUM", energies), 1e-7])]), 6)

    def draw(count):
        samples = np.float32(b.random.uniform(0, 1, (count, 8)))
        samples[::80] /= 1000
        return [samples]

    assert trial(y, draw=draw).quantize().sqnr > 35


def test_input_features_of_unlike_sizes_are_scaled_before_they_are_rounded(b, trial):
    units = np.geomspace(0.01, 10, 12)
    y = b.dense(b.op("MUL", [b.op("SUB", [b.input((1, 12)), units]), 1 / units]), 6)
    verdict = trial(y, draw=lambda count: [np.float32((b.samples(count)[0] + 1) * units)]).quantize()
    assert verdict.sqnr > 33
    assert verdict.wide == {"SUB", "MUL"}


def test_operator_without_a_kernel_is_an_island(b, trial):
    verdict = trial(b.dense(b.op("COS", [b.dense(b.input((1, 20)), 20)]), 6)).quantize()
    assert verdict.sqnr > 30
    assert verdict.wide == {"COS"}


def test_token_numbers_in_floats_stay_exact(b, trial):
    numbers = b.op("CAST", [b.input((1, 6))], dtype="int32")
    y = b.dense(b.op("GATHER", [b.random.normal(size=(700, 12)), numbers], (1, 6, 12)), 8)
    verdict = trial(y, draw=lambda count: [np.float32(b.random.integers(0, 700, (count, 6)))]).quantize()
    assert verdict.sqnr > 32
    assert verdict.wide == {"CAST"}


HARMLESS = {
    "concatenation of like ranges": lambda b: detections(b, 1.0),
    "short softmax": lambda b: softmax(b, b.dense(b.input((1, 16)), 5)),
    "shallow log-softmax": lambda b: b.op("LOG_SOFTMAX", [b.dense(b.input((1, 16)), 12)]),
    "logarithm far from zero": lambda b: b.op("LOG", [b.op("ADD", [b.op("LOGISTIC", [b.input((1, 16))]), 1.0])]),
    "normalization of steady rows": lambda b: b.dense(layer_norm(b, b.input((1, 6, 64))), 12),
}


@pytest.mark.parametrize("name", HARMLESS)
def test_nothing_is_widened_without_measured_loss(b, trial, name):
    verdict = trial(HARMLESS[name](b)).quantize(oldest_runtime="litert-2.4")
    assert verdict.sqnr > 30
    assert not verdict.wide


@pytest.mark.parametrize(
    ("options", "advice"), [({"strict": True}, "leaving out --strict"), ({"effort": "fast"}, "--effort normal")]
)
def test_what_may_not_be_widened_is_called_poor(b, trial, options, advice):
    y, draw = log_energies(b)
    verdict = trial(y, draw=draw).quantize(prefer="integer", **options)
    assert not verdict.wide
    assert verdict.sqnr < 15
    assert "The result is poor" in verdict.warnings
    assert advice in verdict.warnings


def test_summary_warns_of_a_poor_result_only(b, trial, cli):
    y, draw = log_energies(b)
    case = trial(y, draw=draw)
    poor, sound = cli(*case.command("--strict")), cli(*case.command())
    assert (poor.code, sound.code) == (0, 0)
    assert "The result is poor" in poor.err
    assert "The result is poor" not in sound.out + sound.err


def test_npu_gets_int16_and_never_float(b, trial):
    verdict = trial(long_softmax(b)).quantize(target="ethos-u")
    assert verdict.sqnr > 20
    types = {tensor.dtype for tensor in qtool.load(verdict.path).tensors()}
    assert "int16" in types
    assert "float32" not in types
    assert qtool.check(verdict.path, target="ethos-u")["ok"]


def test_scores_survive_beside_boxes_in_an_output_that_is_cut(b, trial):
    x = b.input((1, 16, 32))
    boxes, scores = b.op("MUL", [b.op("LOGISTIC", [b.dense(x, 4)]), [640.0]]), b.op("LOGISTIC", [b.dense(x, 8)])
    joined = b.op("CONCATENATION", [boxes, scores], (1, 16, 12), axis=-1)
    verdict = trial(b.op("SLICE", [joined, [0, 0, 0], [1, 10, 12]], (1, 10, 12))).quantize()
    expected, actual = (np.array(outputs)[..., 4:] for outputs in (verdict.expected, verdict.actual))
    assert sqnr(expected, actual) > 35
