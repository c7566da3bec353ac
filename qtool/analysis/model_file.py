"""A model under examination: its file, and a way to run it on each runtime."""

from __future__ import annotations

import hashlib
import os
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any, NamedTuple

from qtool import formats
from qtool.errors import FileError, UsageError
from qtool.model import Model, Operator
from qtool.operators import RECORDS
from qtool.runtime.litert import Program
from qtool.runtime.simulate import simulated
from qtool.runtime.steps import Runner

ModelSource = Model | str | os.PathLike[str]

# The LiteRT kernels that show the tensors inside a model. The other runtimes show only outputs.
KERNELS = {"litert": "default", "litert-reference": "reference", "tflite-micro": "reference", "onert": "builtin"}


class ModelFile(NamedTuple):
    model: Model
    file: Path  # holds exactly this model

    @classmethod
    def open(cls, source: ModelSource, stack: ExitStack) -> ModelFile:
        if not isinstance(source, Model):
            return cls(formats.load(source), Path(source))
        # It may have been edited since it was loaded, so its own path says nothing about its size or hash.
        file = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="qtool-", ignore_cleanup_errors=True)), "m")
        with file.open("wb") as stream:
            formats.write(source, stream, source.format)
        return cls(source, file)

    def identity(self) -> dict[str, Any]:
        with self.file.open("rb") as stream:
            digest = hashlib.file_digest(stream, "sha256").hexdigest()
        return {"path": self.model.path, "bytes": self.file.stat().st_size, "sha256": digest}

    def program(self, stack: ExitStack) -> Program:
        """The model on LiteRT, or its simulation if it is a Circle model that LiteRT cannot compute."""
        program = stack.enter_context(Program(self.model, self.file))
        if self.model.format == "circle" and not _is_computable(program):
            return stack.enter_context(Program(simulated(self.model)))
        return program


def require_runtime(runtime: str) -> None:
    if runtime not in KERNELS:
        raise UsageError(f"--runtime must be one of {', '.join(KERNELS)}, not {runtime!r}.")


def start(program: Program, graph_index: int, runtime: str) -> Runner:
    """A new session on the real runtime."""
    if runtime.startswith("litert"):
        return program.session(graph_index, KERNELS[runtime])
    model = program.model
    if graph_index:
        model = Model(model.graphs[graph_index].with_callees(), format=model.format, path=model.path)
    if runtime == "onert":
        from qtool.runtime.onert import OnertSession

        return OnertSession(model)
    from qtool.runtime.micro import MicroSession

    return MicroSession(model)


def _is_computable(program: Program) -> bool:
    if any(map(_is_foreign_to_litert, program.model.operators())):
        return False
    try:
        for graph in program.model.entry_graphs():
            program.session(program.model.graphs.index(graph))
    except FileError:
        return False
    return True


def _is_foreign_to_litert(op: Operator) -> bool:
    """LiteRT would run some of these without complaint, and wrongly."""
    record = RECORDS.get(op.kind)
    if not record or not any(tensor.quantization for tensor in op.operands):
        return False
    weights = op.input(record.weights.position) if record.weights else None
    if weights and weights.is_constant and weights.quantization:
        unsigned = weights.dtype.startswith("u")
        is_hybrid = not op.outputs[0].quantization
        return weights.dtype == "int16" or (unsigned and (weights.quantization.per_channel or is_hybrid))
    return not record.kernels.litert
