"""Each kind of fault, in several sizes and spellings, quantized by a tool that does nothing about it."""

import numpy as np
import pytest

import qtool
from tests.support.builder import Builder
from tests.support.other_tool import edited, quantized_case
from tests.support.quantizing import noise_for


def detector(pixels=640, classes=8, reshaped=False):
    b = Builder()
    x = b.input((1, 16, 32))
    boxes = b.op("MUL", [b.op("LOGISTIC", [b.dense(x, 4)]), [float(pixels)]])
    scores = b.op("LOGISTIC", [b.dense(x, classes)], name="scores")
    y = b.op("CONCATENATION", [scores, boxes], (1, 16, classes + 4), axis=2, name="fault")
    if reshaped:
        y = b.op("RESHAPE", [y, [1, y.size]], (1, y.size))
    return b.model(y), b.samples(24)


def attention(fill=-1e9, length=12, computed=False, scale_last=False):
    b = Builder()
    x = b.input((1, length, 16))
    q, k, v = (b.dense(x, 16) for _ in range(3))
    logits = b.op("BATCH_MATMUL", [q, k], (1, length, length), adj_y=True)
    logits = logits if scale_last else b.op("MUL", [logits, [0.25]])
    arrays = b.samples(24)
    if computed:
        keep = b.input((1, 1, length))
        mask = b.op("MUL", [b.op("SUB", [[1.0], keep]), [fill]], name="fault/mask")
        arrays.append(np.arange(length) < b.random.integers(2, length, (24, 1, 1)))
    else:
        mask = np.triu(np.full((1, length, length), fill), 1)
    logits = b.op("ADD", [logits, mask], name="fault/sum")
    logits = b.op("MUL", [logits, [0.25]], name="fault/scaled") if scale_last else logits
    weights = b.op("SOFTMAX", [logits], beta=1.0)
    return b.model(b.dense(b.op("BATCH_MATMUL", [weights, v], x.shape), 16)), arrays


def uneven(ratio=100, channels=16, activation="RELU"):
    b = Builder()
    gains = np.geomspace(1, ratio, channels)
    hidden = b.dense(b.input((1, 8)), channels, activation, b.weights(channels, 8) * gains[:, None], name="fault")
    return b.model(b.dense(b.dense(hidden, 8, weights=b.weights(8, channels) / gains), 8)), b.samples(64)


def spectrum(floor=1e-6, loudness=100, magnitude=False, filter_bank=False):
    b = Builder()
    x = b.input((1, 16), name="fault/input")
    energy = b.op("ABS", [x], name="fault/abs") if magnitude else b.op("MUL", [x, x], name="fault/energy")
    if filter_bank:
        energy = b.dense(energy, 8, weights=np.repeat(np.eye(8), 2, axis=1), bias=np.zeros(8), name="fault/bands")
    y = b.dense(b.op("LOG", [b.op("ADD", [energy, [floor]], name="fault/floored")]), 8)
    return b.model(y), [b.samples(64)[0] * np.geomspace(1 / loudness, 1, 64)[:, None]]


def long_softmax(length=1024):
    b = Builder()
    y = b.op("SOFTMAX", [b.dense(b.input((1, 16)), length)], beta=1.0, name="fault")
    return b.model(b.dense(y, 8, bias=np.zeros(8))), b.samples(16)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (detector, {}, "concatenation"),
        (detector, {"pixels": 96, "classes": 1}, "concatenation"),
        (detector, {"pixels": 4000, "reshaped": True}, "concatenation"),
        (attention, {}, "mask"),
        (attention, {"fill": -300.0, "length": 24}, "mask"),
        (attention, {"fill": float(np.finfo(np.float32).min) / 2}, "mask"),
        (attention, {"scale_last": True}, "mask"),
        (attention, {"fill": -1e4, "computed": True}, "mask"),
        (attention, {"fill": -1e9, "computed": True, "length": 7}, "mask"),
        (uneven, {}, "uneven-channels"),
        (uneven, {"ratio": 2000, "channels": 48}, "uneven-channels"),
        (uneven, {"ratio": 300, "activation": "NONE"}, "uneven-channels"),
        (spectrum, {}, "small-values"),
        (spectrum, {"floor": 1e-10, "loudness": 1000, "magnitude": True}, "small-values"),
        (spectrum, {"filter_bank": True}, "small-values"),
        (long_softmax, {}, "fixed-range"),
        (long_softmax, {"length": 300}, "fixed-range"),
    ],
)
def test_the_tensor_at_fault_is_blamed_first(tmp_path, build, options, cause):
    report = qtool.compare(*quantized_case(tmp_path, *build(**options)), min_sqnr=20)

    assert not report["ok"]
    assert report["blame"][0]["name"].startswith("fault")
    assert report["blame"][0]["cause"] == cause


