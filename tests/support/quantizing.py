"""Quantizes a model, and measures the saved result from outside."""

from typing import NamedTuple

import qtool
from qtool.model import Model
from tests.support import litert
from tests.support.builder import Builder


class Trial(NamedTuple):
    model: Model
    report: dict
    sqnr: float

    @property
    def wide(self):
        return {op["name"]: op["reason"] for op in self.report["wide_operators"]}


def trial(folder, model, arrays, **options):
    """By default it calibrates on `arrays` at effort fast. The SQNR is the worse of with and without XNNPACK."""
    original, output = folder / "float.tflite", folder / "quantized.tflite"
    qtool.save(model, original)
    report = qtool.quantize(original, **{"calibration": arrays, "effort": "fast", "output": output} | options).report
    expected = litert.run(original, arrays)
    figure = min(litert.sqnr(expected, litert.run(output, arrays, kernels)) for kernels in ("xnnpack", "builtin"))
    return Trial(qtool.load(output), report, figure)


def written(folder, model, calibration=None, **options):
    """The bytes of the quantized file."""
    qtool.quantize(model, calibration, output=folder / "written", **options)
    return (folder / "written").read_bytes()


def noise_for(model, count=32, seed=7, graph=0):
    """One array for each input. Integers are below 16."""
    random = Builder(seed).random
    shapes = [((count, *x.shape[1:]), x.dtype) for x in model.graphs[graph].inputs]
    return [(random.normal(size=s) if t == "float32" else random.integers(0, 16, s)).astype(t) for s, t in shapes]


def kinds(model):
    return [op.kind for op in model.operators()]


def weight_types(model):
    """Of the constants with two axes or more, such as filters and tables."""
    return {t.dtype for t in model.tensors() if t.is_constant and len(t.shape) > 1 and t.dtype != "int32"}
