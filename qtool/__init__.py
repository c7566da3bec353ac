"""Quantize TFLite and Circle models. Only the names exported here and by qtool.numerics are public."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qtool.errors import FileError, GateError, QtoolError, UsageError
from qtool.lazy import on_first_use

if TYPE_CHECKING:
    from qtool.api.check import check
    from qtool.api.compare import compare
    from qtool.api.explore.explore import explore
    from qtool.api.quantize import Result, quantize
    from qtool.api.ranges_file import calibrate
    from qtool.formats import load, save
    from qtool.model import Model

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
        "qtool.api.check": ("check",),
        "qtool.api.compare": ("compare",),
        "qtool.formats": ("load", "save"),
        "qtool.model": ("Model",),
        "qtool.api.explore.explore": ("explore",),
        "qtool.api.quantize": ("Result", "quantize"),
        "qtool.api.ranges_file": ("calibrate",),
    },
)
