"""A model that computes its own spectrogram must still hear quiet sounds."""

import numpy as np
import pytest

import qtool
from qtool.plan.front_end import spectrogram_operators
from tests.support import litert
from tests.support.builder import Builder
from tests.support.quantizing import trial

WIDTH, BINS = 128, 65


def listener(floor="MAXIMUM", has_network=True, smoothings=0, hum_level=30, normalizes=False, compression="LOG"):
    b = Builder()
    x, angles = b.input((1, 1, 8 + WIDTH - 1, 1)), 2 * np.pi * np.outer(np.arange(BINS), np.arange(WIDTH)) / WIDTH
    for _ in range(smoothings):
        x = b.conv(x, 1, weights=np.reshape([0.1, 1, 0.1], (1, 1, 3, 1)), bias=[0.0])
    options = {"padding": "VALID", "stride_w": 1, "stride_h": 1}
    filters = ((wave(angles) * np.hanning(WIDTH))[:, None, :, None] for wave in (np.cos, np.sin))
    parts = [b.op("CONV_2D", [x, each, np.zeros(BINS)], (1, 1, 8, BINS), **options) for each in filters]
    power = b.op("ADD", [b.op("MUL", [part, part]) for part in parts])
    bands = np.maximum(1 - np.abs(np.arange(BINS) - 4 * np.arange(16)[:, None]) / 4, 0)
    mel = b.dense(power, 16, "RELU" if floor == "fused" else "NONE", bands, np.zeros(16))
    mel = b.op("RELU", [mel]) if floor == "RELU" else mel
    loudness = b.op(compression, [b.op("MAXIMUM", [mel, 1e-8]), *[0.15] * (compression == "POW")])
    if normalizes:
        peak = b.op("REDUCE_MAX", [loudness, [2, 3]], (1, 1, 1, 1), keep_dims=True)
        loudness = b.op("SUB", [loudness, peak])
    hum = hum_level * np.sin(0.2 * np.arange(x.size) + b.random.uniform(0, 6, (96, 1))).reshape(96, *x.shape[1:])
    sound = (b.samples(96)[0] + hum) * np.logspace(-3, 0, 96).reshape(-1, 1, 1, 1)
    return b.model(b.dense(loudness, 32, name="network") if has_network else loudness), [np.float32(sound)]


@pytest.mark.parametrize("options", [{"prefer": "integer"}, {"calibration": None}, {"effort": "normal"}])
@pytest.mark.parametrize("floor", ["MAXIMUM", "RELU", "fused"])
def test_quiet_bands_stay(tmp_path, floor, options):
    assert trial(tmp_path, *listener(floor), **options).sqnr > 30


def test_they_stay_where_a_cpu_stands_in_for_the_gpu(tmp_path):
    model, (sound,) = listener()
    assert trial(tmp_path, model, [sound / 10], target="gpu").sqnr > 30  # louder sounds would overflow float16


def test_a_model_that_normalizes_each_clip_still_takes_louder_ones(tmp_path):
    model, (sound,) = listener(normalizes=True)
    assert trial(tmp_path, model, [100 * sound], calibration=sound, prefer="integer").sqnr > 30


def test_the_filters_of_each_octave_belong_to_it():
    graph = listener(smoothings=5)[0].graphs[0]
    assert [op.name for op in set(graph.operators) - spectrogram_operators(graph)] == ["network"]


@pytest.mark.parametrize("compression", ["POW", "SQRT"])
def test_a_root_compresses_it_too(compression):
    graph = listener(compression=compression)[0].graphs[0]
    assert [op.name for op in set(graph.operators) - spectrogram_operators(graph)] == ["network"]


@pytest.mark.parametrize("root", [("SQRT",), ("POW", 0.5), ("POW", -0.5)])
def test_a_normalization_of_a_first_layer_is_no_spectrogram(root):
    b = Builder()
    tokens = b.dense(b.input((1, 4, 8)), 8)
    power = b.op("MEAN", [b.op("MUL", [tokens, tokens]), [2]], (1, 4, 1), keep_dims=True)
    assert not spectrogram_operators(b.finish(b.dense(b.op("DIV", [tokens, b.op(root[0], [power, *root[1:]])]), 4)))


def test_a_codec_that_divides_by_a_root_has_no_spectrogram():
    b = Builder()
    x = b.conv(b.input((1, 6, 6, 3)), 8)
    root = b.op("SQRT", [b.conv(b.op("MUL", [x, x]), 8, 1, weights=np.ones((8, 1, 1, 8)), bias=np.ones(8))])
    assert not spectrogram_operators(b.finish(b.conv(b.op("DIV", [x, root]), 4)))


@pytest.mark.parametrize("options", [{}, {"mode": "dynamic"}])
def test_a_goal_may_return_its_filters_to_float(options):
    assert qtool.quantize(*listener(), min_sqnr=48, **options).report["sqnr_db"] >= 48


def test_a_microcontroller_takes_the_waveform_in_float_unless_it_is_told():
    for given, dtype in ((None, "float32"), ("int8", "int8")):
        result = qtool.quantize(*listener(), target="tflite-micro", input_type=given, allow_broken=True)
        assert result.model.graphs[0].inputs[0].dtype == dtype


def test_an_npu_is_advised_to_leave_it_out():
    warnings = qtool.quantize(*listener(), target="npu", allow_broken=True).report["warnings"]
    assert any("takes the spectrogram as its input" in each for each in warnings)


def test_a_network_ahead_of_a_square_is_no_spectrogram():
    b = Builder()
    features = b.dense(b.dense(b.input((1, 4, 8)), 8, "RELU"), 8)
    assert not spectrogram_operators(b.finish(b.dense(b.op("LOG", [b.op("SQUARE", [features])]), 4)))


def test_a_fit_to_loud_sounds_does_not_spoil_quiet_ones(tmp_path):
    model, (sound,) = listener(has_network=False)
    qtool.save(model, tmp_path / "model")
    qtool.quantize(model, sound[-48:], output=tmp_path / "result")
    assert litert.sqnr(*(litert.run(tmp_path / name, [sound[:48]]) for name in ("model", "result"))) > 35


@pytest.mark.parametrize(
    ("hum_level", "limit", "is_small"), [(0, None, True), (999, None, False), (999, 40_000, True), (999, 99_000, False)]
)
def test_its_filters_are_small_where_that_does_no_harm_or_is_asked_for(hum_level, limit, is_small):
    report = qtool.quantize(*listener(hum_level=hum_level), max_bytes=limit).report
    assert (report["output"]["bytes"] < 40_000) == is_small


def test_filters_that_a_size_puts_in_int4_still_read_float_activations():
    model, data = listener()
    limit = qtool.quantize(model, data, max_bytes=40_000).report["output"]["bytes"] - 9000
    result = qtool.quantize(model, data, max_bytes=limit).model
    filters = [op.operand(1) for op in result.operators() if op.kind == "CONV_2D"]
    assert "int4" in {tensor.dtype for tensor in result.tensors()}
    assert {tensor.dtype for tensor in filters} == {"float32"}
