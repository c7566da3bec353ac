"""Quantize TFLite and Circle models. Only the names exported here and by qtool.numerics are public."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from qtool.errors import FileError, GateError, QtoolError, UsageError

if TYPE_CHECKING:
    from qtool.analysis.check import check
    from qtool.analysis.compare import compare
    from qtool.formats import load, save
    from qtool.model import Model
    from qtool.quantizer.pipeline import Result, quantize
    from qtool.quantizer.ranges_file import calibrate

__version__ = "0.1.0"
__all__ = [
    "FileError",
    "GateError",
    "Model",
    "QtoolError",
    "Result",
    "UsageError",
    "calibrate",
    "check",
    "compare",
    "load",
    "quantize",
    "save",
]

# Resolved on first use, so that `qtool --help` imports neither NumPy nor LiteRT.
_HOMES = {
    "Model": "qtool.model",
    "Result": "qtool.quantizer.pipeline",
    "calibrate": "qtool.quantizer.ranges_file",
    "check": "qtool.analysis.check",
    "compare": "qtool.analysis.compare",
    "load": "qtool.formats",
    "quantize": "qtool.quantizer.pipeline",
    "save": "qtool.formats",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module 'qtool' has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)
