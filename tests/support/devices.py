"""Runs a Model on each target's real runtime."""

import os
import shlex
import subprocess

import numpy as np
import pytest

import qtool
from qtool.runtime import runtimes
from qtool.runtime.litert import Program
from qtool.runtime.micro import MicroSession
from qtool.runtime.onert import OnertSession
from qtool.runtime.simulate import simulated
from qtool.runtime.steps import run_all
from tests.support.litert import sqnr

# The int16 GREATER of TFLite Micro reads parameters that it never sets, and is right by luck where an int8 comparison
# left its own. No heap of a test run has this much free in one piece, so the arena is mapped afresh, full of zeros.
FRESH_ARENA_BYTES = (1 << 31) - 1


def outputs(model, arrays, runtime):
    """Real-valued outputs, stacked. `runtime` is a target, "cmsis-nn", "builtin" (no XNNPACK) or "float"."""
    if runtime in ("cmsis-nn", "onert-micro"):
        return _stacked(runtimes.runner(command_for(runtime)).open(Program(model)), arrays)
    if runtime in ("tflite-micro", "onert"):
        pytest.importorskip(runtime.replace("-", "_"))
        return _stacked(OnertSession(model) if runtime == "onert" else MicroSession(model, FRESH_ARENA_BYTES), arrays)
    with Program(simulated(model) if runtime == "float" else model) as program:
        return _stacked(program.session(kernels="default" if runtime == "litert" else "builtin"), arrays)


def _stacked(session, arrays):
    samples = ([np.asarray(values) for values in sample] for sample in zip(*arrays, strict=True))
    return [np.stack(output) for output in zip(*run_all(session, samples, sequence=False), strict=True)]


def command_for(name):
    """The command for a program that no package provides. The test is skipped without it."""
    variable = f"QTOOL_TEST_{name.upper().replace('-', '_')}"
    return os.environ.get(variable) or pytest.skip(f"{variable} names no program; see CONTRIBUTING.md")


def refusal_by(name, model, folder, *arguments):
    """What a compiler or an importer says against the model, or None if it accepts it."""
    command = shlex.split(command_for(name))
    qtool.save(model, path := folder / f"model.{model.format}")
    finished = subprocess.run([*command, path, *arguments], capture_output=True, timeout=60, check=False)
    return f"exit code {finished.returncode}: {finished.stderr.decode()}" if finished.returncode else None


def left_on_cpu(model, folder):
    """Compiles with Vela, and returns the kinds of operator that it did not place on the NPU."""
    vela = pytest.importorskip("ethosu.vela.vela")
    tflite = pytest.importorskip("tflite")
    qtool.save(model, folder / "model.tflite")
    vela.main([str(folder / "model.tflite"), "--accelerator-config", "ethos-u55-128", "--output-dir", str(folder)])
    compiled = tflite.Model.GetRootAs((folder / "model_vela.tflite").read_bytes())
    graph = compiled.Subgraphs(0)
    codes = [compiled.OperatorCodes(graph.Operators(i).OpcodeIndex()) for i in range(graph.OperatorsLength())]
    return [tflite.opcode2name(code.BuiltinCode()) for code in codes if code.CustomCode() != b"ethos-u"]


def fidelity(model, result, arrays, runtime="builtin"):
    """The SQNR of `result` on a runtime. Axis 0 of the arrays counts samples, in place of a batch of one."""
    samples = [np.expand_dims(array, 1) for array in arrays]
    return sqnr(outputs(model, samples, "builtin"), outputs(result, samples, runtime))