@pytest.mark.parametrize("build", [detector, uneven, spectrum, long_softmax])
def test_the_flags_that_are_offered_mend_the_fault(tmp_path, cli, build):
    case = quantized_case(tmp_path, *build())
    quantize = ("quantize", case.original, "--data", case.data, "-o", case.quantized, "--effort", "fast")
    quantize += ("--prefer", "integer")
    cli(*quantize, "--strict", "--allow-broken")  # or a detector would have no fault
    before = qtool.compare(*case)

    assert cli(*quantize, *before["blame"][0]["flags"]).code == 0

    assert before["sqnr_db"] < 20 < qtool.compare(*case, tensor_samples=0)["sqnr_db"]


@pytest.mark.parametrize("options", [{}, {"fill": -1e4, "computed": True}])
def test_a_mask_that_is_clipped_on_purpose_is_harmless(options):
    model, data = attention(**options)
    data = [np.float32(array) for array in data]

    report = qtool.compare(model, qtool.quantize(model, calibration=data, prefer="integer").model, data)

    (masked,) = (tensor for tensor in report["tensors"] if tensor["name"] == "fault/sum")
    assert masked["sqnr_db"] < 1
    assert masked["effect_db"] > report["sqnr_db"] > 20
    assert not {suspect["cause"] for suspect in report["blame"]} & {"mask", "clipping"}


def test_a_layer_that_was_refitted_to_undo_an_error_is_not_blamed_for_it():
    def model(gain, refit):
        b = Builder()
        scaled = b.op("MUL", [b.input((1, 16)), [gain]], name="fault")
        return b.model(b.dense(scaled, 8, weights=b.weights(8, 16) * refit)), b.samples(16)

    original, data = model(1.0, 1.0)

    report = qtool.compare(original, model(1.5, 0.7)[0], data)

    assert [suspect["name"] for suspect in report["blame"]] == ["fault"]


def test_a_dead_detector_fails_although_the_whole_output_looks_good(tmp_path, cli):
    outcome = cli(*quantized_case(tmp_path, *detector()).arguments, "--min-sqnr", 20, "--json")

    (output,) = outcome.report["outputs"]
    assert outcome.code == 1
    assert output["sqnr_db"] > 40
    assert outcome.report["sqnr_db"] == output["parts"][0]["sqnr_db"] == 0
    assert "Part scores" in outcome.report["gates"][0]["message"]


def two_layers(b, gains=1):
    first = b.dense(b.input((1, 32)), 16, weights=b.weights(16, 32) * np.reshape(gains, (-1, 1)), name="first")
    return first, b.dense(first, 8, name="second")


def test_a_rare_sample_that_is_clipped_is_found_among_many(tmp_path):
    b = Builder()
    model, (x,) = b.model(two_layers(b)[1]), b.samples(600)
    rare = x.copy()
    rare[301] *= 12

    report = qtool.compare(*quantized_case(tmp_path, model, [rare], [x]), tensor_samples=8)

    blamed = report["blame"][0]
    assert (blamed["cause"], blamed["flags"][0]) == ("clipping", "--set-range")
    assert blamed["effect_db"] == pytest.approx(report["sqnr_db"], abs=3)
    assert report["tensors"][blamed["tensor"]]["clipped_percent"] > 0


