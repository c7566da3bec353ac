"""Runs a Model on a real runtime."""

from __future__ import annotations

from typing import TYPE_CHECKING

from qtool.errors import RunError as RunError
from qtool.lazy import Registry

if TYPE_CHECKING:
    from qtool.runtime.runtimes import Runtime

RUNTIMES: Registry[Runtime] = Registry(
    "--runtime",
    {
        "litert": "qtool.runtime.runtimes:LITERT",
        "litert-reference": "qtool.runtime.runtimes:LITERT_REFERENCE",
        "gpu": "qtool.runtime.gpu:GPU",
        "tflite-micro": "qtool.runtime.runtimes:TFLITE_MICRO",
        "onert": "qtool.runtime.runtimes:ONERT",
    },
)
