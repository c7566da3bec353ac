"""The results of `convert` and `calibrate`."""

from __future__ import annotations

from typing import NotRequired, TypedDict

from qtool.reports.diagnostics import Diagnosed
from qtool.reports.results.common import Report


class ConvertedFile(TypedDict):
    path: str
    format: str
    bytes: int
    array: NotRequired[str]


class Conversion(Diagnosed):
    output: ConvertedFile
    files: list[str]
    proof: str | None


class ConvertReport(Report, Conversion):
    input: dict[str, str]


class CalibrateReport(Report):
    output: str
    tensors: int
    model_sha256: str
    samples: int