def test_advice_against_clipping_mends_a_tensor_whose_channels_were_equalized(tmp_path, cli):
    b = Builder()
    gains = np.geomspace(0.05, 1, 16)[:, None]
    hidden = b.dense(b.input((1, 32)), 16, "RELU", weights=b.weights(16, 32) * gains, name="hidden")
    model, (x,) = b.model(b.dense(hidden, 8, weights=b.weights(8, 16) / gains.T)), b.samples(200)
    case = quantized_case(tmp_path, model, [x])
    weights = model.graphs[0].operators[0].operand(1).array()
    aligned = np.sign(weights[8:]).astype(np.float32)  # small inputs, which drive single units far
    quantize = ("quantize", case.original, "--data", case.data, "-o", case.quantized, "--prefer", "integer")
    cli(*quantize)
    blamed = next(each for each in qtool.compare(*case[:2], aligned)["blame"] if each["name"] == "hidden")

    cli(*quantize, *blamed["flags"])

    assert (blamed["cause"], blamed["flags"][0]) == ("clipping", "--set-range")
    after = next(each for each in qtool.compare(*case[:2], aligned)["tensors"] if each["name"] == "hidden")
    assert after["effect_db"] > blamed["effect_db"] + 6


def test_logits_that_are_clipped_to_their_harm_are_not_taken_for_a_mask(tmp_path):
    b = Builder()
    logits = b.dense(b.input((1, 8)), 8, weights=np.eye(8), bias=np.zeros(8), name="logits")
    model, (x,) = b.model(b.op("SOFTMAX", [logits], beta=1.0)), b.samples(32)
    case = quantized_case(tmp_path, model, [x - 60], [x - 60])

    def narrow(graph):
        tensor = next(tensor for tensor in graph.tensors if tensor.name == "logits")
        tensor.quantization = tensor.quantization._replace(scale=tensor.quantization.scale / 2)

    blamed = qtool.compare(case.original, edited(case.quantized, tmp_path / "narrow.tflite", narrow), case.data)[
        "blame"
    ][0]

    assert (blamed["name"], blamed["cause"]) == ("logits", "clipping")


def test_advice_against_clipping_keeps_the_other_end_of_the_range(tmp_path):
    b = Builder()
    model, (x,) = b.model(b.op("MUL", [b.input((1, 16)), 2.0])), b.samples(8)

    report = qtool.compare(*quantized_case(tmp_path, model, [-10 * np.abs(x)], [x]))

    flag, given = report["blame"][0]["flags"]
    low, high = map(float, given.rpartition("=")[2].split(":"))
    assert flag == "--set-range"
    assert low < -9 * np.abs(x).max()
    assert high > 0.9 * x.max()


def test_logits_that_all_mean_no_are_blamed_for_clipping_only_without_a_task():
    b = Builder()
    scores = b.op("MUL", [b.input((1, 4, 4)), 4.0], name="logits")
    for _ in range(6):
        scores = b.op("TRANSPOSE", [scores, np.int32([0, 2, 1])], (1, 4, 4))
    model, (x,) = b.model(b.op("LOGISTIC", [scores])), b.samples(8)
    options = {"set_range": {"logits": (-6, 6)}, "strict": True, "effort": "fast", "allow_broken": True}
    quantized, nothing = qtool.quantize(model, x, **options).model, -3 - np.abs(x)

    def blamed(**flags):
        return [suspect["name"] for suspect in qtool.compare(model, quantized, nothing, **flags)["blame"]]

    assert "logits" in blamed()
    assert "logits" not in blamed(task="classify")


def test_clipping_that_the_next_operator_hides_is_not_called_the_cause():
    b = Builder()
    hidden = b.op("MUL", [b.input((1, 64)), b.input((1, 64))], name="hidden")
    model, data = b.model(b.op("HARD_SWISH", [hidden])), b.samples(32)
    quantized = qtool.quantize(model, calibration=data, effort="fast").model

    report = qtool.compare(model, quantized, data)

    assert report["tensors"][2]["own_sqnr_db"] < report["tensors"][2]["effect_db"] - 10
    assert [suspect["cause"] for suspect in report["blame"] if suspect["name"] == "hidden"] in (
        ["rounding"],
        ["outliers"],
    )


