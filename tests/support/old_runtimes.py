"""Runs files on old releases of LiteRT, whose wheels `make test-runtimes` puts in build/runtimes."""

import io
import os
import pickle
import subprocess
from pathlib import Path

import pytest

from qtool import formats
from tests.support.litert import RESOLVERS
from tests.support.paths import ROOT

FOLDER = ROOT / "build/runtimes"
_PYTHON = FOLDER / "python/bin/python"
_PACKAGES = {"tflite": "tflite_runtime", "litert": "ai_edge_litert"}


def installed(*expected):
    """The wheels that are there, such as "tflite-2.9.1", and those that should be."""
    return sorted({*expected, *(path.name for product in _PACKAGES for path in FOLDER.glob(f"{product}-*"))})


def require(wheel):
    if not (_PYTHON.exists() and (FOLDER / wheel).is_dir()):
        pytest.skip(f"needs {wheel}, which `make test-runtimes` sets up")


def outcomes(wheel, jobs, kernels="xnnpack"):
    """For each model and its samples: the outputs, "refused", or an error's message."""
    plain = [(_content(model), [array.tolist() for array in arrays]) for model, arrays in jobs]  # NumPy differs there
    package, resolver = _PACKAGES[wheel.partition("-")[0]], RESOLVERS[kernels].name
    command = [_PYTHON, Path(__file__).with_name("old_runtime_worker.py"), package, resolver]
    environment = os.environ | {"PYTHONPATH": str(FOLDER / wheel)}
    done = subprocess.run(command, input=pickle.dumps(plain, 4), capture_output=True, env=environment, timeout=120)
    assert done.returncode == 0, done.stderr.decode()
    return pickle.loads(done.stdout)


def _content(model):
    formats.write(model, stream := io.BytesIO(), "tflite")
    return stream.getvalue()
