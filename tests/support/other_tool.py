"""Results of another quantizer: the plain min/max one inside the LiteRT wheel."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from ai_edge_litert import _pywrap_tensorflow_lite_calibration_wrapper as calibration

import qtool
from tests.support.paths import SAMPLES


class Case(NamedTuple):
    original: Path
    quantized: Path
    data: Path

    @property
    def arguments(self):
        return ("compare", self.original, self.quantized, "--data", self.data)

    @property
    def arrays(self):
        with np.load(self.data) as stored:
            return list(stored.values())


def quantize_file(source, arrays, destination, dtype="int8", per_channel=True):
    content = Path(source).read_bytes()  # the calibrator borrows these bytes
    calibrator = calibration.CalibrationWrapper(content, [], [])
    calibrator.Prepare()
    for index in range(len(arrays[0])):
        calibrator.FeedTensor([array[index : index + 1] for array in arrays])
    types = {name: np.dtype(name).num for name in ("float32", dtype, "int32", "int64")}
    ports, bias = types["float32"], types["int32" if dtype == "int8" else "int64"]
    destination.write_bytes(calibrator.QuantizeModel(ports, ports, True, types[dtype], bias, not per_channel, False))
    return destination


def quantized_case(folder, model, arrays, calibration_arrays=None, **options):
    case = Case(folder / "float.tflite", folder / "quantized.tflite", folder / "data.npz")
    arrays = [np.asarray(array, np.float32) for array in arrays]
    qtool.save(model, case.original)
    np.savez(case.data, *arrays)
    quantize_file(case.original, calibration_arrays or arrays, case.quantized, **options)
    return case


def digits_case(folder):
    test, calibration_set = (np.load(SAMPLES / f"digits_{part}.npy") for part in ("test", "calibration"))
    return quantized_case(folder, qtool.load(SAMPLES / "digits.tflite"), [test], [calibration_set])


def edited(path, destination, edit):
    """Saves a copy of a model file after `edit` has changed its first graph."""
    model = qtool.load(path)
    edit(model.graphs[0])
    model.graphs[0].tidy()
    qtool.save(model, destination)
    return destination