def test_an_outlier_in_calibration_shows_as_a_wide_range(tmp_path):
    b = Builder()
    model, (x,) = b.model(two_layers(b)[1]), b.samples(32)

    report = qtool.compare(*quantized_case(tmp_path, model, [x], [np.concatenate([x, 80 * x[:1]])]))

    assert report["blame"][0]["cause"] == "wide-range"
    assert all(tensor["codes_used_percent"] < 10 for tensor in report["tensors"])


def test_one_scale_for_uneven_filters_asks_for_per_channel(tmp_path):
    b = Builder()
    filters = b.weights(8, 3, 3, 8)
    filters[0, ..., 0] = 50  # on an input channel that is always zero
    model, (x,) = b.model(b.conv(b.input((1, 6, 6, 8)), 8, weights=filters)), b.samples(16)
    x[..., 0] = 0

    blamed = qtool.compare(*quantized_case(tmp_path, model, [x], per_channel=False))["blame"][0]

    assert (blamed["cause"], blamed["flags"]) == ("weights", ["--granularity", "per-channel"])


def test_a_layer_with_one_filter_is_not_told_to_take_a_scale_for_each():
    b = Builder()
    model, (x,) = b.model(b.conv(b.input((1, 6, 6, 8)), 1)), b.samples(16)

    blamed = qtool.compare(model, qtool.quantize(model, mode="weight-only").model, x)["blame"][0]

    assert (blamed["cause"], blamed["flags"][0]) == ("weights", "--keep-float")


def test_a_wrong_bias_is_charged_to_its_own_layer_and_not_to_the_next(tmp_path):
    b = Builder()
    case = quantized_case(tmp_path, b.model(two_layers(b)[1]), b.samples(32))

    def spoil(graph):
        bias = next(op for op in graph.operators if op.name == "first").inputs[2]
        bias.data = b.constant(bias.array() + 4000, "int32").data

    report = qtool.compare(case.original, edited(case.quantized, tmp_path / "spoilt.tflite", spoil), case.data)

    _, first, second = report["tensors"]
    assert max(first["own_sqnr_db"], first["sqnr_db"], second["sqnr_db"]) < 15
    assert second["own_sqnr_db"] > 30
    assert first["effect_db"] == pytest.approx(report["sqnr_db"], abs=1)
    assert report["blame"][0]["name"] == "first"


@pytest.mark.parametrize("build", [detector, attention, spectrum])
def test_tracing_in_stages_finds_what_tracing_at_once_does(tmp_path, monkeypatch, build):
    case = quantized_case(tmp_path, *build())
    whole = qtool.compare(*case, tensor_samples=3)

    monkeypatch.setattr("qtool.analysis.comparison.stages._stage_values", lambda graph: 1)
    staged = qtool.compare(*case, tensor_samples=3)

    assert [(each["name"], each["cause"]) for each in staged["blame"]] == [
        (each["name"], each["cause"]) for each in whole["blame"]
    ]
    for figure in ("sqnr_db", "own_sqnr_db", "effect_db"):
        found, wanted = ([min(tensor[figure], 100) for tensor in report["tensors"]] for report in (staged, whole))
        assert found == pytest.approx(wanted, abs=0.05)


@pytest.mark.parametrize("is_cut_off", [False, True])
def test_a_result_of_a_split_that_nothing_reads_does_not_stop_the_tracing(is_cut_off):
    b = Builder()
    read = b.op("SPLIT", [3, b.conv(b.input((1, 6, 6, 4)), 8)], (1, 6, 6, 4), num_splits=2)
    b.graph.operators[-1].outputs.append(other := read.replace(name="other"))
    y = b.conv(read, 4)
    model = b.model(b.op("ADD", [y, other]) if is_cut_off else y)
    arrays = noise_for(model)
    report = qtool.compare(model, qtool.quantize(model, arrays, mode="dynamic", cut_at=[y.name]).model, arrays)
    assert "traced" not in str(report["warnings"])
    assert report["blame"]
