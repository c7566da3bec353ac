import numpy as np

import qtool
from tests.support import litert
from tests.support.builder import Builder


def int16_sqnr(folder, model, calibration, fresh):
    original, result = folder / "float.tflite", folder / "int16.tflite"
    qtool.save(model, original)
    qtool.quantize(original, calibration, mode="int16", output=result)
    return litert.sqnr(litert.run(original, fresh), litert.run(result, fresh))


def test_int16_has_room_for_data_that_is_wider_than_calibration(tmp_path):
    b = Builder()
    model, calibration = b.model(b.conv(b.conv(b.input((1, 8, 8, 4)), 8, activation="RELU"), 8)), b.samples()
    fresh = b.samples()

    usual, wide = (int16_sqnr(tmp_path, model, calibration, [gain * fresh[0]]) for gain in (1, np.float32(1.7)))
    assert usual > 40  # what int8 weights allow
    assert wide > usual - 1


def test_int16_has_more_room_where_calibration_shows_a_heavy_tail(tmp_path):
    b = Builder()
    model = b.model(b.dense(b.dense(b.input((1, 16)), 16, "RELU"), 8))
    calibration = b.samples()[0] * np.float32(b.random.lognormal(size=(64, 1)))
    assert int16_sqnr(tmp_path, model, [calibration], [3.5 * calibration]) > 35


def test_int16_keeps_the_small_bias_of_a_pruned_filter(tmp_path):
    b = Builder()
    filters = b.weights(2, 3, 3, 4) * np.array([1, 0])[:, None, None, None]
    model = b.model(b.conv(b.input((1, 8, 8, 4)), 2, weights=filters, bias=np.array([0, 0.01])))
    qtool.quantize(model, b.samples(), mode="int16", output=tmp_path / "out.tflite")
    (result,) = litert.run(tmp_path / "out.tflite", b.samples(4))
    assert np.allclose(np.array(result)[..., 1], 0.01, atol=0.001)


def test_int16_spends_no_bit_on_the_table_of_a_root_or_beyond_a_clamp():
    b = Builder()
    x = b.input((1, 16))
    model = b.model(b.op("RSQRT", [x], name="root"), b.op("RELU6", [b.input((1, 16))], name="clamped"))
    data = [b.random.uniform(1, high, (64, 16)).astype(np.float32) for high in (4, 8)]

    ops = {op.kind: op for op in qtool.quantize(model, data, mode="int16", prefer="integer").model.operators()}
    peaks = [t.quantization.scale.item() * 32767 for t in (ops["RSQRT"].operand(0), ops["RELU6"].outputs[0])]
    assert np.allclose(peaks, [4, 6], rtol=0.05)
