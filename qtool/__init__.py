"""Quantize TFLite and Circle models. Only the names exported here and by qtool.numerics are public."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qtool.errors import FileError, GateError, QtoolError, UsageError
from qtool.lazy import on_first_use

if TYPE_CHECKING:
    from qtool.analysis.check import check
    from qtool.analysis.comparison.compare import compare
    from qtool.formats import load, save
    from qtool.model import Model
    from qtool.quantizer.explore.explore import explore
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
    "explore",
    "load",
    "quantize",
    "save",
]

# Resolved on first use, so that `qtool --help` imports neither NumPy nor LiteRT.
__getattr__, __dir__ = on_first_use(
    __name__,
    {
        "qtool.analysis.check": ("check",),
        "qtool.analysis.comparison.compare": ("compare",),
        "qtool.formats": ("load", "save"),
        "qtool.model": ("Model",),
        "qtool.quantizer.explore.explore": ("explore",),
        "qtool.quantizer.pipeline": ("Result", "quantize"),
        "qtool.quantizer.ranges_file": ("calibrate",),
    },
)
