"""Quantizes a model as a user would, and judges the written file on LiteRT with samples that it has never seen."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

import qtool
from tests.support import litert
from tests.support.reports import untimed


class Verdict(NamedTuple):
    path: Path
    report: dict
    expected: list
    actual: list

    @property
    def sqnr(self):
        return litert.sqnr(self.expected, self.actual)

    @property
    def wide(self):
        return set(wide_operators(self.path).values())

    @property
    def warnings(self):
        return "\n".join(untimed(self.report)["warnings"])


class Trial:
    def __init__(self, folder, model, calibration, fresh, run=litert.run):
        """`calibration` and `fresh` hold one array for each input."""
        self.model, self.calibration, self.output = folder / "float.tflite", folder / "data.npz", folder / "out.tflite"
        qtool.save(model, self.model)
        np.savez(self.calibration, *calibration)
        self._run = lambda path: run(path, fresh)
        self._expected = self._run(self.model)

    def quantize(self, **options):
        options = {"calibration": self.calibration, "output": self.output} | options
        return self.judge(qtool.quantize(self.model, **options).report)

    def judge(self, report):
        return Verdict(self.output, report, self._expected, self._run(self.output))

    def command(self, *flags):
        return "quantize", self.model, "--calibration", self.calibration, "--output", self.output, *flags


def wide_operators(path):
    """The kind of each operator that touches float32 or writes int16, by name. It trusts the file, not the report."""
    return {
        op.name.removesuffix("/unfinished"): op.kind  # a layer that is spelled in two steps counts once
        for op in qtool.load(path).operators()
        if op.kind not in ("QUANTIZE", "DEQUANTIZE")
        if any(t.dtype == "float32" for t in op.operands + op.outputs) or any(t.dtype == "int16" for t in op.outputs)
    }
