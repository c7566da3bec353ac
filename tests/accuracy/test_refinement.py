"""What GPTQ and rotation gain over plain rounding."""

import numpy as np
import pytest

import qtool
from qtool.model import Graph, Model
from tests.accuracy.blocks import lengths_as_mask, reshape
from tests.accuracy.trials import Trial
from tests.support.paths import SAMPLES


def digits(folder, logits=False):
    model = qtool.load(SAMPLES / "digits.tflite")
    if logits:
        graph = model.graphs[0]
        model = Model([Graph("logits", graph.inputs, graph.operators[-1].operands, graph.operators[:-1])])
        model.graphs[0].tidy()
    calibration, test = ([np.load(SAMPLES / f"digits_{part}.npy")] for part in ("calibration", "test"))
    return Trial(folder, model, calibration, test)


def test_normal_effort_beats_fast_on_digits(tmp_path):
    """Judged on the logits, since the softmax's fixed step of 1/256 hides any gain at 45 dB."""
    case = digits(tmp_path, logits=True)
    fast, normal = (case.quantize(effort=effort) for effort in ("fast", "normal"))
    assert normal.sqnr > fast.sqnr
    assert not normal.wide
    assert normal.report["samples"]["held_back"]
    assert normal.report["sqnr_db"] == pytest.approx(normal.sqnr, abs=2)


@pytest.mark.parametrize("mode", ["int8", "dynamic"])
def test_int4_weights_gain_from_gptq(tmp_path, mode):
    case = digits(tmp_path)
    fast, normal = (case.quantize(effort=effort, mode=mode, weights="int4") for effort in ("fast", "normal"))
    assert normal.sqnr > fast.sqnr + 4
    assert {"name": "sweep", "kept": True} in normal.report["steps"]


def test_padding_tokens_do_not_shape_the_weights(b, trial):
    tokens, mask = b.input((1, 12, 32)), b.input((1, 12))
    hidden = b.dense(tokens, 16)
    rows = reshape(b, mask, 1, 1, 12)
    y = b.op("BATCH_MATMUL", [rows, hidden], (1, 1, 16))
    directions, live = b.weights(4, 32), lengths_as_mask(b, 160, 12, longest=6)
    text = b.random.normal(size=(160, 12, 4)) @ directions

    def stored_weights(padding):
        samples = [np.float32(np.where(live[..., None], text, padding)), np.float32(live)]
        verdict = trial(y, calibration=samples, fresh=samples).quantize(mode="dynamic", weights="int4")
        assert {"name": "sweep", "kept": True} in verdict.report["steps"]
        return next(tensor.array().tolist() for tensor in qtool.load(verdict.path).tensors() if tensor.dtype == "int4")

    assert stored_weights(0) == stored_weights(5 * b.random.normal(size=text.shape))


def test_padding_does_not_shape_the_weights_where_each_token_has_an_output(b, trial):
    ids, mask = b.input((1, 12), "int32", "input_ids"), b.input((1, 12), "int32", "attention_mask")
    table = b.random.normal(size=(40, 4)) @ b.weights(4, 32)
    table[:2] = 5 * b.random.normal(size=(2, 32))
    y = b.dense(b.op("GATHER", [table, ids], (1, 12, 32)), 16, name="layer")
    used = b.op("CAST", [mask], in_data_type="int32", out_data_type="float32")
    live, text = lengths_as_mask(b, 160, 12, longest=6), b.random.integers(2, 40, (160, 12))

    def stored_weights(padding):
        samples = [np.int32(np.where(live, text, padding)), np.int32(live)]
        verdict = trial(y, used, calibration=samples, fresh=samples).quantize(mode="dynamic", weights="int4")
        assert {"name": "sweep", "kept": True} in verdict.report["steps"]
        return next(op.operand(1).array().tolist() for op in qtool.load(verdict.path).operators() if op.name == "layer")

    assert stored_weights(0) == stored_weights(1)


def outlier_channels(b, trial, gain):
    """Each token is rounded to one scale, which a few channels that the weights hardly use stretch."""
    gains = np.where(np.arange(64) % 32, 1, gain).astype(np.float32)
    y = b.dense(b.input((1, 8, 64)), 32, weights=b.weights(32, 64) / gains)
    return trial(y, draw=lambda count: [b.samples(count)[0] * gains])


def rotation_step(verdict):
    return next(step for step in verdict.report["steps"] if step["name"] == "rotation")


def test_layers_that_left_int8_for_speed_keep_small_weights_at_best(b, trial):
    y = b.op("SOFTMAX", [b.dense(b.input((1, 128, 64)), 256)], (1, 128, 256), beta=1.0)
    report = trial(y).quantize(effort="best", prefer="speed").report
    assert report["operators"] == {"dynamic": 1, "float32": 1}
    assert "rotation" not in [step["name"] for step in report["steps"]]


def test_rotation_spreads_outlier_channels_and_reports_its_cost(b, trial):
    case = outlier_channels(b, trial, gain=40)
    normal, best = (case.quantize(mode="dynamic", effort=effort) for effort in ("normal", "best"))
    assert best.sqnr > normal.sqnr + 3
    assert rotation_step(best)["kept"]
    assert rotation_step(best)["latency_ratio"] > 0


def test_rotation_that_gains_nothing_is_dropped(b, trial):
    verdict = outlier_channels(b, trial, gain=1).quantize(mode="dynamic", effort="best")
    assert not rotation_step(verdict)["kept"]
    assert [op.kind for op in qtool.load(verdict.path).operators()].count("FULLY_CONNECTED") == 1


def test_the_bias_of_a_wide_filter_does_not_follow_what_its_relu_drops(b, trial):
    """A narrow range shrinks the features, and the layer has too many columns for a fit to undo that."""
    features = b.conv(b.input((1, 6, 6, 8)), 352, size=1, activation="RELU")
    weights = b.weights(16, 3, 3, 352)
    y = b.conv(features, 16, weights=weights - 0.04 * weights.std(), activation="RELU")
    case, narrow = trial(y), {features.name: (0, 0.8)}
    fast, normal = (case.quantize(effort=effort, mode="int8", set_range=narrow) for effort in ("fast", "normal"))
    assert {"name": "sweep", "kept": True} in normal.report["steps"]
    assert normal.sqnr > fast.sqnr - 0.3
